"""Copies that were lost with a node are made again, with no further save and no disk."""

import torch.distributed as dist

from flashckpt import MEMORY, Checkpointer
from flashckpt.session.agent_client import AgentClient
from harness import run_ranks, until
from harness.peers import flip, replicas_of, restore, save_and_die, status
from harness.states import stamped


def ranks_held(step):
    """Returns the ranks whose part of `step` the calling rank's node holds."""
    return sorted(slot.rank for slot in status().runs[0].slots if slot.step == step)


def resume_until_it_holds(rank, folder, step, shares):
    checkpointer = Checkpointer(folder, replicas=1, rescue=False)
    assert checkpointer.restore(stamped(0)).step == step
    until(lambda: ranks_held(step) == shares[rank])
    dist.barrier()


def test_a_fresh_node_fetches_its_copies_after_the_restore(nodes, folder):
    three = nodes(3)
    run_ranks(three, save_and_die, folder, [1, 2])
    three[1].wipe()
    run_ranks(three, resume_until_it_holds, folder, 2, [[0, 2], [0, 1], [1, 2]])
    three[1].kill_agent()  # the next one adopts them
    three[2].wipe()
    assert run_ranks(three, restore, folder, 1, [3, 4]) == [(2, "memory"), (2, "memory"), (2, "peer")]
    assert [len(node.segments()) for node in three] == [4] * 3  # the fetched ones have gone


def test_a_node_that_is_wiped_under_a_running_job_fetches_its_copies(nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        checkpointer.wait()
        dist.barrier()
        if rank == 1:
            pair[1].wipe_under_trainers()
            AgentClient().ensure()  # as the launcher does
            until(lambda: ranks_held(1) == [0, 1] and status().runs[0].peer_step == 1)
        dist.barrier()

    pair = nodes(2)
    run_ranks(pair, run)
    pair[0].wipe()
    assert run_ranks(pair, restore, folder) == [(1, "peer"), (1, "memory")]


def test_a_rotten_copy_is_not_passed_on_and_the_next_save_ends_the_trouble(nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        assert checkpointer.latest().step == 1
        if rank == 1:
            until(lambda: "fails its checksums" in str(status().runs[0].peer_problems))
            until(lambda: ranks_held(1) == [0])
        checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY).wait()
        until(lambda: not status().runs[0].peer_problems)
        dist.barrier()

    pair = nodes(2)
    run_ranks(pair, save_and_die, folder, [1])
    pair[1].wipe()
    flip(*replicas_of(pair[0]), 100_000)
    run_ranks(pair, run)


def test_no_copy_is_fetched_that_would_leave_no_memory_for_the_next_replica(nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        assert checkpointer.latest().step == 1
        if rank == 1:
            until(lambda: "FLASHCKPT_MEMORY_LIMIT" in str(status().runs[0].peer_problems))
        dist.barrier()
        for step in (2, 3):
            checkpointer.save_checkpoint(step, stamped(step, rank), MEMORY).wait()
        dist.barrier()

    pair = nodes(2)
    run_ranks(pair, save_and_die, folder, [1])
    pair[1].wipe()
    slot_bytes = max(segment.stat().st_size for segment in pair[0].segments())
    pair[1].env["FLASHCKPT_MEMORY_LIMIT"] = str(int(4.5 * slot_bytes))
    run_ranks(pair, run)
