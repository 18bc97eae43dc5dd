"""tests/data/format-2 was written once, by `write`, and never is again. Every release must open it."""

import enum
import io
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import flashckpt
from flashckpt import Checkpointer, DamagedError
from flashckpt_proto.formats import schema
from harness.states import assert_same

STORED = Path(__file__).parents[1] / "data/format-2"
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
Phase = enum.Enum("Phase", "FRESH SAVED")


class Pair(NamedTuple):
    first: int
    second: int


@dataclass
class Config:
    phase: Phase
    pair: Pair


class Scaled(torch.Tensor):
    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, shape, strides):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def build(filled):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    if filled:
        model.weight.data = torch.arange(6.0).view(2, 3)
        optimizer.state["weight"] = 7
        optimizer.state[model.weight] = {
            "columns": torch.arange(6.0).view(3, 2).t(),
            "sparse": torch.eye(2).to_sparse(),
            "composite": Scaled(torch.ones(2, 3, dtype=torch.int8), 0.5),
            "wrapper": Scaled(torch.ones(2, 3), 0.25),
        }
    config = Config(Phase.SAVED, Pair(1, 2)) if filled else Config(Phase.FRESH, Pair(0, 0))
    plain = {"config": config, "buffer": io.BytesIO(b"abc" * filled), "large": [1] * 5000 * filled}
    return {"model": model, "optimizer": optimizer, **plain}


def write(folder):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(7, build(True))


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "written now"])
def test_it_opens_whole(folder, is_stored):
    if not is_stored:
        write(folder)
    state, expected = build(False), build(True)
    flashckpt.load(STORED if is_stored else folder, state)
    assert_same(state["model"].state_dict(), expected["model"].state_dict())
    assert (state["config"], state["buffer"].read(), state["large"]) == (
        expected["config"],
        b"abc",
        [1] * 5000,
    )
    moments = state["optimizer"].state[state["model"].weight]
    assert state["optimizer"].state["weight"] == 7
    assert (moments["columns"].tolist(), moments["columns"].stride()) == ([[0, 2, 4], [1, 3, 5]], (1, 2))
    assert_same(moments["sparse"].to_dense(), torch.eye(2))
    for key, dtype, scale in (("composite", torch.int8, 0.5), ("wrapper", torch.float32, 0.25)):
        assert_same([moments[key].codes, moments[key].scale], [torch.ones(2, 3, dtype=dtype), scale])


def test_a_release_refuses_a_later_version(monkeypatch):
    monkeypatch.setattr(schema, "VERSION", 1)
    with pytest.raises(DamagedError, match=r"format version 2.*Upgrade flashckpt"):
        flashckpt.load(STORED, build(False))


def write_frozen(folder):
    """Step 1 has a frozen file, and step 2 omits those weights."""
    for step, frozen in enumerate(["keep", "omit"], 1):
        with Checkpointer(folder, frozen=frozen) as checkpointer:
            checkpointer.save_checkpoint(step, {"model": tuned(1.0)})


def tuned(head):
    model = torch.nn.Sequential(torch.nn.Linear(128, 128, bias=False), torch.nn.Linear(2, 1, bias=False))
    model[0].weight.requires_grad_(False).copy_(torch.arange(128.0 * 128).view(128, 128))
    model[1].weight.data.fill_(head)
    return model


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "written now"])
def test_saves_with_frozen_weights_open_whole(folder, is_stored):
    if not is_stored:
        write_frozen(folder)
    run, model = STORED.with_name("format-2-frozen") if is_stored else folder, tuned(0.0)
    assert_same(flashckpt.load(run, step=1)["model"], tuned(1.0).state_dict())
    flashckpt.load(run, {"model": model}, step=2)
    assert_same(model.state_dict(), tuned(1.0).state_dict())
