"""A save goes to disk when it is asked for, though some nodes have no part of their own in it."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer
from flashckpt_proto.formats import slot
from harness import run_ranks, until
from harness.peers import save_and_die, status
from harness.states import assert_same, stamped


def assert_on_disk(folder, step, ranks=2):
    def load(rank):
        flashckpt.load(folder, state := stamped(0), step=step)
        assert_same(state, stamped(step, rank))

    until(lambda: list(folder.glob(f"step-{step}/*.manifest.json")))
    run_ranks(ranks, load)


def save_two_steps(checkpointer, rank):
    for step in (1, 2):
        checkpointer.save_checkpoint(step, stamped(step, rank), MEMORY).wait()
    checkpointer.wait()
    dist.barrier()


@pytest.mark.parametrize("restores", [True, pytest.param(False, marks=pytest.mark.long)])
def test_close_writes_a_save_of_which_only_fetched_copies_are_left(nodes, folder, restores):
    def lose_both_in_turn(rank):
        save_two_steps(checkpointer := Checkpointer(folder, replicas=1, rescue=False), rank)
        for lost in range(2):
            if rank == lost:
                pair[lost].wipe_under_trainers()
                checkpointer.steps()  # which starts a new agent
                until(lambda: [each.state for each in status().runs[0].slots] == ["replica"] * 2)
            dist.barrier()

    def restore_and_close(rank):
        with Checkpointer(folder, replicas=1) as checkpointer:
            assert (checkpointer.restore(stamped(0)) if restores else checkpointer.latest()).step == 2

    pair = nodes(2)
    run_ranks(pair, lose_both_in_turn)
    run_ranks(pair, restore_and_close)
    assert_on_disk(folder, 2)


@pytest.mark.long
def test_close_writes_a_save_of_which_each_node_has_lost_one_ranks_part(nodes, folder):
    def restore_and_close(rank):
        with Checkpointer(folder, replicas=1) as checkpointer:
            assert checkpointer.restore(stamped(0)).step == 2

    first, second = nodes(2)
    run_ranks([first, first, second, second], save_and_die, folder, [1, 2])
    for node in (first, second):
        node.kill_agent()
        for path in node.segments():
            record = slot.read("", path.read_bytes()).record
            if record.seal.rank % 2 and not record.replica:
                path.unlink()
    run_ranks([first, first, second, second], restore_and_close)
    assert_on_disk(folder, 2, ranks=4)


@pytest.mark.long
def test_close_waits_for_the_peer_of_a_node_that_has_just_lost_its_memory(nodes, folder):
    def job(rank):
        with Checkpointer(folder, replicas=1) as checkpointer:
            save_two_steps(checkpointer, rank)
            if rank == 1:
                pair[1].wipe_under_trainers()
        assert list(folder.glob("step-2/*.manifest.json"))

    run_ranks(pair := nodes(2), job)
    assert_on_disk(folder, 2)


@pytest.mark.parametrize("change", ["grown", pytest.param("replaced", marks=pytest.mark.long)])
def test_the_step_that_was_just_restored_can_be_pinned(nodes, folder, change):
    def job(rank):
        with Checkpointer(folder, replicas=1, rescue=False, keep_last=1) as checkpointer:
            checkpointer.pin(checkpointer.latest().step)
            assert list(folder.glob("step-2/*.manifest.json"))
            for step in (3, 4):
                checkpointer.save_checkpoint(step, stamped(step, rank), DISK).wait()

    first, second, spare = nodes(3)
    run_ranks([first, second], save_and_die, folder, [1, 2])
    run_ranks([first, second, spare] if change == "grown" else [first, spare], job)
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-2", "step-4"]
    assert_on_disk(folder, 2)


@pytest.mark.long
def test_a_new_first_node_does_not_sweep_the_older_save_that_the_script_returned_to(nodes, folder):
    def job(rank):
        with Checkpointer(folder, replicas=1, rescue=False) as checkpointer:
            checkpointer.restore(stamped(0), step=1)
            for step in (2, 3, 4):
                checkpointer.save_checkpoint(step, stamped(step, rank), DISK).wait()

    first, second, spare = nodes(3)
    run_ranks([first, second], save_and_die, folder, [1, 2])
    run_ranks([spare, second], job)
    assert_on_disk(folder, 1)


@pytest.mark.long
def test_a_first_node_that_has_lost_its_memory_does_not_sweep_the_way_back(nodes, folder):
    def job(rank):
        warnings.filterwarnings("ignore", "Step . has a NaN")
        with Checkpointer(folder, replicas=1, rescue=False) as checkpointer:
            save_two_steps(checkpointer, rank)
            if rank == 0:
                pair[0].wipe_under_trainers()
            dist.barrier()
            for step in (3, 4, 5):
                checkpointer.save_checkpoint(step, {"weights": torch.full((8,), math.nan)}, DISK).wait()

    run_ranks(pair := nodes(2), job)
    assert_on_disk(folder, 2)
