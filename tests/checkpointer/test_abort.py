"""`abort()` leaves a run at once, and its saves stay in memory for the restart."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError
from flashckpt.save.staging.host_copy import HostCopy
from harness import run_ranks, until
from harness.states import assert_same, stamped


class Hook:
    """A part of a state that calls `function` in the middle of a save."""

    def __init__(self, function):
        self.function = function

    def state_dict(self):
        self.function()
        return {}

    def load_state_dict(self, _):
        pass


@pytest.mark.parametrize("placement", [[0, 0], [0, 1]], ids=["one node", "two nodes"])
def test_the_next_attempt_resumes_from_memory_although_one_rank_was_a_save_ahead(folder, nodes, placement):
    def job(rank):
        checkpointer = Checkpointer(folder, rescue=False)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        if rank == 0:
            checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY)  # `close` would wait for rank 1's
            checkpointer.abort()
        dist.barrier()
        checkpointer.abort()
        dist.barrier()
        with Checkpointer(folder, rescue=False) as restarted:
            restored = restarted.restore(state := stamped(0))
        assert_same(state, stamped(1, rank))
        return restored.step, restored.source

    machines = nodes(2)
    assert run_ranks([machines[n] for n in placement], job) == [(1, "memory")] * 2
    assert not list(folder.glob("step-*"))


def test_the_agent_rescues_the_newest_save(folder):
    checkpointer = Checkpointer(folder)
    checkpointer.save_checkpoint(1, stamped(1), MEMORY).wait()
    checkpointer.abort()
    until(lambda: list(folder.glob("step-1/*.manifest.json")))


def test_it_waits_for_no_disk_and_the_agent_finishes_the_write(folder, node):
    node.start_agent()
    node.hold_disk()
    checkpointer = Checkpointer(folder, rescue=False)
    handle = checkpointer.save_checkpoint(1, stamped(1), DISK)
    node.wait_until_disk_is_held()
    checkpointer.abort()
    with pytest.raises(CheckpointError, match="outcome of the save of step 1 is unknown"):
        handle.wait()
    node.release_disk()
    until(lambda: list(folder.glob("step-1/*.manifest.json")))


def test_afterwards_a_save_is_refused_and_closing_frees_nothing(folder, node):
    with Checkpointer(folder, rescue=False) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY).wait()
        checkpointer.abort()
        checkpointer.abort()
        with pytest.raises(CheckpointError, match="is closed"):
            checkpointer.save_checkpoint(2, stamped(2), MEMORY)
    assert node.segments()


def test_it_does_not_wait_for_another_threads_save_nor_unmap_the_slots_under_it(folder):
    def slots_are_mapped():
        with open("/proc/self/maps") as maps:
            return os.environ["FLASHCKPT_SHM_DIR"] in maps.read()

    inside, go_on = threading.Event(), threading.Event()
    checkpointer = Checkpointer(folder, rescue=False)
    checkpointer.save_checkpoint(1, stamped(1), MEMORY).wait()
    state = {**stamped(2), "pause": Hook(lambda: inside.set() or go_on.wait(60))}
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(checkpointer.save_checkpoint, 2, state, MEMORY)
        assert inside.wait(60)
        checkpointer.abort()
        assert not saving.done() and slots_are_mapped()
        go_on.set()
        assert "closed" in str(saving.exception(60))
    del saving  # its traceback may refer to a slot
    until(lambda: not slots_are_mapped())


def test_it_is_refused_inside_a_call_as_from_a_signal_handler(folder):
    with Checkpointer(folder) as checkpointer:
        with pytest.raises(CheckpointError, match="inside its own call"):
            checkpointer.save_checkpoint(1, {"hook": Hook(checkpointer.abort)}, MEMORY)
        checkpointer.save_checkpoint(2, stamped(2), MEMORY).wait()


def test_a_copy_that_goes_on_after_it_cannot_land_in_the_next_jobs_save(folder, monkeypatch):
    inside, go_on, run = threading.Event(), threading.Event(), HostCopy.run

    def late_run(*arguments):
        inside.set()
        assert go_on.wait(60)
        run(*arguments)

    old = Checkpointer(folder, rescue=False)
    old.save_checkpoint(1, stamped(1), MEMORY).wait()
    old.wait()
    with ThreadPoolExecutor(1) as pool, Checkpointer(folder, rescue=False) as new:
        with monkeypatch.context() as patch:
            patch.setattr(HostCopy, "run", late_run)
            saving = pool.submit(old.save_checkpoint, 2, stamped(2), MEMORY)
            assert inside.wait(60)
        old.abort()
        new.save_checkpoint(3, stamped(3), MEMORY).wait()
        go_on.set()
        assert isinstance(saving.exception(60), CheckpointError)
        new.restore(state := stamped(0))
    assert_same(state, stamped(3))
