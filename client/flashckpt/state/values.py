"""Plain values as bytes that can be read back without running code.

A value is JSON, in which an object `{tag: body}` stands for a type that JSON lacks, followed by the raw bytes
that the JSON points into. docs/format.md lists the tags.
"""

import argparse
import datetime
import decimal
import fractions
import io
import json
import pathlib
import pickle
import random
import struct
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from flashckpt.state import configs, generators, packing, remedies
from flashckpt.state.classes import ClassFinder
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.schema import ITEM_SIZES
from flashckpt_proto.formats.tree import MAX_DEPTH, Key, OtherKey

FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_LENGTH = struct.Struct("<I")
_NATIVE = frozenset({type(None), bool, float, str})
_INT64 = range(-(1 << 63), 1 << 63)
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name} is no dtype of this torch")
    return dtype


def _pairs(mapping: Any) -> list[Any]:
    return [list(pair) for pair in mapping.items()]


def _offset(value: Any) -> Any:
    return (
        value.isoformat()
        if value.tzinfo is None or type(value.tzinfo) is datetime.timezone
        else _refuse(value)
    )


def _generator(kind: type) -> tuple[type, Callable[[Any], Any], Callable[[Any], Any]]:
    def body(value: Any) -> Any:
        return generators.state_of(value) if generators.is_known(value) else _refuse(value)

    return kind, body, partial(generators.rebuild, kind)


def bytes_io(data: bytes, position: int) -> io.BytesIO:
    file = io.BytesIO(memoryview(data))
    file.seek(position)
    return file


def _refuse(value: Any) -> Any:
    raise _UnknownTypeError(value)


class _UnknownTypeError(Exception):
    """Only pickle could hold the value that is its argument."""


# By tag: the type, its body in simpler values, and the way back.
_TAGS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, lambda v: sorted(v, key=repr), set),
    "frozenset": (frozenset, lambda v: sorted(v, key=repr), frozenset),
    "dict": (dict, _pairs, dict),
    "OrderedDict": (OrderedDict, _pairs, OrderedDict),
    "Counter": (Counter, _pairs, lambda b: Counter(dict(b))),
    "defaultdict": (
        defaultdict,
        lambda v: [factory_name(v) if factory_name(v) is not None else _refuse(v), _pairs(v)],
        lambda b: defaultdict(FACTORIES.get(b[0]), b[1]),
    ),
    "deque": (deque, lambda v: [list(v), v.maxlen], lambda b: deque(*b)),
    "int": (int, hex, lambda b: int(b, 16)),
    "complex": (complex, lambda v: [v.real, v.imag], lambda b: complex(*b)),
    "bytearray": (bytearray, bytes, lambda b: bytearray(memoryview(b))),
    "BytesIO": (io.BytesIO, lambda v: [v.getvalue(), v.tell()], lambda b: bytes_io(*b)),
    "range": (range, lambda v: [v.start, v.stop, v.step], lambda b: range(*b)),
    "slice": (slice, lambda v: [v.start, v.stop, v.step], lambda b: slice(*b)),
    "Path": (pathlib.PosixPath, str, pathlib.PosixPath),
    "PurePosixPath": (pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "PureWindowsPath": (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "Namespace": (argparse.Namespace, vars, lambda b: argparse.Namespace(**b)),
    "SimpleNamespace": (types.SimpleNamespace, vars, lambda b: types.SimpleNamespace(**b)),
    "datetime": (datetime.datetime, _offset, datetime.datetime.fromisoformat),
    "time": (datetime.time, _offset, datetime.time.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda b: datetime.timedelta(*b),
    ),
    "Decimal": (decimal.Decimal, str, lambda b: decimal.Decimal(str.__str__(b))),
    "Fraction": (
        fractions.Fraction,
        lambda v: [*v.as_integer_ratio()],
        lambda b: fractions.Fraction(b[0], b[1]),
    ),
    "UUID": (uuid.UUID, str, uuid.UUID),
    "dtype": (torch.dtype, dtype_name, _dtype),
    "device": (torch.device, str, torch.device),
    "Size": (torch.Size, list, torch.Size),
    "TorchVersion": (TorchVersion, str, TorchVersion),
    "Generator": _generator(torch.Generator),
    "Random": _generator(random.Random),
    "numpy.Generator": _generator(np.random.Generator),
    "RandomState": _generator(np.random.RandomState),
    "Parameter": (
        torch.nn.Parameter,
        lambda v: [v.detach(), v.requires_grad],
        lambda b: torch.nn.Parameter(*b),
    ),
}
_TAG_OF = {kind: tag for tag, (kind, _, _) in _TAGS.items()}


def factory_name(mapping: "defaultdict[Any, Any]") -> str | None:
    """Returns the name under which a defaultdict's factory is stored, or None if it is the user's code."""
    if mapping.default_factory is None:
        return ""
    return next((name for name, kind in FACTORIES.items() if kind is mapping.default_factory), None)


def encode(value: Any, *, allow_pickle: bool) -> bytes:
    """Returns a value's bytes. Raises ValueError, with the reason, if it could not be read back."""
    writer = _Writer(allow_pickle)
    text = _dumps(writer.simple(value, 0)).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *writer.attachments])


def decode(
    name: str, data: bytes | memoryview, *, allow_pickle: bool, classes: ClassFinder | None = None
) -> Any:
    """Returns the value in `data`. An error calls it `name`."""
    with parsing(name):
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        reader = _Reader(name, memoryview(data)[end:], allow_pickle, classes or ClassFinder())
        return json.loads(bytes(data[_LENGTH.size : end]), object_hook=reader.rebuild)


def to_key(key: Any, *, allow_pickle: bool) -> Key:
    """Returns a dict's key as a stored tree has it."""
    if type(key) is str or (type(key) is int and key in _INT64):
        return key
    return OtherKey(encode(key, allow_pickle=allow_pickle).hex(), hex(key) if type(key) is int else str(key))


def from_key(key: Key, *, allow_pickle: bool, classes: ClassFinder | None = None) -> Any:
    if not isinstance(key, OtherKey):
        return key
    with parsing(f"The key {key}"):
        data = bytes.fromhex(key.encoded)
        value = decode(f"The key {key}", data, allow_pickle=allow_pickle, classes=classes)
        hash(value)
        return value


class _Writer:
    """Reduces one value to JSON, and collects the raw bytes that follow it."""

    def __init__(self, allow_pickle: bool) -> None:
        self.attachments: list[bytes] = []
        self._size = 0
        self._allow_pickle = allow_pickle
        self._config: Any = None  # the outermost one that is being written

    def simple(self, value: Any, depth: int) -> Any:
        """Returns the value in JSON's types."""
        kind = type(value)
        if kind in _NATIVE or (kind is int and value in _INT64):
            return value
        if depth > 4 * MAX_DEPTH // 3:
            raise ValueError("it contains itself, or is nested too deeply")
        if kind is packing.Packed:
            return {"packed": self.simple(value.data, depth)}
        if packing.is_large(value) and (packed := self._packed(value, depth)):
            return packed
        if kind is list:
            kinds = set(map(type, value))
            if kinds <= _NATIVE or (kinds == {int} and min(value) in _INT64 and max(value) in _INT64):
                return value
            return [self.simple(item, depth + 1) for item in value]
        if kind is bytes:
            self.attachments.append(value)
            self._size += len(value)
            return {"bytes": [self._size - len(value), len(value)]}
        if kind not in _TAG_OF and (described := configs.describe(value)):
            return self._tagged_config(value, *described, depth)
        try:
            tag, body = _parts(value) if self._config is None else self._part_of_config(value)
        except _UnknownTypeError:
            if self._config is not None:
                raise
            tag, body = "pickle", self._pickled(value, value, depth)
        return {tag: self.simple(body, depth + 1)}

    def _part_of_config(self, value: Any) -> tuple[str, Any]:
        """Returns what `_parts` does, but keeps more of a tensor, or leaves it to pickle, which keeps all."""
        if not isinstance(value, torch.Tensor):
            return _parts(value)
        if self._allow_pickle or type(value) is torch.nn.Parameter:  # a parameter's copy would not be trained
            _refuse(value)
        return "field tensor", [*_parts(value)[1], value.requires_grad, not value.is_cpu]

    def _packed(self, value: Any, depth: int) -> Any:
        """Returns a large container as packed bytes, or None if more than built-in values are in it."""
        kind = type(value)
        if kind is defaultdict and factory_name(value) is None:
            return None
        is_special_dict = kind in (OrderedDict, Counter, defaultdict)
        if (data := packing.pack(dict(value.items()) if is_special_dict else value)) is None:
            return None
        packed = {"packed": self.simple(data, depth)}
        if not is_special_dict:
            return packed
        return {kind.__name__: [factory_name(value), packed] if kind is defaultdict else packed}

    def _tagged_config(self, value: Any, tag: str, body: Any, depth: int) -> Any:
        """Writes a config field by field.

        If any part needs pickle, all of it is pickled, to keep its links.
        """
        if self._config is not None:
            return {tag: self.simple(body, depth + 1)}
        self._config, count, size = value, len(self.attachments), self._size
        try:
            return {tag: self.simple(body, depth + 1)}
        except _UnknownTypeError as error:
            (unknown,) = error.args
        except ValueError:  # it contains itself
            unknown = value
        finally:
            self._config = None
        del self.attachments[count:]
        self._size = size
        return {"pickle": self.simple(self._pickled(value, unknown, depth), depth + 1)}

    def _pickled(self, value: Any, unknown: Any, depth: int) -> bytes:
        """Returns the pickle of `value`, which `unknown` inside it has made necessary."""
        what = f"a {type(unknown).__module__}.{type(unknown).__qualname__}"
        if unknown is not value:
            what += f" inside a {type(value).__name__}"
        ways = remedies.without_pickle(value, unknown, depth)
        try:
            data = pickle.dumps(value, 4)
        except Exception as error:
            raise ValueError(f"{what} cannot be pickled ({error}). {', or '.join(ways)}") from error
        if not self._allow_pickle:
            advice = f"{', '.join(ways)}, or pass allow_pickle=True"
            raise ValueError(f"{what} can be read back only by running code. {advice}")
        return data


def _parts(value: Any) -> tuple[str, Any]:
    """Returns the tag and the body of a value whose type JSON lacks."""
    kind = type(value)
    if tag := _TAG_OF.get(kind):
        return tag, _TAGS[tag][1](value)
    if kind is np.ndarray or (isinstance(value, np.generic) and kind.__module__ == "numpy"):
        array = np.asarray(value)
        if not array.dtype.hasobject:
            body = [np.lib.format.dtype_to_descr(array.dtype), list(array.shape), array.tobytes()]
            return "ndarray" if kind is np.ndarray else "scalar", body
    if isinstance(value, np.dtype) and not value.hasobject:
        return "numpy.dtype", np.lib.format.dtype_to_descr(value)
    dense = kind is torch.Tensor and value.layout is torch.strided and not (value.is_meta or value.is_nested)
    if dense and dtype_name(value.dtype) in ITEM_SIZES:
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach())
        data = flat.view(torch.uint8).numpy().tobytes()
        return "tensor", [dtype_name(value.dtype), list(value.shape), data]
    return _refuse(value)  # type: ignore[no-any-return]


class _Reader:
    """Rebuilds the tagged objects of one value as the JSON parser meets them."""

    def __init__(self, name: str, attachments: memoryview, allow_pickle: bool, classes: ClassFinder) -> None:
        self._name, self._classes = name, classes
        self._attachments = attachments
        self._position = 0
        self._allow_pickle = allow_pickle

    def rebuild(self, tagged: dict[str, Any]) -> Any:
        ((tag, body),) = tagged.items()
        if tag == "pickle":
            return self._unpickled(body)
        if tag == "bytes":
            start, length = body
            # In order and once each, so that a small value cannot claim a large amount of memory.
            if start != self._position or not 0 <= length <= len(self._attachments) - start:
                raise ValueError("a value's bytes are out of place")
            self._position += length
            return bytes(self._attachments[start : start + length])
        if tag == "packed":
            return packing.unpack(body)
        if tag in configs.TAGS:
            return configs.rebuild(tag, body, self._classes)
        try:
            return _TAGS[tag][2](body) if tag in _TAGS else _array(tag, body)
        except RuntimeError as error:  # how torch refuses
            raise ValueError(str(error)) from error

    def _unpickled(self, data: bytes) -> Any:
        if not self._allow_pickle:
            raise UnsupportedValueError(
                f"{self._name} is a pickle, and reading one runs code. If you trust this checkpoint, "
                "pass allow_pickle=True."
            )
        try:
            return pickle.loads(data)
        except Exception as error:
            raise UnsupportedValueError(f"{self._name} cannot be unpickled: {error!r}") from error


def _array(tag: str, body: Any) -> Any:
    """Rebuilds a tensor, or a NumPy array, scalar or dtype."""
    if tag == "field tensor":
        *fields, requires_grad, on_accelerator = body
        tensor = _array("tensor", fields)
        if on_accelerator and torch.accelerator.is_available():
            tensor = tensor.to(torch.accelerator.current_stream().device)
        return tensor.detach().requires_grad_(bool(requires_grad))
    if tag == "tensor":
        dtype, shape, data = _dtype(body[0]), body[1], bytearray(memoryview(body[2]))
        flat = (
            torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype, device="cpu")
        )
        return flat.view(shape)
    if tag not in ("ndarray", "scalar", "numpy.dtype"):
        raise ValueError(f"a value has the unknown type {tag}")
    kind = np.lib.format.descr_to_dtype(body if tag == "numpy.dtype" else body[0])
    if kind.hasobject:
        raise ValueError("an array holds objects")
    if tag == "numpy.dtype":
        return kind
    array = np.frombuffer(bytearray(memoryview(body[2])), kind).reshape(body[1])
    return array if tag == "ndarray" else array[()]
