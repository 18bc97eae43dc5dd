"""Memory saves only and no rescue, so whatever comes back has come from some node's memory."""

import pytest
import torch
import torch.distributed as dist

from flashckpt import DISK, MEMORY, Checkpointer, CheckpointWarning
from flashckpt.session.agent_client import AgentClient
from harness import KILLED, run_ranks
from harness.peers import flip, replicas_of, restore, save_and_die, status, until_replicated
from harness.states import assert_same, network, stamped, train


def test_each_of_two_nodes_can_be_replaced_in_turn(nodes, folder):
    pair = nodes(2)
    ranks = [pair[0], pair[0], pair[1], pair[1]]
    assert run_ranks(ranks, save_and_die, folder, range(1, 30)) == [KILLED] * 4
    pair[1].wipe()
    assert run_ranks(ranks, restore, folder, 1, [30]) == [(29, "memory")] * 2 + [(29, "peer")] * 2
    pair[0].wipe()
    assert run_ranks(ranks, restore, folder) == [(30, "peer")] * 2 + [(30, "memory")] * 2
    assert not list(folder.glob("step-*"))


def test_nodes_in_another_order_find_their_parts_and_free_what_is_no_longer_theirs(nodes, folder):
    a, b, c = nodes(3)
    run_ranks([a, b, c], save_and_die, folder, [1, 2])
    assert run_ranks([b, c, a], restore, folder) == [(2, "memory")] * 3  # each has its predecessor's replica
    assert run_ranks([c, a, b], restore, folder, 1, [3, 4]) == [(2, "peer")] * 3
    assert [len(node.segments()) for node in (a, b, c)] == [4] * 3


def test_two_replicas_outlast_the_loss_of_two_nodes(nodes, folder):
    three = nodes(3)
    run_ranks(three, save_and_die, folder, [1, 2], 2)
    three[0].wipe()
    three[1].wipe()
    assert run_ranks(three, restore, folder, 2) == [(2, "peer"), (2, "peer"), (2, "memory")]


def test_the_last_node_goes_on_alone_and_is_told_that_it_has_no_replicas(nodes, folder):
    def ddp(rank, resume):
        model = torch.nn.parallel.DistributedDataParallel(network(seed=resume)[::3])
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        if resume:
            with pytest.warns(CheckpointWarning, match="replicas=1 takes 2 nodes, and this job has 1"):
                checkpointer = Checkpointer(folder, replicas=1, rescue=False)
            assert checkpointer.restore(state).step == 1
        else:
            checkpointer = Checkpointer(folder, replicas=1, rescue=False)
            train(model, state["optimizer"])
        for step in range(1, 4 if resume else 2):
            checkpointer.save_checkpoint(step, state, MEMORY).wait()
        dist.barrier()
        return [dict(model.state_dict()), state["optimizer"].state_dict()["state"]]

    a, b = nodes(2)
    saved, _ = run_ranks([a, b], ddp, False)
    a.wipe()
    assert_same(run_ranks([b], ddp, True), [saved])
    assert len(b.segments()) == 2


def test_a_peer_is_asked_before_the_disk_and_a_damaged_replica_is_not_believed(nodes, folder):
    def save(rank):
        Checkpointer(folder, replicas=1).save_checkpoint(1, stamped(1, rank)).wait()
        until_replicated(1)
        dist.barrier()

    def from_disk(rank):
        with pytest.warns(CheckpointWarning, match="rank 1's part in a peer's memory is damaged"):
            return restore(rank, folder)

    a, b = nodes(2)
    run_ranks([a, b], save)
    b.wipe()
    assert run_ranks([a, b], restore, folder) == [(1, "memory"), (1, "peer")]
    (replica,) = replicas_of(a)
    flip(replica, 100_000)
    b.wipe()  # it may have fetched a sound copy
    assert run_ranks([a, b], from_disk) == [(1, "disk")] * 2


def test_new_agents_adopt_the_replicas_and_the_job_goes_on_through_them(nodes, folder):
    def save(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        checkpointer.wait()  # for the second slot
        dist.barrier()
        before = status()
        pair[rank].kill_agent()
        AgentClient().ensure()
        after = status()
        assert (after.used, after.runs[0].peer_step) == (
            sum(s.stat().st_size for s in pair[rank].segments()),
            1,
        )
        assert [slot.step for slot in after.runs[0].slots if slot.state == "replica"] == [1]
        assert after.pid != before.pid
        dist.barrier()  # or the other node's next replica could be arriving already
        checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY).wait()
        dist.barrier()

    pair = nodes(2)
    run_ranks(pair, save)
    pair[0].kill_agent()
    pair[1].wipe()
    assert run_ranks(pair, restore, folder) == [(2, "memory"), (2, "peer")]


def test_a_clean_end_puts_the_newest_save_on_disk_and_frees_the_replicas(nodes, folder):
    def save(rank):
        with Checkpointer(folder, replicas=1) as checkpointer:
            for step in range(1, 9):
                checkpointer.save_checkpoint(step, stamped(step, rank), MEMORY if step % 3 else DISK)

    pair = nodes(2)
    run_ranks(pair, save)
    assert [node.segments() for node in pair] == [[], []]
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-3", "step-6", "step-8"]
    assert run_ranks(pair, restore, folder) == [(8, "disk")] * 2


def test_an_overlapped_save_is_replicated_like_any_other(nodes, folder):
    def run(rank, resume):
        model = network(seed=rank + 10 * resume)
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        checkpointer = Checkpointer(folder, replicas=1, overlap=True, rescue=False)
        if resume:
            assert checkpointer.restore(state).step == 3
        for step in () if resume else (1, 2, 3):
            train(model, state["optimizer"])
            checkpointer.save_checkpoint(step, state, MEMORY)
        checkpointer.wait()
        assert resume or status().runs[0].peer_step == 3
        dist.barrier()
        return dict(model.state_dict())

    pair = nodes(2)
    saved = run_ranks(pair, run, False)
    pair[0].wipe()
    assert_same(run_ranks(pair, run, True), saved)
