"""Peers that are frozen, slow, wrong or full. Training goes on, and is told."""

import pytest
import torch.distributed as dist

from flashckpt import MEMORY, Checkpointer, CheckpointError, CheckpointWarning
from flashckpt_proto.errors import NotReplicatedError
from harness import run_ranks, until
from harness.peers import restore, status
from harness.states import stamped


def save(checkpointer, step):
    return checkpointer.save_checkpoint(step, stamped(step, dist.get_rank()), MEMORY)


def after_passing_over(rank, folder, step):
    with pytest.warns(CheckpointWarning, match=f"passing over step {step}, because rank"):
        return restore(rank, folder)


def test_a_node_lost_before_a_complete_save_is_replicated_means_the_one_before(faulty_nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        save(checkpointer, 1).wait()
        dist.barrier()
        (pair[0].root / "stall").touch()
        handles = [save(checkpointer, 2), save(checkpointer, 3)]
        until(lambda: status().runs[0].memory_step == 3 and (pair[0].root / "stalled").exists())
        assert (status().runs[0].peer_step, [handle.done() for handle in handles]) == (1, [False] * 2)
        dist.barrier()

    pair = faulty_nodes(2)
    run_ranks(pair, run)
    pair[1].wipe()
    assert run_ranks(pair, after_passing_over, folder, 3) == [(1, "memory"), (1, "peer")]


def test_saves_go_on_past_a_frozen_peer_and_keep_the_last_replicated_one(faulty_nodes, folder, monkeypatch):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        with pytest.warns(CheckpointWarning, match="is not replicated.* back to step 1") as told:
            save(checkpointer, 1).wait()
            dist.barrier()
            (pair[0].root / "stall").touch()
            handles = [save(checkpointer, step) for step in range(2, 30)]
            checkpointer.wait()
        assert len(told) == 1
        assert all(isinstance(handle.error, NotReplicatedError) for handle in handles)
        (found,) = status().runs
        assert (found.memory_step, found.peer_step) == (29, 1)
        assert sum(slot.state != "replica" for slot in found.slots) <= 4
        assert found.peer_problems
        dist.barrier()

    monkeypatch.setenv("FLASHCKPT_PEER_TIMEOUT", "2")
    pair = faulty_nodes(2)
    run_ranks(pair, run)
    monkeypatch.delenv("FLASHCKPT_PEER_TIMEOUT")
    assert run_ranks(pair, restore, folder) == [(29, "memory")] * 2
    pair[1].wipe()
    assert run_ranks(pair, after_passing_over, folder, 29) == [(1, "memory"), (1, "peer")]


def test_a_replica_that_arrives_damaged_is_refused_and_the_next_clears_the_problem(faulty_nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        with pytest.warns(CheckpointWarning, match="back to the newest save on disk"):
            with pytest.raises(NotReplicatedError, match="step 1: the replica fails its checksums"):
                save(checkpointer, 1).wait()
            checkpointer.wait()
        (found,) = status().runs
        assert len(found.peer_problems) == 1 and not found.HasField("peer_step")
        dist.barrier()
        (pair[0].root / "garble").unlink(missing_ok=True)
        save(checkpointer, 2).wait()
        (found,) = status().runs
        assert (found.peer_step, found.peer_problems) == (2, [])
        checkpointer.close()

    pair = faulty_nodes(2)
    (pair[0].root / "garble").touch()
    run_ranks(pair, run)


def test_a_holder_whose_agent_is_killed_in_mid_replica_gets_it_again(faulty_nodes, folder, monkeypatch):
    def run(rank):
        handle = save(Checkpointer(folder, replicas=1, rescue=False), 1)
        if rank == 0:
            until((pair[0].root / "stalled").exists)
            pair[0].kill_agent()
        handle.wait()
        assert not status().runs[0].peer_problems
        dist.barrier()

    monkeypatch.setenv("FLASHCKPT_PEER_TIMEOUT", "60")
    pair = faulty_nodes(2)
    (pair[0].root / "stall").touch()
    run_ranks(pair, run)
    pair[1].wipe()
    assert run_ranks(pair, restore, folder) == [(1, "memory"), (1, "peer")]


def test_replicas_count_against_the_budget_and_never_take_a_nodes_own_slots(faulty_nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        with pytest.warns(CheckpointWarning, match="no room for a replica.*FLASHCKPT_MEMORY_LIMIT"):
            for step in range(1, 6):
                save(checkpointer, step)
            checkpointer.wait()
        found = status()
        assert found.used <= found.budget and found.runs[0].memory_step == 5
        dist.barrier()

    run_ranks(faulty_nodes(2, "--memory-limit", "1200KiB"), run)  # a slot takes 500


def test_ranks_that_ask_for_different_replicas_are_told(folder):
    def run(rank):
        with pytest.raises(ValueError, match=r"same replicas, and they ask for \[0, 1\]"):
            Checkpointer(folder, replicas=rank)

    run_ranks(2, run)


@pytest.mark.parametrize("replicas", [-1, 1.5, True, "1"])
def test_replicas_must_be_a_whole_number(folder, replicas):
    with pytest.raises(ValueError, match="replicas must be a whole number"):
        Checkpointer(folder, replicas=replicas)


def test_a_save_that_a_wiped_node_had_sealed_fails_on_the_others_too(nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, rescue=False)
        if rank == 0:
            dist.barrier()
        handle = save(checkpointer, 1)
        if rank == 1:
            pair[1].wipe_under_trainers()
        with pytest.raises(CheckpointError, match="did not find it in memory"):
            handle.wait()
        if rank == 1:
            dist.barrier()
        dist.barrier()

    pair = nodes(2)
    run_ranks(pair, run)
