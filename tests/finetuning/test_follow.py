"""`flashckpt.follow` reads a run's saves beside its trainer."""

import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from flashckpt import MEMORY, Checkpointer, CheckpointWarning, MismatchError, UsageError, follow
from flashckpt.restore import restorer
from harness import Job, die, run_ranks, until
from harness.peers import flip
from harness.states import assert_same, network, stamped


def test_it_gives_the_newest_save_and_then_each_newer_one_across_a_restart(folder):
    state = {"weights": torch.empty(50_000)}
    saves = follow(folder, state, timeout=60)  # before the run exists

    def next_is(step, source):
        restored = next(saves)
        assert (restored.step, restored.source) == (step, source)
        assert_same(state["weights"], stamped(step)["weights"])

    ckpt = Checkpointer(folder)
    for step in (1, 2):
        ckpt.save_checkpoint(step, stamped(step), MEMORY)
    ckpt.wait(), ckpt.latest()
    next_is(2, "memory")
    ckpt.save_checkpoint(3, stamped(3), MEMORY)
    next_is(3, "memory")
    ckpt.abort()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(2, stamped(2), MEMORY)
        next_is(2, "memory")
        ckpt.save_checkpoint(5, stamped(5), MEMORY)
    next_is(5, "disk")
    shutil.rmtree(folder)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1))
    next_is(1, "disk")


def test_it_ends_after_its_timeout_and_leaves_no_trace(folder, node):
    assert list(follow(folder, timeout=0.05)) == []
    assert not folder.exists() and not node.agents()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1))
    before = sorted(folder.rglob("*"))
    assert [restored.step for restored in follow(folder, timeout=0)] == [1]
    assert sorted(folder.rglob("*")) == before


def test_a_slot_that_is_overwritten_during_the_read_is_not_yielded(folder, monkeypatch):
    state, read_all, steps = stamped(0), restorer.read_all, [2, 3]

    def overtaken(*arguments, **options):
        while steps:
            ckpt.save_checkpoint(steps[0], stamped(steps.pop(0)), MEMORY).wait()
        ckpt.wait(), ckpt.latest()
        return read_all(*arguments, **options)

    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), MEMORY)
        monkeypatch.setattr(restorer, "read_all", overtaken)
        assert next(follow(folder, state, timeout=60)).step == 3
    assert_same(state, stamped(3))


def test_every_yield_is_whole_while_a_trainer_saves_without_pause(folder):
    def trainer(rank):
        with Checkpointer(folder) as ckpt:
            step = 0
            while not (folder / "enough").exists():
                ckpt.save_checkpoint(step := step + 1, stamped(step, size=500_000), MEMORY)

    state, steps = stamped(0, size=500_000), []
    with Job(1, trainer, group=False) as job:
        for restored in follow(folder, state, timeout=60):
            assert_same(state, stamped(restored.step, size=500_000))
            steps.append(restored.step)
            if len(steps) == 10:
                break
        (folder / "enough").touch()
        job.results()
    assert steps == sorted(set(steps)) and len(steps) == 10


def test_a_follower_that_is_stopped_in_a_read_holds_up_no_save(folder, node):
    def follower(rank):
        restorer.read_all = lambda *_, **__: (
            (folder / "reading").touch(),
            os.kill(os.getpid(), signal.SIGSTOP),
        )
        next(follow(folder, stamped(0)))

    with Checkpointer(folder, timeout=20) as ckpt, Job(1, follower, group=False):
        ckpt.save_checkpoint(1, stamped(1), MEMORY)
        until((folder / "reading").exists)
        for step in range(2, 8):
            ckpt.save_checkpoint(step, stamped(step), MEMORY)
            ckpt.wait()
        assert len(node.segments()) == 2


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_poisoned_and_damaged_saves_are_passed_over(folder):
    model, live = network(), network(1)
    with Checkpointer(folder) as ckpt:
        for step in (1, 2, 3):
            model[0].weight.data.fill_(step if step < 3 else torch.nan)
            ckpt.save_checkpoint(step, {"model": model}).wait()
        assert [restored.step for restored in follow(folder, {"model": live}, timeout=0.1)] == [2]
    flip(next(folder.glob("step-2/*.distcp")), 5000)
    with pytest.warns(CheckpointWarning, match="Step 2 was passed over.*checksum"):
        assert [restored.step for restored in follow(folder, {"model": live}, timeout=0)] == [1]
    assert live[0].weight.eq(1).all()


def test_a_dict_may_ask_for_some_keys_and_a_module_must_fit(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": (model := network()), "step": 1})
    next(follow(folder, part := {"model": {"3.bias": torch.empty(160)}}))
    assert_same(part["model"]["3.bias"], model[3].bias.data)
    with pytest.raises(MismatchError, match=r"has model\.3\.weight"):
        next(follow(folder, {"model": network()[:3]}))
    with pytest.raises(UsageError, match="is one save"):
        follow(folder / "step-1")
    with pytest.raises(UsageError, match="timeout"):
        follow(folder, timeout="5")


def test_what_was_none_or_empty_takes_all_of_each_save(folder):
    saves = follow(folder, state := {"log": None, "more": {}}, timeout=60)
    with Checkpointer(folder) as ckpt:
        for step in (1, 2):
            grown = {str(number): torch.ones(1) for number in range(step)}
            ckpt.save_checkpoint(step, {"log": grown, "more": grown}, MEMORY)
            next(saves)
            assert_same(state, {"log": grown, "more": grown})


def test_sharded_readers_follow_together_in_their_own_layout(folder):
    def trainer(rank):
        ckpt = Checkpointer(folder, rescue=False)
        ckpt.save_checkpoint(7, {"model": fully_shard(network())}, MEMORY)
        ckpt.wait(), ckpt.latest()
        die()

    def reader(rank):
        model = fully_shard(network(1))
        found = [
            (each.step, each.source) for each in follow(folder, {"model": model}, timeout=0.2 * (1 + rank))
        ]
        assert_same(model[3].weight.full_tensor().data, network()[3].weight.data)
        return found

    run_ranks(2, trainer)
    assert run_ranks(3, reader) == [[(7, "memory")]] * 3


def test_one_node_of_a_ddp_job_has_all_weights_in_its_memory(folder, nodes, node):
    def trainer(rank):
        ckpt = Checkpointer(folder, rescue=False)
        ckpt.save_checkpoint(7, {"model": torch.nn.parallel.DistributedDataParallel(network())}, MEMORY)
        ckpt.wait(), ckpt.latest(), dist.barrier()
        ckpt.save_checkpoint(8, {"model": torch.nn.parallel.DistributedDataParallel(network())}, MEMORY)
        ckpt.wait(), ckpt.latest()
        die()

    run_ranks([*nodes(1), node], trainer)
    model = network(1)
    assert next(follow(folder, {"model": model}, timeout=60)).source == "memory"
    assert_same(model.state_dict(), network().state_dict())
