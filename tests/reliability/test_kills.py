"""A real SIGKILL at every named step, with proof that the step was reached."""

import os
import signal

import pytest
import torch.distributed as dist

import flashckpt
from flashckpt import DISK, MEMORY
from flashckpt.session.agent_client import AgentClient
from harness import KILLED, hooks, run_ranks, until
from harness.oracle import RecordingRank, check_history, state_of

SLOTS = "flashckpt_agent.memory.slots:Slots"
FOLDER = "flashckpt_proto.storage.local:LocalFolder"
IN_AGENT = {
    "save: slot cleared": ("flashckpt_proto.formats.slot.clear", "", "after"),
    "save: claim noticed": ("flashckpt_agent.ledger:Ledger.reserve", "", "after"),
    "save: ticket issued": ("flashckpt_proto.slot_tickets.issue", "", "after"),
    "save: seal arrives": (f"{SLOTS}.seal", "", "before"),
    "save: header sealed": ("flashckpt_agent.ledger:Ledger.seal", "", "before"),
    "save: complete": ("flashckpt_agent.ledger:Ledger.confirm", "", "after"),
    "save: checksums taken": ("flashckpt_proto.formats.index:Index.finish", "", "after"),
    "persist: folder made": (f"{FOLDER}.make", "", "after"),
    "persist: data under way": ("flashckpt_proto.storage.local._write_at", "", "after"),
    "persist: index drafted": ("os.replace", "rank-0.index", "before"),
    "persist: one index": (f"{FOLDER}.publish", ".index", "after"),
    "commit: announced": (f"{FOLDER}.claim", ".pending", "after"),
    "commit: metadata drafted": ("os.replace", ".metadata", "before"),
    "commit: metadata": (f"{FOLDER}.publish", ".metadata", "after"),
    "commit: manifest renamed": ("os.replace", "manifest.json", "after"),
    "commit: tidied": ("flashckpt_agent.disk.commit:Commit.remove_superseded", "", "after"),
    "prune: manifest gone": (f"{FOLDER}.remove", "manifest.json", "after"),
    "prune: metadata gone": (f"{FOLDER}.remove", ".metadata", "after"),
    "prune: one data file gone": (f"{FOLDER}.remove", "1-1.rank-0.distcp", "after"),
    "close: one slot freed": (f"{SLOTS}.discard", "", "after"),
}
IN_TRAINER = {
    "save: before the copy": ("flashckpt.save.staging.host_copy._copy_large", "", "before"),
    "save: in the copy": ("flashckpt.save.staging.host_copy._copy_large", "", "after"),
    "save: before the seal": ("flashckpt.session.agent_client:AgentClient.seal", "", "before"),
    "save: after the seal": ("flashckpt.session.agent_client:AgentClient.seal", "", "after"),
    "close: after the request": ("flashckpt.session.agent_client:AgentClient.persist", "", "after"),
}
IN_NEW_AGENT = {
    "adopt: one slot": (f"{SLOTS}.adopt", "", "after"),
    "adopt: all slots": ("flashckpt_agent.node:Node.adopt", "", "after"),
    "rescue: data written": (f"{FOLDER}.write", "", "after"),
    "rescue: metadata": (f"{FOLDER}.publish", ".metadata", "after"),
}
IN_RESTORE = {
    "restore: attempt claimed": (f"{FOLDER}.claim", "attempt", "after"),
    "restore: slots held": ("flashckpt.restore.find.pinned_saves:PinnedSaves.report", "", "after"),
    "restore: in the read": ("flashckpt.restore.find.parts:RankPart.read", "", "after"),
    "restore: before applying": ("flashckpt.restore.match.plan:Plan.apply", "", "before"),
}


@pytest.fixture
def story(tmp_path):
    return Story(tmp_path)


class Story:
    def __init__(self, home):
        self.control, self.folder, self.history = home, home / "run", home / "history"
        self.history.mkdir()

    def recorder(self, rank):
        return RecordingRank(rank, self.folder, self.history, keep_last=1, timeout=60)

    def arm(self, rank, *, ranks_too, agent=None):
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            (self.control / "draft").write_text(" ".join(map(str, pids * ranks_too + [agent] * bool(agent))))
            (self.control / "draft").rename(self.control / "armed")
        until(lambda: (self.control / "armed").exists() or (self.control / "reached").exists())

    def train(self, rank, *, ranks_too=True, step=None):
        recorder = self.recorder(rank)
        recorder.save(1, DISK).wait()
        recorder.save(2, MEMORY).wait()
        recorder.checkpointer.wait()
        if step and rank == 1:
            hooks.kill_at(*step, self.control)
        self.arm(rank, ranks_too=ranks_too, agent=step and AgentClient().ensure())
        recorder.save(3, DISK).wait()
        recorder.save(4, MEMORY)
        recorder.checkpointer.close()
        until((self.control / "reached").exists)

    def crash(self, node):
        """Leaves a save that is in memory only, and no agent."""

        def job(rank):
            recorder = self.recorder(rank)
            recorder.save(1, DISK).wait()
            recorder.save(2, MEMORY)
            recorder.checkpointer.wait()  # or its warming would start a new agent
            self.arm(rank, ranks_too=True, agent=AgentClient().ensure())
            if rank == 0:
                hooks.kill_now(self.control)
            signal.pause()

        # Of two agents that the ranks started, the slower could come up after the kill.
        node.start_agent(program=["-m", "flashckpt_agent"])
        assert run_ranks(2, job) == [KILLED, KILLED]
        (self.control / "reached").unlink()
        until(lambda: not node.agents())

    def recover(self, node):
        def job(rank):
            recorder = self.recorder(rank)
            recorder.restore()
            recorder.save(9, DISK).wait()
            recorder.checkpointer.close()

        assert (self.control / "reached").exists()
        run_ranks(2, job)
        assert check_history(self.history, 2) == 1
        assert flashckpt.load(self.folder, {"step": 0}).step == 9
        assert not node.segments()
        assert len(list(self.folder.glob("step-*/*.distcp"))) <= 4  # the newest save, and one rescue


def hook_agents(monkeypatch, step, story):
    for name, value in hooks.environment(hooks.kill_at, *step, story.control).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("step", IN_AGENT)
def test_agent_and_trainers_die_together(story, node, monkeypatch, step):
    hook_agents(monkeypatch, IN_AGENT[step], story)
    assert KILLED in run_ranks(2, story.train)
    story.recover(node)


@pytest.mark.long
@pytest.mark.parametrize("step", IN_AGENT)
def test_the_agent_dies_alone_and_every_save_succeeds(story, node, monkeypatch, step):
    hook_agents(monkeypatch, IN_AGENT[step], story)
    assert run_ranks(2, lambda rank: story.train(rank, ranks_too=False)) == [None, None]
    story.recover(node)


@pytest.mark.parametrize("step", IN_TRAINER)
def test_a_trainer_dies_with_the_other_and_the_agent(story, node, step):
    assert KILLED in run_ranks(2, lambda rank: story.train(rank, step=IN_TRAINER[step]))
    story.recover(node)


@pytest.mark.parametrize("step", IN_NEW_AGENT)
def test_the_next_agent_dies_too(story, node, step):
    story.crash(node)
    (story.control / "armed").touch()
    environment = hooks.environment(hooks.kill_at, *IN_NEW_AGENT[step], story.control)
    assert node.start_agent(env=environment, program=["-m", "flashckpt_agent"]).wait(60) == -9
    story.recover(node)


@pytest.mark.parametrize("step", IN_RESTORE)
def test_the_restore_dies_too(story, node, step):
    def job(rank):
        story.arm(rank, ranks_too=True)
        if rank == 0:
            hooks.kill_at(*IN_RESTORE[step], story.control)
        story.recorder(rank).checkpointer.restore(state_of(0, 0, rank))

    story.crash(node)
    assert KILLED in run_ranks(2, job)
    story.recover(node)
