"""Makes values from a pickle's records, for a closed list of types that are plain data."""

import argparse
import datetime
import decimal
import fractions
import pathlib
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from flashckpt.restore.foreign.records import Record
from flashckpt.state.values import FACTORIES, bytes_io
from flashckpt.torch_private.modules import METADATA, set_metadata

_BUILT_IN = (dict, list, tuple, set, frozenset)
_MAPPINGS = {"collections.OrderedDict", "collections.Counter", "collections.defaultdict"}
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_TIMES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone)
_ARRAY = object()  # stands for the class, which NumPy's pickles pass as an argument


class NotPlainError(Exception):
    """The pickle needs something that is not on the list. The message says what."""


def _ordered(arguments: Any, items: Any, state: Any) -> Any:
    mapping: Any = OrderedDict([*(arguments[0] if arguments else ()), *items])
    if state and "_metadata" in state:
        set_metadata(mapping, state[METADATA])
    return mapping


def _numpy_dtype(arguments: Any, _: Any, state: Any) -> Any:
    kind = np.dtype(str.__str__(arguments[0]))
    if kind.kind not in "biufcSU":
        raise NotPlainError(f"a NumPy array of {kind.name}")
    return kind.newbyteorder(state[1])


def _array(arguments: Any, _: Any, state: Any) -> Any:
    _, shape, kind, fortran, data = state
    array = np.frombuffer(data, kind).reshape(shape, order="F" if fortran else "C")
    return array.copy(order="K")


def _called(function: Callable[..., Any]) -> Callable[[Any, Any, Any], Any]:
    return lambda arguments, items, state: function(*arguments)


# By name: the value, from the arguments, the added items and the state.
_MAKERS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "collections.OrderedDict": _ordered,
    "collections.Counter": lambda arguments, *_: Counter(dict(*arguments)),
    "collections.defaultdict": lambda arguments, items, _: defaultdict(next(iter(arguments), None), items),
    "collections.deque": lambda arguments, items, _: deque(items, *arguments[1:]),
    "argparse.Namespace": lambda _, items, state: argparse.Namespace(**state or {}),
    "types.SimpleNamespace": lambda _, items, state: types.SimpleNamespace(**state or {}),
    "uuid.UUID": lambda _, items, state: uuid.UUID(int=state["int"]),
    "_codecs.encode": _called(lambda text, _: str.encode(text, "latin1")),
    "builtins.bytes": _called(lambda: b""),
    "builtins.bytearray": _called(lambda data=b"": bytearray(memoryview(data))),
    "builtins.set": _called(lambda items: set(list.copy(items))),
    "builtins.frozenset": _called(lambda items: frozenset(list.copy(items))),
    "builtins.complex": _called(complex),
    "builtins.slice": _called(slice),
    "builtins.range": _called(range),
    "builtins.xrange": _called(range),
    "_io.BytesIO": lambda _, items, state: bytes_io(state[0], state[1]),
    "decimal.Decimal": _called(decimal.Decimal),
    "fractions.Fraction": _called(fractions.Fraction),
    "torch.Size": _called(torch.Size),
    "torch.device": _called(torch.device),
    "torch.torch_version.TorchVersion": _called(TorchVersion),
    "numpy.dtype": _numpy_dtype,
    **{f"datetime.{kind.__name__}": _called(kind) for kind in _TIMES},
    **{f"{home}.{kind.__name__}": _called(kind) for kind in _PATHS for home in ("pathlib", "pathlib._local")},
    **{f"numpy.{core}.multiarray._reconstruct": _array for core in ("core", "_core")},
    **{
        f"numpy.{core}.multiarray.scalar": _called(lambda kind, data: np.frombuffer(data, kind)[0])
        for core in ("core", "_core")
    },
}


class Rebuilder:
    """Turns one pickle's records into values. `tensor(record, lazy)` makes the tensors."""

    def __init__(self, tensor: Callable[[Record, bool], Any]) -> None:
        self._tensor = tensor
        self._made: dict[tuple[int, bool], Any] = {}  # what is shared in the pickle is made once

    def value(self, node: Any, lazy: bool) -> Any:
        """Returns the value of a record. Its tensors may be `lazy` only inside dicts, lists and tuples."""
        if isinstance(node, type):
            return constant(node)
        if type(node) not in _BUILT_IN and not isinstance(node, Record):
            return node
        if (id(node), lazy) not in self._made:
            self._made[id(node), lazy] = self._make(node, lazy)
        return self._made[id(node), lazy]

    def _make(self, node: Any, lazy: bool) -> Any:
        if type(node) is dict:
            return {self.value(key, False): self.value(item, lazy) for key, item in node.items()}
        if not isinstance(node, Record):
            return type(node)(self.value(item, lazy and type(node) in (list, tuple)) for item in node)
        if node.name.startswith("torch._utils._rebuild_"):
            return self._tensor(node, lazy)
        if node.name not in _MAKERS:
            raise NotPlainError(node.name)
        arguments, state = self.value(node.arguments, False), self.value(node.state, False)
        return _MAKERS[node.name](arguments, self.value(node.items, lazy and node.name in _MAPPINGS), state)


def constant(stand_in: Any) -> Any:
    """Returns what an imported name stands for when the pickle does not call it, as with a dtype."""
    module, _, name = stand_in.name.rpartition(".")
    name = {"long": "int", "unicode": "str"}.get(name, name)
    if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
        return dtype
    if module == "builtins" and name in FACTORIES:
        return FACTORIES[name]
    if stand_in.name == "numpy.ndarray":
        return _ARRAY
    raise NotPlainError(stand_in.name)
