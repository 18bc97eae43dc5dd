"""A restore fills every live tensor that fits, because a captured CUDA graph goes on using its address."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from flashckpt import MEMORY, Checkpointer
from harness import run_ranks
from harness.overlap import frozen
from harness.states import assert_same, network
from sharded import layouts


class OwnStateDict(torch.optim.Adam):
    def state_dict(self):
        return super().state_dict()


def addresses(optimizer):
    found = tree_leaves([list(optimizer.state.values()), optimizer.param_groups])
    tensors = [getattr(leaf, "_local_tensor", leaf) for leaf in found if isinstance(leaf, torch.Tensor)]
    return sorted(
        tensor.data_ptr() for tensor in tensors
    ), tensors  # those are kept, so no address is used again


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, torch.tensor(0.01)),
        lambda parameters: OwnStateDict(parameters, torch.tensor(0.01)),
        torch.optim.NAdam,
        torch.optim.ASGD,
        lambda parameters: torch.optim.LBFGS(parameters, history_size=2, max_iter=4),
    ],
)
def test_counters_rates_and_nested_state_keep_their_addresses(folder, make):
    model, batch = network(width=8).eval(), torch.randn(4, 8)
    optimizer = make(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        return loss.detach()

    optimizer.step(closure)
    state, expected = {"model": model, "optimizer": optimizer}, frozen(model, optimizer)
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        before, tensors = addresses(optimizer)
        for tensor in tensors:
            tensor.data.add_(1)
        ckpt.restore(state)
    assert addresses(optimizer)[0] == before
    assert_same(frozen(model, optimizer), expected)


def test_counters_that_are_one_tensor_here_and_were_saved_apart_come_back_apart(folder):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state.update(
        {model.weight: {"step": torch.tensor(1.0)}, model.bias: {"step": torch.tensor(2.0)}}
    )
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, [model, optimizer], MEMORY)
        optimizer.state[model.bias]["step"] = optimizer.state[model.weight]["step"]
        ckpt.restore([model, optimizer])
    assert [state["step"].item() for state in optimizer.state.values()] == [1, 2]


def test_sharded_optimizers_keep_their_addresses(tmp_path):
    def job(rank):
        wrappers = [layouts.fsdp1, lambda net: layouts.fsdp1(net, use_orig_params=True)]
        for number, wrap in enumerate([*wrappers, lambda net: layouts.fsdp2(net, layouts.line())]):
            state = layouts.with_adam(wrap(layouts.Net()))
            layouts.train(state, 1)
            with Checkpointer(tmp_path / str(number), rescue=False) as ckpt:
                ckpt.save_checkpoint(1, state, MEMORY)
                expected = layouts.train(state, 2, 3)
                before, _kept = addresses(state["optimizer"])
                ckpt.restore(state)
            assert addresses(state["optimizer"])[0] == before, number
            assert layouts.train(state, 2, 3) == expected, number

    run_ranks(2, job)
