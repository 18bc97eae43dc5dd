"""Ranks that part ways, calls that are cut short, and processes that are ending."""

import errno
import sys
import threading
from concurrent.futures import thread as pools

import pytest
import torch
import torch.distributed as dist

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, exit_hooks
from harness import run_ranks, until
from harness.states import assert_same, stamped


class Stateful:
    def __init__(self, state_dict=dict, load_state_dict=dict):
        self.state_dict, self.load_state_dict = state_dict, load_state_dict


def raising(error):
    def call(*_):
        raise error

    return call


def test_a_load_state_dict_that_raises_on_one_rank_fails_the_restore_on_all(folder):
    def job(rank):
        state = {"loader": Stateful(load_state_dict=raising(KeyError("shard")) if rank else dict)}
        with Checkpointer(folder, rescue=False) as checkpointer:
            checkpointer.save_checkpoint(1, state, MEMORY)
            with pytest.raises(KeyError if rank else CheckpointError, match="shard"):
                checkpointer.restore(state)

    run_ranks(2, job)


def test_a_rank_whose_partner_never_comes_still_raises_its_own_error(folder):
    def job(rank):
        def give_up_soon():
            checkpointer.internals.group.timeout = 0.01
            raise KeyError("shard")

        checkpointer = Checkpointer(folder, rescue=False)
        checkpointer.save_checkpoint(1, {"loader": Stateful()}, MEMORY).wait()
        # Rank 0's `state_dict` waits in a collective that rank 1's never enters, and is then ended.
        with pytest.raises(KeyError if rank else SystemExit):
            checkpointer.restore(
                {"loader": Stateful(give_up_soon if rank else lambda: sys.exit(dist.barrier()))}
            )
        if rank:
            dist.barrier()

    run_ranks(2, job)


@pytest.mark.parametrize(
    ("placement", "stopped"), [([0, 1], 0), ([0, 0, 1], 1)], ids=["a whole node", "one rank of a node"]
)
def test_ranks_that_close_one_save_apart_do_not_wait_for_each_other(folder, nodes, placement, stopped):
    machines = nodes(2)

    def job(rank):
        checkpointer = Checkpointer(folder, timeout=60)
        checkpointer.save_checkpoint(1, {"w": torch.ones(3)}, MEMORY).wait()
        if rank != stopped:
            handle = checkpointer.save_checkpoint(2, {"w": torch.zeros(3)}, MEMORY)
            with pytest.raises(CheckpointError, match=f"Rank {stopped} ended without making this save"):
                handle.wait(30)
        checkpointer.close()

    run_ranks([machines[n] for n in placement], job)
    assert_same(flashckpt.load(folder), {"w": torch.ones(3)})


def test_an_interrupt_inside_one_ranks_save_fails_it_on_the_others_at_once(folder):
    def job(rank):
        state = {"loader": Stateful(raising(KeyboardInterrupt) if rank else dict)}
        with Checkpointer(folder, rescue=False) as checkpointer:
            with pytest.raises(KeyboardInterrupt if rank else CheckpointError) as caught:
                checkpointer.save_checkpoint(1, state, MEMORY).wait(30)
            torch.distributed.barrier()
        return str(caught.value)

    assert "Rank 1 could not save: KeyboardInterrupt" in run_ranks(2, job)[0]


def test_a_disk_that_fails_before_the_other_node_has_sealed_does_not_stop_the_saves(folder, nodes):
    machines = nodes(2)
    machines[1].start_agent()
    machines[1].fail_disk(errno.ENOSPC)

    def job(rank):
        with Checkpointer(folder, rescue=False, timeout=30) as checkpointer:
            checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
            settle = checkpointer._tracker._settle

            def noting(entry, progress):
                settled = settle(entry, progress)
                if progress.disk_error:
                    (folder / "failed").touch()
                return settled

            checkpointer._tracker._settle = noting
            until(lambda: rank or (folder / "failed").exists())
            with pytest.raises(CheckpointError, match="Step 2 was not written"):
                checkpointer.save_checkpoint(2, stamped(2, rank), DISK).wait()
            checkpointer.save_checkpoint(3, stamped(3, rank), MEMORY).wait()

    run_ranks(machines, job)


def test_a_reader_closes_quietly_when_the_running_job_has_reused_what_it_read(folder):
    def job(rank):
        checkpointer = Checkpointer(folder)
        checkpointer.save_checkpoint(1, {"w": torch.ones(3)}, MEMORY).wait()
        if rank == 0:
            reader = Checkpointer(folder, process_group=flashckpt.LOCAL)
            assert_same(reader.load_checkpoint(), {"w": torch.ones(3)})
        torch.distributed.barrier()
        checkpointer.save_checkpoint(2, {"w": torch.zeros(3)}, MEMORY).wait()
        if rank == 0:
            checkpointer.save_checkpoint(3, {"w": torch.zeros(3)}, MEMORY)
            reader.close()
        torch.distributed.barrier()

    run_ranks(2, job)


def test_no_thread_is_inside_the_store_when_a_script_ends_with_a_save_pending(folder, nodes):
    """The interpreter would end that thread inside C++, which aborts the process."""

    def job(rank):
        checkpointer = Checkpointer(folder, rescue=False)
        if rank == 0:
            tally, inside, go_on = (
                checkpointer._tracker._completion_vote,
                threading.Event(),
                threading.Event(),
            )
            vote, order = tally._count_ready, []

            def slow_vote(*arguments):
                inside.set()
                go_on.wait(0.2)
                order.append("vote")
                return vote(*arguments)

            tally._count_ready = slow_vote
            checkpointer.save_checkpoint(1, stamped(1), MEMORY)
            assert inside.wait(60)
            exit_hooks._finish()
            assert order == ["vote"]
        torch.distributed.barrier()

    run_ranks(nodes(2), job)


def test_an_exit_handler_can_save_a_state_that_takes_several_threads(folder, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_THREADS", "2")

    def job(_):
        checkpointer = Checkpointer(folder, rescue=False)
        pools._python_exit()  # as Python does before it calls the exit handlers
        checkpointer.save_checkpoint(1, stamped(1, size=5_000_000), MEMORY)

    run_ranks(1, job, group=False)
    with Checkpointer(folder, rescue=False) as checkpointer:
        assert_same(checkpointer.load_checkpoint(), stamped(1, size=5_000_000))


class Average:
    """Hands out its own containers, and refills them."""

    def __init__(self, value, **flags):
        self.shadow, self.flags = [torch.full((3,), value)], {"scale": torch.tensor(value), **flags}

    def state_dict(self):
        return {"shadow": self.shadow, "flags": self.flags}

    def load_state_dict(self, state):
        self.shadow.clear()
        self.shadow.extend(state["shadow"])
        self.flags.clear()
        self.flags.update(state["flags"])


@pytest.mark.parametrize("flags", [{}, {"diverged": True}], ids=["the same keys", "a later key"])
def test_an_object_that_refills_its_own_containers_gets_just_what_it_saved(folder, flags):
    saved, live = Average(1.0), Average(2.0, **flags)
    with Checkpointer(folder, rescue=False) as checkpointer:
        checkpointer.save_checkpoint(1, {"average": saved}, MEMORY)
        checkpointer.restore({"average": live})
    assert_same(live.state_dict(), saved.state_dict())
