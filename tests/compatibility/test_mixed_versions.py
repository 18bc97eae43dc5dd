"""Agents outlive upgrades, so trainers and agents of this tree must work with those of release 0.1.0.

The release's source comes from git. These tests skip in a shallow clone or an export, which lack its commit.
The functions that ranks run use only `flashckpt.NAME`, because either version may run them.
"""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import flashckpt
from harness import KILLED, die, run_ranks, until
from harness.ranks import TORCH_SERVER, RankServer
from harness.scraping import free_port, scrape
from harness.states import assert_same, stamped, with_frozen_base

RELEASE = "3cc745b"
ROOT = Path(__file__).parents[2]
PACKAGE_FOLDERS = ("agent", "client", "proto")
RUN_AGENT = """import flashckpt_agent.__main__ as agent
assert agent.__file__.startswith({root!r}), agent.__file__
agent.main()"""

pytestmark = pytest.mark.usefixtures("cold_starts")  # the fork servers have imported this tree


@dataclass
class Version:
    """One source tree, from which a test starts agents, ranks and commands."""

    root: Path
    server: RankServer

    @property
    def env(self):
        return {"PYTHONPATH": os.pathsep.join(str(self.root / name) for name in PACKAGE_FOLDERS)}

    def start_agent(self, node, *flags):
        return node.start_agent(*flags, program=["-c", RUN_AGENT.format(root=str(self.root))], env=self.env)

    def run_ranks(self, ranks, function, *arguments):
        root = self.root

        def checked(rank):
            assert Path(flashckpt.__file__).is_relative_to(root), flashckpt.__file__
            return function(rank, *arguments)

        return run_ranks(ranks, checked, server=self.server)

    def json_of(self, *arguments):
        command = [sys.executable, "-m", "flashckpt", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, env={**os.environ, **self.env}))


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    command = f"git archive {RELEASE} {' '.join(PACKAGE_FOLDERS)}"
    archive = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} from the git history; in a shallow clone, git fetch --unshallow")
    root = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", root], input=archive.stdout, check=True)
    path = [root / name for name in PACKAGE_FOLDERS]
    server = RankServer("torch", "flashckpt.checkpointer", "flashckpt.restore.load", python_path=path)
    return {"old": Version(root, server), "new": Version(ROOT, TORCH_SERVER)}


def state_of(step, rank):
    """Returns a state with a rank's own values, and a DDP module whose weight the ranks share out."""
    module = torch.nn.Linear(200, 200)
    torch.nn.init.constant_(module.weight, step)
    torch.nn.init.constant_(module.bias, -step)
    return {"model": torch.nn.parallel.DistributedDataParallel(module), **stamped(step, rank)}


def restore(checkpointer, rank, step=None):
    """Restores, checks every value, and returns the step and the source."""
    state = state_of(0, rank)
    restored = checkpointer.restore(state, step)
    expected = state_of(restored.step, rank)
    assert_same(state.pop("model").state_dict(), expected.pop("model").state_dict())
    assert_same(state, expected)
    return restored.step, restored.source


def train_and_die(rank, folder, options):
    """Saves step 2 to disk, and steps 1 and 3 to 6 to memory, so that slots are reused."""
    checkpointer, state = flashckpt.Checkpointer(folder, **options), state_of(0, rank)
    assert checkpointer.restore(state) is None
    checkpointer.prepare(state)
    for step in range(1, 7):
        storage = flashckpt.DISK if step == 2 else flashckpt.MEMORY
        checkpointer.save_checkpoint(step, state_of(step, rank), storage).wait()
    dist.barrier()
    die()


def resume_and_finish(rank, folder, options):
    with flashckpt.Checkpointer(folder, **options) as checkpointer:
        found = [restore(checkpointer, rank), restore(checkpointer, rank, step=2)]
        checkpointer.save_checkpoint(7, state_of(7, rank), flashckpt.MEMORY)
    return found


def only_restore(rank, folder):
    with flashckpt.Checkpointer(folder) as checkpointer:
        return restore(checkpointer, rank)


@pytest.mark.parametrize(("trainer", "agent"), [("new", "old"), ("old", "new")])
def test_a_trainer_saves_crashes_and_resumes_with_the_other_versions_agent(
    versions, node, folder, trainer, agent
):
    process = versions[agent].start_agent(node)
    assert versions[trainer].run_ranks(2, train_and_die, folder, {}) == [KILLED] * 2
    until((folder / "step-6" / ".metadata").exists)  # the rescue
    assert versions[trainer].run_ranks(2, resume_and_finish, folder, {}) == [[(6, "memory"), (2, "disk")]] * 2
    assert node.agents() == [process.pid]
    until(lambda: not node.segments())
    assert versions[agent].run_ranks(2, only_restore, folder) == [(7, "disk")] * 2


@pytest.mark.parametrize(("before", "after"), [("old", "new"), ("new", "old")])
def test_a_save_in_memory_outlasts_an_upgrade_and_a_downgrade(versions, node, folder, before, after):
    options = {"rescue": False}
    versions[before].start_agent(node)
    assert versions[before].run_ranks(2, train_and_die, folder, options) == [KILLED] * 2
    node.kill_agent()
    versions[after].start_agent(node)
    found = versions[after].run_ranks(2, resume_and_finish, folder, options)
    assert found == [[(6, "memory"), (2, "disk")]] * 2


@pytest.mark.parametrize(("lost", "kept"), [("old", "new"), ("new", "old")])
def test_agents_of_both_versions_commit_together_and_keep_each_others_replicas(
    versions, nodes, folder, monkeypatch, lost, kept
):
    monkeypatch.setenv("FLASHCKPT_PEER_ADDRESS", "127.0.0.1")
    pair, options = nodes(2), {"replicas": 1, "rescue": False}
    for node, version in zip(pair, (lost, kept)):
        versions[version].start_agent(node)
    assert versions[lost].run_ranks(pair, train_and_die, folder, options) == [KILLED] * 2
    pair[0].wipe()
    versions[lost].start_agent(pair[0])
    found = versions[lost].run_ranks(pair, resume_and_finish, folder, options)
    assert found == [[(6, "peer"), (2, "disk")], [(6, "memory"), (2, "disk")]]


def assert_has_all_of(new, old, path):
    """Asserts that a JSON document has all the keys and values of an older one."""
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{path}.{key} is gone"
            assert_has_all_of(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list):
        for position, pair in enumerate(zip(new, old, strict=True)):
            assert_has_all_of(*pair, f"{path}.{position}")
    else:
        assert new == old, path


@pytest.mark.parametrize("command", ["ls", "inspect", "verify"])
def test_the_commands_print_the_json_that_they_did(versions, command):
    new, old = (versions[name].json_of(command, ROOT / "tests/data/format-1") for name in ("new", "old"))
    assert_has_all_of(new, old, command)


def test_status_and_the_metrics_have_the_fields_that_they_had(versions, node, folder):
    metrics = {}
    for name, version in versions.items():
        version.start_agent(node, "--metrics", str(port := free_port()), "--memory-limit", "16MiB")
        with flashckpt.Checkpointer(folder / name) as checkpointer:
            checkpointer.save_checkpoint(1, stamped(1)).wait()
            metrics[name] = {key if isinstance(key, str) else key[0] for key in scrape(port)}
            new, old = (versions[each].json_of("status") for each in ("new", "old"))
            assert new.keys() >= old.keys() and new["runs"][0].keys() >= old["runs"][0].keys()
            assert new["runs"][0]["disk_step"] == old["runs"][0]["disk_step"] == 1
        node.wipe()
    assert metrics["new"] >= metrics["old"]


def test_an_old_agent_stores_frozen_weights_as_before_and_cannot_omit_them(versions, node, folder):
    versions["old"].start_agent(node)
    with flashckpt.Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, {"model": (model := with_frozen_base())})
    assert versions["old"].json_of("verify", folder)["ok"]
    assert_same(flashckpt.load(folder)["model"], model.state_dict())
    with pytest.raises(flashckpt.OutdatedAgentError, match="does not know frozen="):
        flashckpt.Checkpointer(folder, frozen="omit")


def train_for_the_best(rank, folder, stop=None):
    """The "best" is the greatest loss, so that it is not the last step's."""
    import transformers

    from integrations.scripts.hugging_face import make, weights

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == stop:
                die()

    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = make(str(folder), extra={"callbacks": [Stop()]}, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*agent is too old")
        trainer.train()
    stock = make(f"{folder}-stock", transformers.Trainer, **settings)
    stock.train()
    assert_same(weights(trainer.model), weights(stock.model))
    warned = any("agent is too old" in str(warning.message) for warning in caught)
    return trainer.resumed.step, trainer.state.best_global_step, warned


@pytest.mark.long
@pytest.mark.parametrize("agent", ["old", "new"])
def test_a_trainer_ends_with_the_best_model_that_the_release_has_kept(versions, node, folder, agent):
    assert versions["old"].run_ranks(1, train_for_the_best, folder, 12) == [KILLED]
    until(lambda: list(folder.glob("checkpoint-best/step-10/.metadata")))
    if agent == "new":
        node.kill_agent()
    assert versions["new"].run_ranks(1, train_for_the_best, folder) == [(10, 10, agent == "old")]
