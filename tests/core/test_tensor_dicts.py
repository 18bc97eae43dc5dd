"""A large dict of tensors is matched at once, with the results and the errors of the general way."""

import pytest
import torch

from flashckpt import MEMORY, Checkpointer, MismatchError
from flashckpt.restore.match.tensor_dicts import MIN_TENSORS
from harness import run_ranks
from harness.states import assert_same


def many(fill=torch.randn):
    return {f"t{n}": fill(2, 3) for n in range(MIN_TENSORS)}


@pytest.fixture
def ckpt(folder):
    with Checkpointer(folder, rescue=False) as ckpt:
        yield ckpt


@pytest.mark.parametrize(
    "odd",
    [
        lambda: torch.zeros(2, 3),
        lambda: torch.zeros(3, 2).T,
        lambda: torch.zeros(1, 3).expand(2, 3),
        lambda: torch.zeros(9)[3:].view(2, 3),
        lambda: torch._neg_view(torch.zeros(2, 3)),
    ],
)
def test_it_is_filled_in_any_order_and_autograd_is_told(ckpt, odd):
    saved, live = many(), dict(reversed((many(torch.zeros) | {"t7": odd()}).items()))
    ckpt.save_checkpoint(1, {"many": saved}, MEMORY)
    ckpt.restore({"many": live})
    assert_same({key: live[key] for key in saved}, saved)
    assert live["t0"]._version > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda live: live.update(t7=torch.zeros(3, 2)), r"t7 is float32 \[2, 3\] in the checkpoint"),
        (lambda live: live.update(t7=torch.zeros(2, 3).int()), r"t7 is float32 \[2, 3\] in the checkpoint"),
        (lambda live: live.update(t7=torch.zeros(2, 3).to_sparse()), "t7 cannot be filled"),
        (lambda live: live.update(t7=torch.zeros(2, 3, device="meta")), "t7 cannot be filled"),
        (lambda live: live.update(t7=live["t8"]), "tied here, and were saved apart"),
        (lambda live: live.update(other=live.pop("t7")), r"lacks many\.other and has many\.t7"),
    ],
)
def test_one_tensor_that_does_not_fit_is_named_and_nothing_changes(ckpt, change, message):
    ckpt.save_checkpoint(1, {"many": many()}, MEMORY)
    change(live := many(torch.zeros))
    with pytest.raises(MismatchError, match=message):
        ckpt.restore({"many": live})
    assert not live["t0"].any()


@pytest.mark.parametrize("order", [list, reversed])
def test_a_tie_to_a_tensor_outside_the_dict_must_have_been_saved_alike(ckpt, order):
    saved, live = many(), many(torch.zeros)
    state = dict(order([("many", live), ("tied", live["t3"])]))
    ckpt.save_checkpoint(1, {"many": saved, "tied": saved["t3"]}, MEMORY)
    ckpt.restore(state)
    assert_same(live, saved)
    ckpt.save_checkpoint(2, {"many": saved, "tied": torch.randn(2, 3)}, MEMORY)
    with pytest.raises(MismatchError, match="tied here, and were saved apart"):
        ckpt.restore(state)


def test_one_ranks_dict_does_not_hide_a_key_that_another_rank_has_dropped(folder):
    def job(rank):
        state = {"many": many() | ({"extra": torch.ones(1)} if rank else {})}
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, state, MEMORY)
            with pytest.raises(MismatchError, match=r"has many\.extra, which the state lacks"):
                ckpt.restore({"many": many()})

    run_ranks(2, job)
