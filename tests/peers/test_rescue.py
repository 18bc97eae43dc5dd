"""Agents that commit among themselves, with nodes, trainers or markers missing."""

import threading

import pytest
import torch.distributed as dist

import flashckpt
from flashckpt import MEMORY, Checkpointer
from flashckpt.save.completion.vote import CompletionVote
from harness import Job, die, run_ranks, until
from harness.peers import restore, status
from harness.states import assert_same, stamped


def committed(folder, step):
    return list(folder.glob(f"step-{step}/*.manifest.json"))


def wait_to_be_killed(signal_file):
    dist.barrier()
    signal_file.touch()
    threading.Event().wait()


def test_survivors_commit_the_last_replicated_save_of_a_lost_node(faulty_nodes, folder, tmp_path):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        dist.barrier()
        (three[1].root / "stall").touch()
        checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY)
        until(lambda: status().runs[0].memory_step == 2)
        wait_to_be_killed(tmp_path / "saved")

    three = faulty_nodes(3)
    with Job(three, run) as job:
        until((tmp_path / "saved").exists)
        three[0].wipe()
        job.kill()
    until(lambda: committed(folder, 1))
    for node in three:
        node.wipe()
    assert not committed(folder, 2)
    assert run_ranks([three[0]] * 3, restore, folder, 0) == [(1, "disk")] * 3


def test_a_node_with_a_stuck_disk_has_its_part_written_by_its_peer(faulty_nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1)
        handle = checkpointer.save_checkpoint(1, stamped(1, rank))
        if rank == 0:
            handle.wait()
            assert_same(flashckpt.load(folder)["step"], 1)
            pair[1].release_disk()  # its late write must not harm what is committed
        checkpointer.close()

    pair = faulty_nodes(2)
    pair[1].hold_disk()
    run_ranks(pair, run)
    assert not list(folder.glob("step-1/*.tmp-*"))
    assert run_ranks(pair, restore, folder) == [(1, "disk")] * 2


@pytest.mark.parametrize("replicas", [0, 1])
def test_a_save_that_all_sealed_is_committed_though_no_agent_knew_it(nodes, folder, replicas):
    def run(rank):
        checkpointer = Checkpointer(folder, replicas=replicas)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        CompletionVote.verdict = lambda *_: None  # the store goes with the launchers
        checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY)
        dist.barrier()
        assert status().runs[0].memory_step == 1
        dist.barrier()
        die()

    pair = nodes(2)
    run_ranks(pair, run)
    until(lambda: committed(folder, 2))
    for node in pair:
        node.wipe()
    assert run_ranks([pair[0]] * 2, restore, folder, 0) == [(2, "disk")] * 2


def test_a_marker_that_stays_invisible_only_delays_the_commit(faulty_nodes, folder):
    def run(rank):
        checkpointer = Checkpointer(folder)
        handle = checkpointer.save_checkpoint(1, stamped(1, rank))
        until(lambda: all((node.root / "missed").exists() for node in pair))
        with pytest.raises(TimeoutError, match="still being written"):
            handle.wait(2)
        assert not committed(folder, 1)
        assert checkpointer.restore(stamped(0)).step == 1
        dist.barrier()
        (pair[rank].root / "blind").unlink()
        handle.wait()
        checkpointer.close()

    pair = faulty_nodes(2)
    for rank, node in enumerate(pair):
        (node.root / "blind").write_text(str(1 - rank))
    run_ranks(pair, run)
    assert run_ranks(pair, restore, folder, 0) == [(1, "disk")] * 2
