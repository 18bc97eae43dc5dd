from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError
from harness import run_ranks
from harness.states import assert_same
from sharded.layouts import LAYOUTS, Net, build, fsdp1, gathered, line, stage, train, with_adam


class Factored(torch.optim.Optimizer):
    """Keeps what its parameters' spread does not tell: row sums, a transposed copy and a rank's own sums."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.ndim == 2:
                grad, state = parameter.grad, self.state[parameter]
                for key, value in {
                    "rows": grad.sum(1),
                    "turned": grad.t(),
                    "own": grad.to_local().sum(0),
                }.items():
                    state[key] = state[key] + value if key in state else value.clone()
                parameter -= 0.01 * (state["rows"].unsqueeze(1) + state["turned"].t())


def spreads(optimizer):
    return [
        {key: (type(value), getattr(value, "placements", None), value.shape) for key, value in entry.items()}
        for entry in optimizer.state.values()
    ]


def test_state_that_is_not_spread_like_its_parameter_comes_back_as_it_was(folder):
    def made(optimizer, seed):
        model = LAYOUTS["fsdp2"](Net(seed))
        return {"model": model, "optimizer": optimizer(model.parameters())}

    def job(rank):
        with Checkpointer(folder) as checkpointer:
            for optimizer in (Factored, torch.optim.NAdam):
                train(state := made(optimizer, 0), 1)
                checkpointer.save_checkpoint(1, state, MEMORY)
                checkpointer.restore(resumed := made(optimizer, 1))
                assert spreads(resumed["optimizer"]) == spreads(state["optimizer"])
                assert train(resumed, 2, 3) == train(state, 2, 3)

    run_ranks(2, job)


def test_a_plain_optimizers_factors_become_dtensors_under_fsdp2(folder):
    def with_adafactor(model):
        return {"model": model, "optimizer": torch.optim.Adafactor(model.parameters())}

    def job(rank):
        flashckpt.load(folder, state := with_adafactor(LAYOUTS["fsdp2"](Net(1))))
        assert_same(gathered(state), expected)
        assert isinstance(state["optimizer"].state[state["model"].embed.weight]["row_var"], DTensor)

    train(plain := with_adafactor(Net()), 1)
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, plain)
    expected = gathered(plain)
    run_ranks(2, job)


def test_a_restore_allocates_no_whole_sharded_tensor(folder):
    rows = 96

    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if DTensor in types:
                return NotImplemented
            result = function(*arguments, **(options or {}))
            if type(result) is torch.Tensor and result.is_cpu and result.is_floating_point():
                self.elements = max(self.elements, result.numel())
            return result

    def job(rank):
        states = [with_adam(wrap(nn.Embedding(rows, 100))) for wrap in (fully_shard, fsdp1, fully_shard)]
        train(states[0], 1)
        with Checkpointer(folder) as checkpointer, Largest() as largest:
            for saved, restored in pairwise(states):
                checkpointer.save_checkpoint(1, saved, MEMORY)
                checkpointer.restore(restored)
        assert_same(gathered(states[2]), gathered(states[0]))
        return largest.elements

    assert run_ranks(2, job) == [rows * 100 // 2] * 2


def test_tied_weights_are_stored_once_though_some_ranks_hold_none_of_them(folder):
    def tied(value):
        weight = distribute_tensor(torch.full((2, 50_000), value), line(), [Shard(0)], src_data_rank=None)
        return {"first": weight, "second": weight}

    def job(rank):
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, tied(1.0))
            checkpointer.restore(state := tied(0.0))
            assert state["second"].full_tensor().eq(1).all()
            checkpointer.save_checkpoint(2, {"first": tied(1.0)["first"], "second": tied(2.0)["first"]})
            with pytest.raises(CheckpointError, match="first and second are tied here"):
                checkpointer.restore(state)

    run_ranks(3, job)
    assert sum(file.stat().st_size for file in folder.glob("step-1/*.distcp")) < 410_000


def test_stages_whose_optimizers_are_saved_without_their_modules_are_not_mixed_up(folder):
    def job(rank):
        train(state := with_adam(stage(Net(), rank + 1, 4)), 1)
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, {"optimizer": state["optimizer"]})

    run_ranks(2, job)
    with pytest.raises(CheckpointError, match="differed between the ranks"):
        flashckpt.load(folder, {"optimizer": with_adam(stage(Net(), 1, 4))["optimizer"]})


def test_zero_keeps_only_its_share_and_refuses_to_overlap_with_ddp(folder):
    def job(rank):
        train(state := build("ddp"), 1)
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, state, MEMORY)
            checkpointer.restore(zero := build("zero", seed=1))
            assert 0 < len(zero["optimizer"].optim.state) < len(state["optimizer"].state)
            assert train(zero, 2, 3) == train(state, 2, 3)
            parameters = DistributedDataParallel(Net()).parameters()
            overlapped = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, overlap_with_ddp=True)
            with pytest.raises(CheckpointError, match="overlap_with_ddp"):
                checkpointer.save_checkpoint(2, {"optimizer": overlapped})

    run_ranks(2, job)
