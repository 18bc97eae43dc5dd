"""The events of the chaos campaign. Each starts a job, does it harm, and leaves no trainer alive."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from flashckpt import Checkpointer
from flashckpt_proto.errors import DamagedError, DeadlineError
from flashckpt_proto.formats import slot
from harness import endless, hooks, oracle, run_ranks, until
from harness.campaign import HUNG_AFTER, RANKS
from harness.nodes import ended

# Kills


def kill_trainer(campaign, *, spare_agent=False):
    choices = campaign.choices
    while_it_starts = choices.random() < 0.25
    with campaign.job(wait=not while_it_starts) as job:
        if while_it_starts:
            time.sleep(choices.uniform(0, 0.25))
        campaign.kill_rank(job, choices.randrange(RANKS))
        campaign.counts["killed trainers"] += 1
        if not spare_agent and choices.random() < 0.25:
            _kill_agent(campaign)
        time.sleep(choices.uniform(0, 0.03))


def kill_agent(campaign):
    with campaign.job():
        _kill_agent(campaign)
        campaign.wait_for_progress()


def _kill_agent(campaign):
    campaign.counts["killed agents"] += bool(campaign.choices.choice(campaign.placement).kill_agent())


def kill_launcher(campaign):
    node = campaign.placement[0]
    _move(campaign, [node] * RANKS)
    command = [sys.executable, "-m", "flashckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={RANKS}", "--max-restarts=100", endless.__file__, *campaign.arguments]
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1])])
    settings = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(campaign.home)}
    before, workers = campaign.attempt(), []
    with (campaign.home / "launcher.log").open("w") as log:
        environment = {**os.environ, **node.env, **settings}
        launcher = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        while True:
            campaign.wait_for_progress(after_attempt=before)
            workers = []
            for process in campaign.processes():
                with suppress(psutil.NoSuchProcess):
                    workers += [process.pid] * (endless.__file__ in process.cmdline())
            workers.remove(launcher.pid)
            if (luck := campaign.choices.random()) < 0.6:
                break
            if luck < 0.8:
                _kill_agent(campaign)
            else:
                before = campaign.attempt()
                os.kill(campaign.choices.choice(workers), signal.SIGKILL)
                campaign.counts["killed trainers"] += 1
    finally:
        launcher.kill()
        launcher.wait()
    campaign.counts["killed launchers"] += 1
    if campaign.choices.random() < 0.3:
        _kill_agent(campaign)
    assert len(workers) == RANKS
    until(lambda: all(map(ended, workers)), HUNG_AFTER)


# Stopped processes


def stop_trainer(campaign):
    with campaign.job() as job:
        pid = campaign.choices.choice(job.processes).pid
        os.kill(pid, signal.SIGSTOP)
        time.sleep(campaign.choices.uniform(0, 0.5))
        if campaign.choices.random() < 0.25:
            _kill_agent(campaign)
        os.kill(pid, signal.SIGCONT)
        campaign.wait_for_progress()
    campaign.counts["stopped trainers"] += 1


def stop_agent(campaign):
    """The agent stays stopped, so this job or the next has to replace it."""
    node, falls_to_the_next_job = campaign.choices.choice(campaign.placement), campaign.choices.random() < 0.3
    with campaign.job():
        (agent,) = campaign.wait_for(lambda: len(found := node.agents()) == 1 and found)
        os.kill(agent, signal.SIGSTOP)
        if not falls_to_the_next_job:
            campaign.wait_for(lambda: ended(agent))
            campaign.wait_for_progress()
    if falls_to_the_next_job:
        with campaign.job():
            assert ended(agent)
    campaign.counts["stopped agents"] += 1


# Duplicate jobs


def duplicate_on_the_same_nodes(campaign):
    with campaign.job():
        older = campaign.attempt()
        campaign.setbacks[older] = older, campaign.completed(older)
        _oust(campaign, older)
    campaign.counts["duplicates on the same nodes"] += 1


def duplicate_on_other_nodes(campaign):
    """The duplicate can have only what is on disk, and the run stays on its nodes."""
    with campaign.job():
        older = campaign.attempt()
        campaign.wait_for_next("committed")
        campaign.setbacks[older] = campaign.newest_on_disk()
        others = [node for node in campaign.nodes if node not in campaign.placement]
        campaign.placement = [campaign.choices.choice(others) for _ in range(RANKS)]
        _oust(campaign, older)
    campaign.counts["duplicates on other nodes"] += 1


def _oust(campaign, older):
    with campaign.job():
        campaign.wait_for_next("committed")
        last_that_may_succeed = campaign.newest(older, "sealed") + 1
        campaign.wait_for(lambda: campaign.newest(older, "ousted"))
        campaign.wait_for_progress()
        assert campaign.newest(older, "committed") <= last_that_may_succeed
        assert not campaign.newest(campaign.attempt(), "ousted")


# The storage


def fill_disk(campaign):
    with campaign.job():
        with campaign.disk_is("full"):
            campaign.wait_for_next("full")
            time.sleep(campaign.choices.uniform(0, 0.2))
        campaign.wait_for_next("committed")
    campaign.counts["full disks"] += 1


def hang_share(campaign):
    """The job waits for the share. A visitor with a short `timeout` is told."""
    proof = campaign.control / "hanging"
    proof.unlink(missing_ok=True)
    with campaign.job():
        with campaign.disk_is("hang"):
            campaign.wait_for(proof.exists)
            run_ranks(campaign.placement[:1], _visit, campaign.folder, campaign.control, group=False)
        campaign.wait_for_next("committed")
    campaign.counts["hung shares"] += 1


def _visit(_, folder, control):
    hooks.hanging_share(control)
    with pytest.raises(DeadlineError):
        Checkpointer(folder, timeout=0.5)


# Lost nodes


def lose_node(campaign):
    """A node goes with its trainer, and then sometimes the other does, before any further save."""
    options, lost = _spread_with_replicas(campaign), campaign.choices.randrange(RANKS)
    with campaign.job(endless.train, options) as job:
        campaign.wait_for_next("replicated")
        _lose(campaign, job, lost)
    attempt = campaign.attempt()
    campaign.setbacks[attempt] = attempt, campaign.newest(attempt, "replicated")
    if campaign.choices.random() < 0.5:
        with campaign.job(endless.resume_and_idle, options, wait=False) as job:
            campaign.wait_for(lambda: campaign.attempt() > attempt)
            (step, _), *_ = campaign.wait_for(
                lambda: oracle.noted(campaign.history, campaign.attempt(), "restored", RANKS)
            )
            campaign.wait_for(
                lambda: _holds_all(campaign.placement[lost], step) or _is_on_disk(campaign, step)
            )
            _lose(campaign, job, 1 - lost)
    with campaign.job(endless.train, {"replicas": 1}):  # only a job with replicas reads from its peers
        campaign.wait_for_next("replicated")


def wipe_node(campaign):
    """A node loses its agent and its memory, and its trainer goes on."""
    with campaign.job(endless.train, _spread_with_replicas(campaign) | {"rescue": True}):
        campaign.wait_for_next("replicated")
        campaign.choices.choice(campaign.placement).wipe_under_trainers()
        campaign.wait_for_next("replicated")
        campaign.wait_for_next("committed")
    campaign.counts["wiped nodes"] += 1


def _spread_with_replicas(campaign):
    """Puts the ranks on two nodes, and returns the options of a job with replicas."""
    first, second = campaign.placement
    if first is second:
        _move(campaign, [first, campaign.choices.choice([n for n in campaign.nodes if n is not first])])
        with campaign.job():  # one with replicas would not ask for the other node's part on disk
            pass
    return {"replicas": 1, "rescue": campaign.choices.random() < 0.5}


def _move(campaign, placement):
    """Has the next job run elsewhere. A rank that moves gets its part by way of the disk."""
    if placement != campaign.placement and not all(node.agents() for node in campaign.placement):
        with campaign.job():  # a node that is left with no agent would rescue nothing
            pass
    campaign.placement = placement


def _lose(campaign, job, rank):
    node = campaign.placement[rank]
    for pid in node.agents():  # it must not see its trainer die
        os.kill(pid, signal.SIGSTOP)
    campaign.kill_rank(job, rank)
    node.wipe()
    campaign.counts["lost nodes"] += 1


def _holds_all(node, step):
    """Returns whether a node's memory has every rank's part of a step."""
    ranks = set()
    for segment in node.segments():
        with suppress(OSError, DamagedError), segment.open("rb") as file:  # it is just being made or removed
            header = slot.read("", file.read(slot.HEADER_BYTES))
            if header.state is slot.State.SEALED and header.record.seal.step == step:
                ranks.add(header.record.seal.rank)
    return len(ranks) == RANKS


def _is_on_disk(campaign, step):
    return any(save["step"] == step for save in oracle.manifests(campaign.folder))
