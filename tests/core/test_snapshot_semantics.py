"""A save is the state at one moment, with its types."""

import argparse
import copy
import datetime
import decimal
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, RngState
from harness import run_ranks
from harness.states import assert_same, network, stamped, train


def odd_tensors():
    grid = torch.randn(300, 400)
    waves = torch.randn(5, 3, dtype=torch.complex64)
    return {
        "transposed": grid.t(),
        "sliced": grid[3:200:2, 5:],
        "offset": grid[7:],
        "expanded": torch.randn(3, 1).expand(3, 5),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 3),
        "bool": grid > 0,
        "complex": waves,
        "conjugate": waves.conj(),
        "negated": waves[:1, :1].conj().imag,
        "bf16": grid.bfloat16(),
        "fp8": grid.to(torch.float8_e4m3fn),
        "uint16": torch.arange(5).to(torch.uint16),
        "nan": torch.tensor([0x7FC01234, -(2**31)], dtype=torch.int32).view(torch.float32),
        "blocks": torch.randn(800_001),
    }


def odd_values():
    return {
        1: "int",
        "1": "str",
        "a.b": torch.ones(2),
        "a": {"b": torch.zeros(2)},
        (1, b"x"): None,
        None: {},
        2.5: [],
        "tuple": (1, (2.0, torch.ones(1)), [3]),
        "sets": [{1, "two"}, frozenset({(3,)})],
        "bytes": [b"\0\xff", bytearray(b"x")],
        "huge": [2**127 + 1, -(10**5000), 2**63],
        "floats": [float("nan"), float("inf"), -0.0, 1j],
        "text": "é\udcff\n",
        "path": Path("~/a b"),
        "args": argparse.Namespace(lr=0.1, out=Path("x"), nested={"t": torch.arange(3)}),
        "python": random.getstate(),
        "numpy": [np.random.get_state(), np.random.default_rng(1).bit_generator.state],
        "scalars": [np.float32(1.5), np.int64(2), np.bool_(True), np.str_("s"), np.dtype("<f2")],
        "arrays": [np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.empty((0, 2)), np.array(3)],
        "large arrays": [np.random.rand(200, 200)[::-1], np.zeros(20_000, ">i4"), np.ones(70_000, bool)],
        "mappings": [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), Counter("aab")],
        "deque": deque([1, 2], maxlen=5),
        "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([1]), torch.__version__],
        "time": [
            datetime.datetime.now(datetime.timezone.utc),
            datetime.timedelta(1, 2),
            decimal.Decimal("1.10"),
        ],
        "parameter": torch.nn.Parameter(torch.ones(3)),
    }


@pytest.mark.parametrize("make", [odd_tensors, odd_values])
def test_what_is_saved_comes_back_with_its_types_from_memory_and_disk(folder, make):
    state = make()
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, state, MEMORY)
        assert_same(checkpointer.load_checkpoint(), state)
    assert_same(flashckpt.load(folder), state)


@pytest.mark.parametrize("make", [odd_tensors, odd_values])
def test_it_also_fills_a_template_of_the_same_kinds(folder, make):
    state, target = make(), make()
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, state, MEMORY)
        if make is odd_tensors:  # views of one another, which were saved apart
            target = {key: torch.empty_like(value) for key, value in target.items()}
            target["expanded"] = torch.zeros(3, 1).expand(3, 5)
        checkpointer.restore(target)
    assert_same(target, state)


def test_changes_after_the_call_do_not_reach_a_held_disk(folder, node):
    node.start_agent()
    node.hold_disk()
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    state = {"model": model.state_dict(), "adam": optimizer.state_dict(), "list": [1]}
    state.update(small=np.zeros(3), large=np.zeros(100_000))
    expected = copy.deepcopy(state)
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, state)
        node.wait_until_disk_is_held()
        train(model, optimizer)
        state["list"].append(2)
        state["small"] += 1
        state["large"] += 1
        node.release_disk()
    assert_same(flashckpt.load(folder), expected)


def test_the_layout_follows_every_change_of_the_state(folder):
    model, state = torch.nn.Linear(4, 4), {"a": torch.ones(3), "b": torch.ones(3), "gone": 1}
    changes = [
        lambda: setattr(model.weight, "data", torch.randn(4, 4)),
        lambda: state.update(new=torch.ones(2)),
        lambda: state.pop("gone"),
        lambda: state.update(a=torch.randn(500_000)),
        lambda: state.update(b=torch.ones(3, dtype=torch.int32)),
        lambda: state.update(a=torch.randn(1000, 500).t()),
        lambda: state.update(a=torch.randn(500, 1000)),
        lambda: state.update(b=state.pop("b")),
        lambda: state.update(tied=state["a"]),
        lambda: state.update(tied=state["a"] + 1),
        lambda: state.update(new=7),
    ]
    with Checkpointer(folder) as checkpointer:
        for step, change in enumerate([lambda: None, *changes]):
            change()
            checkpointer.save_checkpoint(step, {"model": model, **state}, MEMORY)
            assert_same(checkpointer.load_checkpoint(), {"model": model.state_dict(), **state})


def test_memory_saves_go_on_while_the_disk_is_slow(folder, node):
    node.start_agent()
    node.hold_disk()
    with Checkpointer(folder, rescue=False) as checkpointer:
        slow = checkpointer.save_checkpoint(100, stamped(100), DISK)
        for step in range(101, 111):
            checkpointer.save_checkpoint(step, stamped(step), MEMORY).wait()
        assert not slow.done()
        assert len(node.segments()) == 3
        node.release_disk()
        slow.wait()
        assert checkpointer.steps() == [100, 110]
        assert_same(checkpointer.load_checkpoint(), stamped(110))
    assert_same(flashckpt.load(folder), stamped(100))


@pytest.mark.parametrize("first", [MEMORY, DISK])
def test_the_second_save_of_a_step_wins_in_both_places(folder, first):
    second = {**stamped(5), "more": 1}
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(5, stamped(4), first)
        checkpointer.save_checkpoint(5, second, DISK).wait()
        assert_same(checkpointer.load_checkpoint(5), second)
    assert_same(flashckpt.load(folder / "step-5"), second)
    assert len(list(folder.glob("step-5/*"))) == 4


def test_loaded_tensors_alias_no_slot(folder):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY)
        loaded = checkpointer.load_checkpoint()
        for step in (2, 3, 4):
            checkpointer.save_checkpoint(step, stamped(step), MEMORY)
    assert_same(loaded, stamped(1))


@pytest.mark.slow
def test_fifty_thousand_tensors_and_a_large_value(folder):
    numbers = torch.arange(50_000.0)
    state = {f"{'layer.' * 30}{n}": tensor for n, tensor in enumerate(numbers.split(1))}
    state["blob"] = random.randbytes(10_000_000)
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, state)
    loaded = flashckpt.load(folder)
    assert list(loaded) == list(state)
    assert loaded.pop("blob") == state["blob"]
    assert torch.equal(torch.cat(list(loaded.values())), numbers)


def test_copies_split_over_threads_are_exact(folder, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_THREADS", "3")
    state = {str(n): torch.randn(size) for n, size in enumerate([5_000_001, 7, 70_000, 3_000_003, 1000])}
    with Checkpointer(folder, rescue=False) as checkpointer:
        checkpointer.save_checkpoint(1, state, MEMORY)
        assert_same(checkpointer.load_checkpoint(), state)


@dataclass
class Config:
    rate: float


def cycle():
    items = []
    items.append(items)
    return items


def test_what_could_not_be_read_back_is_refused_by_key_and_nothing_is_lost(folder):
    refused = [
        Config(object()),
        object(),
        {object(): 1},
        [1, {2, object()}],
        defaultdict(lambda: 0),
        np.array([object()]),
        torch.eye(3).to_mkldnn(),
        torch.empty(3, device="meta"),
        cycle(),
    ]
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY)
        for value in refused:
            with pytest.raises(CheckpointError, match=r"outer\.inner"):
                checkpointer.save_checkpoint(2, {"outer": {"inner": value}}, MEMORY)
        assert_same(checkpointer.load_checkpoint(), stamped(1))


def test_a_pickle_is_read_only_when_allowed_and_only_if_asked_for(folder):
    value = datetime.timezone(datetime.timedelta(hours=1))
    with Checkpointer(folder, allow_pickle=True) as checkpointer:
        checkpointer.save_checkpoint(1, {"zone": value, "step": 1})
    with pytest.raises(CheckpointError, match=r"zone.*allow_pickle=True"):
        flashckpt.load(folder)
    assert flashckpt.load(folder, {"step": 0}).step == 1
    assert flashckpt.load(folder, allow_pickle=True)["zone"] == value


def test_plain_values_and_empty_dicts_take_what_was_saved_in_place(folder):
    saved = {"history": [1, 2], "extra": {"t": torch.ones(2)}, "best": torch.ones(1), "n": 3, "unread": 1}
    history, extra = [], {}
    target = {"history": history, "extra": extra, "best": None, "n": 0}
    with Checkpointer(folder) as checkpointer:
        assert checkpointer.restore(target) is None
        assert checkpointer.load_checkpoint() == {}
        checkpointer.save_checkpoint(1, saved, MEMORY)
        checkpointer.restore(target)
    del saved["unread"]
    assert_same(target, saved)
    assert (history, list(extra)) == ([1, 2], ["t"])


def test_random_streams_go_on_from_the_save(folder):
    def draw():
        return random.random(), random.gauss(0, 1), np.random.randn(), torch.rand(1).item()

    class Drawing:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            draw()

    state = {"rng": RngState(), "loader": Drawing()}
    with Checkpointer(folder) as checkpointer:
        draw()
        checkpointer.save_checkpoint(1, state, MEMORY)
        expected = draw()
        checkpointer.restore(state)
    assert draw() == expected


@pytest.mark.parametrize("start", [0, 100_000])
def test_freed_memory_is_refused_by_key_also_under_a_known_layout(folder, start):
    def job(_):  # in a process of its own, because the failure would be a segmentation fault
        whole = torch.ones(200_000)
        state = {"other": torch.ones(3), "view": whole[start:]}
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, state, MEMORY)
            whole.untyped_storage().resize_(0)
            with pytest.raises(CheckpointError, match="view: its memory has been freed"):
                ckpt.save_checkpoint(2, state, MEMORY)
            with pytest.raises(
                CheckpointError, match="view cannot be filled, because its memory has been freed"
            ):
                ckpt.restore(state)
            whole.untyped_storage().resize_(whole.nbytes)
            assert ckpt.restore(state).step == 1
        return state["view"].eq(1).all().item()

    assert run_ranks(1, job, group=False) == [True]
