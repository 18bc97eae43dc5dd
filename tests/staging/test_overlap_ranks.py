"""Overlapped saves of wrapped models, on real ranks."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from flashckpt import MEMORY, Checkpointer, CheckpointError, RngState
from harness import run_ranks
from harness.overlap import HeldCopies
from harness.states import network, train


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def test_a_resumed_run_equals_an_unbroken_one_under_each_wrapper(tmp_path):
    wrappers = [DistributedDataParallel, fsdp2, fsdp1, lambda model: fsdp1(model, use_orig_params=True)]

    def run(rank):
        held = HeldCopies()
        for number, wrap in enumerate(wrappers):
            states = []
            for seed in (0, 1):
                model = wrap(network(seed))
                states.append(
                    {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": RngState()}
                )
            model, optimizer, _ = states[0].values()
            torch.manual_seed(rank)
            with Checkpointer(tmp_path / str(number), overlap=True, rescue=False) as ckpt:
                for step in range(3):  # the first comes before FSDP has set itself up
                    ckpt.save_checkpoint(step, states[0], MEMORY)
                    assert held.holding, number
                    unbroken = train(model, optimizer, 2)
                    assert not held.holding, number
                assert ckpt.restore(states[1]).step == 2
            assert train(states[1]["model"], states[1]["optimizer"], 2) == unbroken, number

    run_ranks(2, run)


def test_a_change_or_a_difference_on_one_rank_fails_the_save_on_all(folder, nodes):
    def run(rank):
        held = HeldCopies()
        model = DistributedDataParallel(network())
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
            ckpt.save_checkpoint(1, state, MEMORY).wait_captured()
            handle = ckpt.save_checkpoint(2, state, MEMORY)
            model.module[0].weight.data.add_(rank)
            held.release()
            with pytest.raises(CheckpointError, match=r"0\.weight changed"):
                handle.wait()
            handle = ckpt.save_checkpoint(3, state, MEMORY)
            held.release()
            with pytest.raises(CheckpointError, match="differ"):
                handle.wait()
            assert ckpt.restore(state).step == 1

    run_ranks(nodes(2), run)
