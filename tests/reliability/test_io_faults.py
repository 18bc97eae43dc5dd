"""I/O call N fails, for every N, once and for good."""

import itertools
import json
import shutil
import tempfile
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch.distributed as dist

import flashckpt
from flashckpt import DISK, Checkpointer, CheckpointError, CheckpointWarning
from flashckpt_proto.storage import local
from harness import hooks, run_ranks
from harness.states import assert_same, stamped

LONG = pytest.mark.long
FAULTS = [("ENOSPC", True), ("short", False), ("short", True)]
FAULTS += [pytest.param(*fault, marks=LONG) for fault in [("EIO", False), ("EIO", True), ("ENOSPC", False)]]


@pytest.fixture
def home():
    """On a tmpfs, because thousands of real fsyncs would prove nothing more."""
    with tempfile.TemporaryDirectory(prefix="test-faults-", dir="/dev/shm") as home:
        yield Path(home)


@contextmanager
def failing(home, *plan):
    (home / "reached").unlink(missing_ok=True)
    (home / "draft").write_text(json.dumps([str(plan), *plan[-3:]]))
    (home / "draft").rename(home / "plan")
    try:
        yield
    finally:
        (home / "plan").unlink()


@pytest.mark.parametrize("step", [2, pytest.param(1, marks=LONG)], ids=["a new step", "the same step"])
@pytest.mark.parametrize(("fault", "lasts"), FAULTS)
def test_a_disk_save_is_whole_or_reported_and_the_next_one_works(home, node, fault, lasts, step):
    node.start_agent(env=hooks.environment(hooks.fail_calls, home), program=["-m", "flashckpt_agent"])
    for number in itertools.count(1):
        folder, committed = home / str(number), False
        with Checkpointer(folder, keep_last=1) as checkpointer:
            checkpointer.save_checkpoint(1, stamped(-1), DISK).wait()
            with failing(home, number, fault, lasts), suppress(CheckpointError):
                checkpointer.save_checkpoint(step, stamped(2), DISK).wait()
                committed = True
            on_disk = flashckpt.load(folder)
            assert_same(on_disk, stamped(2 if committed else on_disk["step"]))
            assert committed or fault != "short"
            assert_same(checkpointer.load_checkpoint(), stamped(2))
            checkpointer.save_checkpoint(3, stamped(3), DISK).wait()
        assert [path.parent.name for path in folder.glob("step-*/*.distcp")] == ["step-3"]
        shutil.rmtree(folder)
        if not (home / "reached").exists():
            break
    assert number > 4
    print(f"{number - 1} calls failed in turn")


@pytest.mark.parametrize("lasts", [False, True])
def test_a_restore_is_whole_or_raises_and_never_starts_afresh(home, monkeypatch, lasts):
    with Checkpointer(home / "run") as checkpointer:
        for step in (1, 2):
            checkpointer.save_checkpoint(step, stamped(step))
    monkeypatch.setattr(local, "os", hooks.failing_os(home))
    for number in itertools.count(1):
        state = stamped(0)
        with (
            failing(home, number, "EIO", lasts),
            suppress(CheckpointError),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", CheckpointWarning)
            with Checkpointer(home / "run") as checkpointer:
                resumed = checkpointer.restore(state)
            assert_same(state, stamped(resumed.step))
            assert resumed.step == 2 or caught
        if not (home / "reached").exists():
            break
    assert number > 20
    print(f"{number - 1} calls failed in turn")


def test_a_node_tells_the_others_of_its_failed_write_once_the_disk_has_room(nodes, folder, tmp_path):
    def run(rank):
        checkpointer = Checkpointer(folder, rescue=False)
        checkpointer.save_checkpoint(1, stamped(1, rank)).wait()
        dist.barrier()
        if rank == 0:
            (tmp_path / "full").touch()
        with pytest.raises(CheckpointError, match="could not write its part" if rank else "No space left"):
            checkpointer.save_checkpoint(2, stamped(2, rank)).wait(30)
        if rank == 0:
            (tmp_path / "full").unlink()
        dist.barrier()

    pair = nodes(2)
    pair[0].env.update(hooks.environment(hooks.troubled_disk, 1, tmp_path))
    run_ranks(pair, run)


def test_a_save_fails_on_all_nodes_when_one_has_no_room_even_for_its_marker(nodes, folder, tmp_path):
    def run(rank):
        checkpointer = Checkpointer(folder, keep_last=2, rescue=False)
        checkpointer.save_checkpoint(1, stamped(1, rank)).wait()
        dist.barrier()
        if rank == 0:
            (tmp_path / "full").touch()
        unwritten = checkpointer.save_checkpoint(2, stamped(2, rank))
        if rank == 0:
            with pytest.raises(CheckpointError, match="No space left"):
                unwritten.wait()
            (tmp_path / "full").unlink()
        checkpointer.save_checkpoint(3, stamped(3, rank)).wait()
        with pytest.raises(CheckpointError, match="Step 2 was not written"):
            unwritten.wait()
        dist.barrier()

    pair = nodes(2)
    pair[0].env.update(hooks.environment(hooks.troubled_disk, 1, tmp_path))
    run_ranks(pair, run)
