"""An object with `state_dict` and `load_state_dict` gets back what it gave, and saving changes nothing."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import flashckpt
from flashckpt import (
    MEMORY,
    Checkpointer,
    CheckpointWarning,
    DamagedError,
    MismatchError,
    RngState,
    UnsupportedValueError,
)
from flashckpt.state import checked_copies
from harness import run_ranks
from harness.states import assert_same
from resume.stock import assert_resumes_like_stock, mlp, run, step, trained_by
from resume.test_modules import Gain, InverseGain, observed, pytestmark  # noqa: F401
from sharded import layouts


class Holder:
    def __init__(self, contents):
        self.contents = contents

    def state_dict(self):
        return {"contents": self.contents}

    def load_state_dict(self, saved):
        self.contents = saved["contents"]


class Wrapper:
    def __init__(self, inner):
        self.inner = inner
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


def random_tree(rng, depth=3):
    kind = rng.choice(["tensor", "tensor", "value", *(["dict", "list", "tuple"] * 2 if depth else [])])
    if kind == "tensor":
        shape = [rng.randrange(3) for _ in range(rng.randrange(3))]
        return (torch.randn(shape) * 9).to(rng.choice([torch.float32, torch.float32, torch.int64]))
    if kind == "value":
        return rng.choice([None, 1, "text", [], np.arange(rng.randrange(3))])
    items = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    return (
        dict(zip(rng.sample(["a", "b", "c.d", 1], 4), items))
        if kind == "dict"
        else {"list": list, "tuple": tuple}[kind](items)
    )


def test_it_comes_back_whatever_the_fresh_object_holds(folder):
    rng = random.Random(0)
    with Checkpointer(folder, rescue=False) as ckpt:
        for _ in range(200):
            old, new = Holder(random_tree(rng)), Holder(random_tree(rng))
            ckpt.save_checkpoint(1, {"holder": old}, MEMORY)
            ckpt.restore({"holder": new})
            assert_same(new.contents, old.contents)


@pytest.mark.parametrize("is_owner", [False, True])
def test_tensors_that_are_one_when_fresh_come_back_apart(folder, is_owner):
    model = nn.Linear(2, 2)
    if is_owner:
        model.register_load_state_dict_post_hook(lambda *_: None)
    old, new = (
        Holder([torch.randn(2, 2) for _ in range(3)]),
        Holder([model.weight.data, *[torch.zeros(2, 2)] * 2]),
    )
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"holder": old, "model": (saved := nn.Linear(2, 2))})
        ckpt.restore({"holder": new, "model": model})
    assert_same([new.contents, model.weight], [old.contents, saved.weight])


def reset_and_add(own, saved):
    own.zero_()
    own += saved


def reset_after_slicing(own, saved):
    rows = saved[:3]
    nn.init.normal_(own.data)
    own[:3] = rows


@pytest.mark.parametrize("load", [reset_and_add, reset_after_slicing, torch.Tensor.add_])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_loader_that_writes_before_it_reads_gets_the_saved_values(folder, monkeypatch, load, is_large):
    monkeypatch.setattr(checked_copies, "_BACKUP_BYTES", 0 if is_large else 100)
    new = Holder(torch.zeros(3))
    new.load_state_dict = lambda saved: load(new.contents, saved["contents"])
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"sum": Holder(torch.ones(3))})
        if is_large and load is torch.Tensor.add_:
            with pytest.raises(MismatchError, match="adds a saved tensor to its own"):
                ckpt.restore({"sum": new})
        else:
            ckpt.restore({"sum": new})
            assert new.contents.tolist() == [1, 1, 1]


def test_ties_and_requires_grad_come_back(folder):
    tied, new = torch.ones(2), Holder([torch.zeros(2), torch.zeros(2)])
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"holder": Holder([tied, tied, torch.ones(1, requires_grad=True)])})
        ckpt.restore({"holder": new})
    assert new.contents[0] is new.contents[1] and new.contents[2].requires_grad


def test_an_object_inside_another_is_loaded_as_itself(folder):
    outer = Holder(inner := Holder(0))
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"outer": Holder(Holder(5))})
        ckpt.restore({"outer": outer})
    assert (outer.contents, inner.contents) == (inner, 5)


def test_an_older_save_never_leaves_what_a_damaged_one_has_overwritten(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"part": Holder({"a": torch.ones(2)})})
        ckpt.save_checkpoint(2, {"part": Holder({"a": torch.ones(2), "b": torch.full((9,), 222.0)})})
    (file,) = folder.glob("step-2/*.distcp")
    file.write_bytes(file.read_bytes().replace(torch.tensor(222.0).numpy().tobytes(), b"oops", 1))
    with pytest.raises(DamagedError, match="partly overwritten"):
        flashckpt.load(folder, {"part": Holder({"a": torch.zeros(2), "b": torch.zeros(9)})})


@pytest.mark.parametrize("owner", ["hook", "wrapper"])
def test_a_layer_that_moves_to_another_pipeline_stage_reaches_its_new_owner(folder, owner):
    def stage(numbers, value):
        model = nn.ModuleDict({str(number): nn.Linear(1, 1, bias=False) for number in numbers})
        for layer in model.values():
            nn.init.constant_(layer.weight, value)
        if owner == "hook":
            model.register_load_state_dict_post_hook(lambda *_: None)
        return model, Wrapper(model) if owner == "wrapper" else model

    def job(rank):
        model, part = stage([[0], [1, 2]][rank], 0)
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, {"stage": stage([[0, 1], [2]][rank], 7)[1]}, MEMORY)
            ckpt.restore({"stage": part})
        return [layer.weight.item() for layer in model.values()]

    assert run_ranks(2, job) == [[7], [7, 7]]


def test_keys_that_no_stage_has_yet_reach_every_rank_of_a_larger_job(folder):
    saved = {"count": torch.ones(1), "val.loss": 0.3, "val.sums": torch.ones(2)}
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"holder": Holder(saved)})

    def job(_):
        with Checkpointer(folder) as ckpt:
            ckpt.restore({"holder": (new := Holder({"count": torch.zeros(1)}))})
        assert_same(new.contents, saved)

    run_ranks(2, job)


def test_a_loader_that_relies_on_filling_in_place_is_not_left_unfilled_in_silence(folder):
    class InPlace(Holder):
        def load_state_dict(self, saved):
            pass

    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"part": InPlace({"a": torch.ones(3)})})
        with pytest.warns(CheckpointWarning, match=r"lacks these.*part\.contents\.b"):
            ckpt.restore({"part": (new := InPlace({"a": torch.zeros(3), "b": torch.zeros(1)}))})
        assert new.contents["a"].tolist() == [1, 1, 1]
        with pytest.raises(MismatchError, match=r"not taken.*part\.contents\.a.*overwritten"):
            ckpt.restore({"part": InPlace({"a": torch.zeros(4)})})


@pytest.mark.parametrize(("old", "new"), [(observed, observed), (Gain, InverseGain), (InverseGain,) * 2])
def test_wrapped_modules_and_optimizers_resume(folder, old, new):
    def wrapped(build):
        return lambda: {key: Wrapper(part) for key, part in trained_by(build()).items()}

    def train(state):
        return step({key: part.inner for key, part in state.items()})

    assert_resumes_like_stock(folder, wrapped(old), train, remake=wrapped(new))


def test_a_wrapped_fresh_optimizer_gets_its_state_sharded(folder):
    def job(_):
        layouts.train(old := layouts.build("fsdp2"), 1)
        new = layouts.build("fsdp2", seed=1)
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, {**old, "optimizer": Wrapper(old["optimizer"])}, MEMORY)
            ckpt.restore({**new, "optimizer": Wrapper(new["optimizer"])})
        assert_same(layouts.gathered(new), layouts.gathered(old))
        layouts.train(new, 1)

    run_ranks(2, job)


def test_a_module_in_a_list_that_has_grown_is_refused_with_advice_that_works(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"pool": Holder([mlp()])})
        with pytest.raises(MismatchError, match=r"pool\.contents\.0 was saved from an object.*state_dict"):
            ckpt.restore({"pool": Holder([])})
        ckpt.save_checkpoint(2, {"pool": (old := Holder([mlp().state_dict()]))})
        ckpt.restore({"pool": (new := Holder([]))})
    assert_same(new.contents, old.contents)


@pytest.mark.parametrize("order", [list, reversed])
def test_draws_of_a_state_dict_are_undone(folder, order):
    def draw():
        return [random.random(), np.random.rand(), torch.rand(()).item()]

    drawing = Holder(None)
    drawing.state_dict = lambda: {"contents": draw()}
    state = dict(order([("rng", RngState()), ("drawing", drawing)]))
    before = RngState().state_dict()
    expected = draw()
    RngState().load_state_dict(before)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, state)
        assert draw() == expected
        ckpt.restore(state)
        assert draw() == expected


def test_a_restore_that_finds_nothing_asks_no_object(folder):
    state, stepping = trained_by(mlp()), Holder(None)
    stepping.state_dict = lambda: get_optimizer_state_dict(state["model"], state["optimizer"])
    with Checkpointer(folder) as ckpt:
        assert ckpt.restore({"optimizer": stepping}) is None
    assert not state["optimizer"].state


def test_a_state_dict_that_raises_is_named(folder):
    broken = Holder(None)
    broken.state_dict = lambda: torch.ones(2) @ torch.ones(3)
    with (
        Checkpointer(folder) as ckpt,
        pytest.raises(UnsupportedValueError, match="`state_dict` of broken raised"),
    ):
        ckpt.save_checkpoint(1, {"broken": broken})


@pytest.mark.parametrize("used", [0, 2])
def test_a_loader_that_wraps_its_state_goes_on_where_it_was(folder, used):
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Loader(StatefulDataLoader):
        def state_dict(self):
            return {"rank_0": pickle.dumps(super().state_dict())}

        def load_state_dict(self, saved):
            super().load_state_dict(pickle.loads(saved["rank_0"]))

    old, new = Loader(range(10)), Loader(range(10))
    assert len(list(zip(range(used), old if used else ()))) == used
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"loader": old})
        ckpt.restore({"loader": new})
        ckpt.save_checkpoint(2, {"loader": new})
        ckpt.restore({"loader": (newer := Loader(range(10)))})
    assert next(iter(new)) == next(iter(newer)) == used


def test_a_fresh_optimizers_own_state_dict_is_filled_for_load_state_dict(folder):
    run(old := trained_by(mlp()), range(2))
    new = trained_by(mlp())
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {**old, "optimizer": old["optimizer"].state_dict()})
        ckpt.restore(state := {**new, "optimizer": new["optimizer"].state_dict()})
    new["optimizer"].load_state_dict(state["optimizer"])
    assert run(new, range(2)) == run(old, range(2))


@pytest.mark.gpu
def test_tensors_that_the_fresh_object_lacks_come_back_on_their_devices(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"holder": Holder([torch.ones(2, 3, device="cuda").t(), torch.ones(2)])})
        ckpt.restore({"holder": (new := Holder([]))})
    assert [(each.device.type, each.stride()) for each in new.contents] == [("cuda", (1, 3)), ("cpu", (1,))]
