"""Jobs and containers on one node each get their own terms, and dead runs give their memory back."""

import json
import os
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from flashckpt import MEMORY, Checkpointer, CheckpointError, CheckpointWarning, NoSpaceError
from flashckpt_proto import runtime
from harness import run_ranks, until
from harness.ranks import die
from harness.states import assert_same, stamped

FOUR_MIB = {"weights": torch.ones(1 << 20)}

# An agent that names its slots as if its runtime folder had the same path as every other container's.
CONTAINER_AGENT = """
from pathlib import Path
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.__main__ import main

make = Segments.__init__
Segments.__init__ = lambda self, folder, _, *rest, **more: make(self, folder, Path("/same"), *rest, **more)
main()
"""


@pytest.fixture
def container(node, nodes, tmp_path):
    """Gives a node with a runtime folder and an agent of its own, on the test's /dev/shm."""
    (program := tmp_path / "faulty_agent.py").write_text(CONTAINER_AGENT)

    def start():
        (made,) = nodes(1)
        made.env["FLASHCKPT_SHM_DIR"] = str(node.shm)
        made.start_agent(program=[str(program)])
        return made

    return start


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "flashckpt", *map(str, words)], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def crash(_, folder, state, storage=MEMORY, **options):
    ckpt = Checkpointer(folder, **options)
    ckpt.save_checkpoint(1, state, storage)
    ckpt.wait()
    die()


def resume(_, folder):
    with Checkpointer(folder, rescue=False) as ckpt:
        restored = ckpt.restore(state := stamped(0))
        ckpt.save_checkpoint(2, stamped(2), MEMORY).wait()
    assert_same(state, stamped(1))
    return restored.source


@pytest.mark.parametrize("fate", ["lives on", "is killed", "is killed, and a third adopts its slots"])
def test_a_job_resumes_from_the_memory_of_another_container_whose_agent(folder, node, container, fate):
    first, second = container(), container()
    run_ranks([first], lambda rank: crash(rank, folder, stamped(1), rescue=False), group=False)
    if fate != "lives on":
        first.kill_agent()
    if "third" in fate:
        container()
    assert run_ranks([second], resume, folder, group=False) == ["memory"]
    until(lambda: not node.segments())


def test_a_save_that_a_frozen_agent_of_another_container_holds_is_named(folder, container):
    def start_afresh(_):
        with (
            Checkpointer(folder) as ckpt,
            pytest.warns(CheckpointWarning, match="Step 1.*did not hand it over"),
        ):
            return ckpt.restore(stamped(0))

    first, second = container(), container()
    run_ranks([first], lambda rank: crash(rank, folder, stamped(1), rescue=False), group=False)
    (agent,) = map(psutil.Process, first.agents())
    agent.suspend()
    try:
        assert run_ranks([second], start_afresh, group=False) == [None]
    finally:
        agent.resume()


def test_a_container_starts_beside_one_that_trains(tmp_path, container, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_RUNTIME_DIR", str(container().runtime))
    with Checkpointer(tmp_path / "first", rescue=False) as first:
        first.save_checkpoint(1, stamped(1), MEMORY).wait()
        monkeypatch.setenv("FLASHCKPT_RUNTIME_DIR", str(container().runtime))
        with Checkpointer(tmp_path / "second") as second:
            second.save_checkpoint(5, stamped(5)).wait()
        assert_same(first.load_checkpoint(), stamped(1))


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@pytest.mark.parametrize(("starters", "own"), [(0o077, 0o002), (0o002, 0o077)])
def test_files_get_the_umask_of_their_own_job(tmp_path, cold_starts, starters, own):
    with umask(starters):
        first = Checkpointer(tmp_path / "first")
    with first, umask(own), Checkpointer(tmp_path / "second") as second:
        second.save_checkpoint(1, stamped(1))
    for path in (tmp_path / "second").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~own, path


def test_a_memory_limit_binds_only_the_job_that_has_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_MEMORY_LIMIT", "1MiB")
    with Checkpointer(tmp_path / "starter") as starter:
        monkeypatch.delenv("FLASHCKPT_MEMORY_LIMIT")
        with Checkpointer(tmp_path / "free") as unlimited:
            unlimited.save_checkpoint(1, FOUR_MIB).wait()
            starter.save_checkpoint(1, stamped(1)).wait()
            monkeypatch.setenv("FLASHCKPT_MEMORY_LIMIT", "2MiB")
            with Checkpointer(tmp_path / "late") as late, pytest.raises(NoSpaceError, match="limit of 2"):
                late.save_checkpoint(1, FOUR_MIB)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_the_agent_does_not_stay_on_the_cpus_of_the_job_that_started_it(folder, node, cold_starts):
    def pinned(_):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with Checkpointer(folder):
            return psutil.Process(node.agents()[0]).cpu_affinity()

    assert os.sched_getaffinity(0) <= set(run_ranks(1, pinned, group=False)[0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_room_for_one_and_a_half_states_fails_the_first_save(folder, node, ranks):
    def job(_):
        ckpt = Checkpointer(folder, rescue=False)
        with pytest.raises(CheckpointError, match="Each rank needs two slots"):
            ckpt.save_checkpoint(1, {"weights": torch.ones(1 << 20)}, MEMORY).wait()
        torch.distributed.barrier()

    node.start_agent("--memory-limit", f"{int(6.5 * ranks)}MiB")
    run_ranks(ranks, job)


def test_dead_runs_of_other_runtime_folders_are_named_and_can_be_freed(tmp_path, node, nodes):
    for number, other in enumerate(others := nodes(2)):
        other.env["FLASHCKPT_SHM_DIR"] = str(node.shm)
        run_ranks([other], lambda rank, n=number: crash(rank, tmp_path / f"dead {n}", FOUR_MIB, rescue=False))
    others[0].kill_agent()
    node.start_agent("--memory-limit", "1MiB")
    with Checkpointer(tmp_path / "new") as ckpt:
        with pytest.raises(NoSpaceError, match=r"flashckpt free '.*dead .'.*dead 0.*dead 1|dead 1.*dead 0"):
            ckpt.save_checkpoint(1, FOUR_MIB)
        ckpt.save_checkpoint(1, stamped(1)).wait()
        listed = json.loads(command("free", "--json")[1])["runs"]
        assert [(Path(run["directory"]).name, run["memory_step"]) for run in listed] == [
            ("dead 0", 1),
            ("dead 1", 1),
        ]
        code, said = command("free", tmp_path / "new", "--force")
        assert code == 1 and "is in use" in said
        code, said = command("free", tmp_path / "dead 1")
        assert code == 1 and "only copy" in said
        assert [command("free", tmp_path / f"dead {n}", "--force")[0] for n in (0, 1, 1)] == [0, 0, 3]
        assert_same(ckpt.load_checkpoint(), stamped(1))
    assert not node.segments()


def test_a_run_whose_save_is_on_disk_is_freed_without_force_unless_a_job_has_it_open(folder, node):
    run_ranks(1, crash, folder, stamped(1), group=False)
    reader = Checkpointer(folder)
    assert command("free", folder)[0] == 1
    reader.abort()
    assert command("free", folder)[0] == 0 and not node.segments()
    assert resume(0, folder) == "disk"


def test_a_later_agent_that_needs_the_memory_rescues_a_run_of_another_runtime_folder(tmp_path, node, nodes):
    def killed_with_its_agent(_):
        Checkpointer(tmp_path / "dead").save_checkpoint(1, FOUR_MIB, MEMORY).wait()
        other.kill_agent()
        die()

    (other,) = nodes(1)
    other.env["FLASHCKPT_SHM_DIR"] = str(node.shm)
    run_ranks([other], killed_with_its_agent, group=False)
    node.start_agent("--memory-limit", "1MiB")
    with Checkpointer(tmp_path / "new") as ckpt, pytest.raises(NoSpaceError):
        ckpt.save_checkpoint(1, FOUR_MIB)
    assert list(tmp_path.glob("dead/step-1/*.manifest.json"))


def test_under_plain_srun_the_job_is_warned_and_the_next_one_rescues_and_frees(tmp_path, node, monkeypatch):
    def job(_, name, is_killed):
        with pytest.warns(CheckpointWarning, match="srun flashckpt run"):
            ckpt = Checkpointer(tmp_path / name)
        ckpt.save_checkpoint(1, stamped(1), MEMORY).wait()
        if is_killed:
            node.kill_agent()
            die()
        ckpt.close()

    monkeypatch.setenv("SLURM_STEP_ID", "0")
    run_ranks(1, job, "first", True, group=False)
    run_ranks(1, job, "second", False, group=False)
    assert list(tmp_path.glob("first/step-1/*.manifest.json")) and not node.segments()


def test_the_lease_of_a_trainer_that_died_before_it_called_open_is_removed(node):
    node.start_agent()
    left = [node.runtime / f"token{suffix}" for suffix in (runtime.LEASE_SUFFIX, runtime.LEASE_DRAFT_SUFFIX)]
    for path in left:
        path.touch()
        os.utime(path, (0, 0))
    until(lambda: not any(path.exists() for path in left))
