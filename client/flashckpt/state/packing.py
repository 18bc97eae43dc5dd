"""Packs a large container of built-in values in one pass of C code.

The bytes are a pickle that names no class and no function. They are read by an unpickler that can look none
up, so reading them runs no code.
"""

import io
import pickle
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from flashckpt.state.containers import MAPPINGS, SEQUENCES

MIN_ITEMS = 4097  # smaller containers keep their keys in the tree, where stock DCP and `inspect` see them
_MIN_OUTER_ITEMS = 32
_SIZED = frozenset({*MAPPINGS, *SEQUENCES, set, frozenset})


class Packed(NamedTuple):
    """A live container that has been packed already."""

    value: Any
    data: bytes


def is_large(value: Any) -> bool:
    """Estimates whether a container holds many values.

    An optimizer's groups never count: they are matched.
    """
    if type(value) not in _SIZED or len(value) < _MIN_OUTER_ITEMS:
        return False
    is_groups = type(value) is list and type(value[0]) is dict and "params" in value[0]
    return not is_groups and _count(value, depth=3) >= MIN_ITEMS


def _count(value: Any, depth: int) -> int:
    """Estimates the number of values by taking all items to be like the smallest of the first few."""
    if type(value) not in _SIZED or not value or not depth:
        return 1
    items = islice(value.values() if type(value) in MAPPINGS else value, 3)
    return len(value) * min(_count(item, depth - 1) for item in items)


def pack(value: Any) -> bytes | None:
    """Returns the bytes of a container, or None unless all that is in it is of a built-in type."""
    file = io.BytesIO()
    try:
        _Packer(file, 4).dump(value)
    except (pickle.PicklingError, RecursionError):
        return None
    return file.getvalue()


def unpack(data: bytes) -> Any:
    """Returns what `pack` was given. Raises ValueError for any other pickle."""
    try:
        return _Unpacker(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, EOFError, MemoryError) as error:
        raise ValueError(f"a packed container is malformed: {error}") from error


class _Packer(pickle.Pickler):
    def reducer_override(self, _: Any) -> NoReturn:
        """Refuses a value. Pickle asks this only about those that it has no opcode for."""
        raise pickle.PicklingError


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")
