"""Configs come back without pickle, and large plain containers cost what pickle takes."""

import argparse
import enum
import gc
import io
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field, make_dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointWarning, DamagedError, UnsupportedValueError
from flashckpt.state import values
from harness.states import assert_same
from resume.stock import mlp, with_libraries


class Phase(enum.Enum):
    WARM_UP = 1
    MAIN = 2


class Mode(enum.IntFlag):
    FAST = 1
    SAFE = 2


class Betas(NamedTuple):
    first: float = 0
    second: float = 0


@dataclass(frozen=True, slots=True)
class Schedule:
    phase: Phase = Phase.WARM_UP


@dataclass(slots=True)
class Optimization:
    betas: Betas = Betas()  # noqa: RUF009
    schedule: Schedule = Schedule()


@dataclass
class Config:
    mode: Mode = Mode.FAST
    optimization: Optimization = field(default_factory=Optimization)
    seen: dict = field(default_factory=dict)


def changed():
    return Config(
        Mode.FAST | Mode.SAFE, Optimization(Betas(0.9, 0.99), Schedule(Phase.MAIN)), {Phase.MAIN: 1}
    )


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_nested_dataclasses_and_enums_are_refilled_where_the_script_holds_them(folder, allow_pickle):
    with Checkpointer(folder, allow_pickle=allow_pickle) as ckpt:
        ckpt.save_checkpoint(1, {"config": changed(), "phase": Phase.MAIN, "by": {Phase.MAIN: torch.ones(1)}})
    inner = (config := Config()).optimization
    flashckpt.load(
        folder, state := {"config": config, "phase": Phase.WARM_UP, "by": {Phase.MAIN: torch.zeros(1)}}
    )
    assert (config, inner, state["phase"]) == (changed(), changed().optimization, Phase.MAIN)
    assert type(inner.betas) is Betas and state["by"][Phase.MAIN] == 1
    assert flashckpt.load(folder)["config"] == changed()
    dcp.load(stock := {"config": None}, checkpoint_id=folder / "step-1", no_dist=True)
    assert stock["config"] == changed()


def define_config(extra):
    @dataclass
    class Local:
        kind: enum.Enum = enum.Enum("Kind", "A B").A

        def __post_init__(self):
            vars(self).update(extra)

    return Local


def test_a_class_inside_a_function_goes_by_the_live_value(folder):
    old, new = define_config({})(), define_config({"added": 1})()
    old.kind, kinds = type(old.kind).B, type(new.kind)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"config": old})
        with pytest.warns(CheckpointWarning, match=r"keep the values that they had: config\.added"):
            ckpt.restore({"config": new})
    assert (new.kind, new.added) == (kinds.B, 1)
    dcp.load(stock := {"config": None}, checkpoint_id=folder / "step-1", no_dist=True)
    assert stock["config"] == {"kind": "B"}


def test_a_class_is_imported_only_if_pickle_is_allowed(folder, tmp_path, monkeypatch):
    (tmp_path / "far_away.py").write_text("import enum\nLevel = enum.Enum('Level', 'LOW HIGH')")
    monkeypatch.syspath_prepend(tmp_path)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"level": __import__("far_away").Level.HIGH})
    del sys.modules["far_away"]
    gc.collect()
    with pytest.warns(CheckpointWarning, match=r"far_away\.Level.*plain data"):
        assert flashckpt.load(folder) == {"level": "HIGH"}
    with pytest.raises(UnsupportedValueError, match=r"far_away\.Level.*Import that"):
        flashckpt.load(folder, {"level": None})
    assert "far_away" not in sys.modules
    assert flashckpt.load(folder, allow_pickle=True)["level"] is sys.modules.pop("far_away").Level.HIGH


class Other:
    Phase = enum.Enum("Phase", {"WARM_UP": 10, "MAIN": 20}, qualname="Other.Phase")


def test_two_classes_of_one_name_are_kept_apart(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"phases": [Phase.MAIN, Other.Phase.MAIN]})
        ckpt.restore({"phases": (live := [Phase.WARM_UP, Other.Phase.WARM_UP])})
    assert live == [Phase.MAIN, Other.Phase.MAIN]


@pytest.mark.parametrize(
    "make",
    [lambda n: [n], lambda n: np.full(2, n), lambda n: argparse.Namespace(a=n), lambda n: Config(seen=n)],
)
def test_values_that_are_one_when_fresh_stay_one_only_if_saved_equal(folder, make):
    live = dict.fromkeys("abc", shared := make(0))
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, saved := {"a": make(1), "b": make(2), "c": make(1)})
        ckpt.restore(live)
    assert_same(live, saved)
    assert live["a"] is live["c"] is shared


def test_a_dict_of_plain_values_gets_the_saved_order(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"turns": {"b": 1, "a": 2}})
        ckpt.restore({"turns": (live := {"a": 0, "b": 0})})
    assert list(live.items()) == [("b", 1), ("a", 2)]


def test_a_tensor_in_a_config_keeps_requires_grad(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"config": Config(seen=torch.ones(2, requires_grad=True))})
        ckpt.restore({"config": (live := Config())})
    assert live.seen.requires_grad and live.seen.tolist() == [1, 1]


def test_structured_omegaconf_and_a_part_that_refers_to_its_parent(folder):
    def job(_):
        from omegaconf import OmegaConf

        from resume.test_objects import Holder

        average = make_dataclass("Average", [("decay", float, 0.9)])
        schema = make_dataclass("Schema", [("one", average | None, None), ("many", list[average], ())])

        def build(rate, *fields):
            part = OmegaConf.create({"lr": rate, "optim": {"lr": "${lr}"}}).optim
            return {
                "part": part,
                "typed": OmegaConf.structured(schema(*fields)),
                "holder": Holder(OmegaConf.structured(schema(*fields))),
            }

        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, saved := build(2, average(0.5), [average(0.1)]))
            ckpt.restore(live := build(1, None, []))
        assert (live["part"].lr, live["typed"], live["holder"].contents) == (
            2,
            saved["typed"],
            saved["typed"],
        )
        assert OmegaConf.get_type(live["typed"].one) is average
        assert OmegaConf.get_type(live["holder"].contents) is schema

    with_libraries(1, job, group=False)


def test_a_flag_that_the_save_lacks_stays(folder):
    arguments = argparse.Namespace(lr=0.0, new_flag=True)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"arguments": argparse.Namespace(lr=0.1, old_flag=1)})
        with pytest.warns(CheckpointWarning, match=r"arguments\.new_flag"):
            ckpt.restore({"arguments": arguments})
    assert vars(arguments) == {"lr": 0.1, "new_flag": True, "old_flag": 1}


def test_the_advice_for_a_config_that_is_refused_works(folder):
    with Checkpointer(folder) as ckpt:
        with pytest.raises(UnsupportedValueError, match=r"Sequential inside a Config.*vars\(it\)"):
            ckpt.save_checkpoint(1, {"config": Config(seen=mlp())})
        ckpt.save_checkpoint(1, {"config": vars(Config(seen=mlp()))})
        with pytest.raises(UnsupportedValueError, match="cannot be pickled") as refusal:
            ckpt.save_checkpoint(2, {"config": Config(seen=lambda: 0)})
        assert "allow_pickle" not in str(refusal.value)
        with pytest.raises(UnsupportedValueError, match="allow_pickle=True"):
            ckpt.save_checkpoint(2, {"config": Config(seen=torch.nn.GELU)})
    with Checkpointer(folder, allow_pickle=True) as ckpt:
        ckpt.save_checkpoint(2, {"config": Config(seen=torch.nn.GELU)})
        ckpt.restore({"config": (config := Config())})
    assert config.seen is torch.nn.GELU


def test_nested_omegaconf_keeps_its_interpolations_flags_and_new_keys(folder):
    def job(_):
        from omegaconf import OmegaConf

        def build(rate, **more):
            tree = {
                "optim": {"lr": rate, "betas": [rate, {"a": rate}], **more},
                "copy": "${optim.lr}",
                "x": "???",
            }
            config = OmegaConf.create({**tree, "phase": Phase(rate)})
            OmegaConf.set_struct(config, True), OmegaConf.set_readonly(config, True)
            return config

        inner = (live := build(1, new=5)).optim
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, {"config": build(2), "part": build(2).optim.betas})
            with pytest.warns(CheckpointWarning, match=r"config\.optim\.new"):
                ckpt.restore({"config": live, "part": (part := OmegaConf.create([0]))})
            loaded = ckpt.load_checkpoint()["config"]
        assert (inner.lr, inner.new, inner.betas) == (2, 5, [2, {"a": 2}])
        assert (live["copy"], live.phase, part) == (2, Phase.MAIN, [2, {"a": 2}])
        assert OmegaConf.is_interpolation(live, "copy") and OmegaConf.is_readonly(live)
        assert OmegaConf.to_container(loaded) == OmegaConf.to_container(build(2)) and OmegaConf.is_struct(
            loaded
        )

    with_libraries(1, job, group=False)


def test_bytes_io_needs_no_pickle_in_our_saves_or_in_dcps(folder, tmp_path):
    dcp.save({"buffer": io.BytesIO(b"abc")}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"buffer": io.BytesIO(b"abc")})
    for path in (folder, tmp_path / "dcp"):
        flashckpt.load(path, {"buffer": (live := io.BytesIO(b"longer than that"))})
        assert live.read() == b"abc"


COUNT = 20_000
LARGE = {
    "ints": lambda: {n: n * n for n in range(COUNT)},
    "floats": lambda: [n / 7 for n in range(COUNT)],
    "records": lambda: [{"step": n, "loss": n / 7} for n in range(COUNT)],
    "nested": lambda: {str(n): dict.fromkeys(range(200), n) for n in range(100)},
    "counter": lambda: Counter(range(COUNT)),
    "ordered": lambda: OrderedDict.fromkeys(range(COUNT, 0, -1)),
    "default": lambda: defaultdict(list, {n: [n] for n in range(COUNT)}),
    "set": lambda: set(range(COUNT)),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_container_takes_the_room_of_its_pickle_once_for_each_reader(folder, name):
    value, live = LARGE[name](), LARGE[name]()
    live.pop() if isinstance(live, list | set) else live.popitem()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"value": value})
        ckpt.restore({"value": live})
    assert live == value and type(flashckpt.load(folder)["value"]) is type(value)
    assert sum(file.stat().st_size for file in (folder / "step-1").iterdir()) < 2.2 * len(pickle.dumps(value))


def test_a_large_container_with_a_tensor_in_it_is_still_filled_in_place(folder):
    saved, live = ({**dict.fromkeys(range(5000), n), "tensor": torch.full((2,), n)} for n in (1, 0))
    tensor = live["tensor"]
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, {"value": saved}, MEMORY)
        ckpt.restore({"value": live})
    assert_same(live, saved)
    assert live["tensor"] is tensor


def test_packed_bytes_that_name_a_function_are_damage():
    data = values.encode(pickle.dumps(print), allow_pickle=False)
    text = b'{"packed":' + data[4 : 4 + data[0]] + b"}"
    with pytest.raises(DamagedError, match=r"names builtins\.print"):
        values.decode("x", bytes([len(text), 0, 0, 0]) + text + data[4 + data[0] :], allow_pickle=False)
