"""Reads a pickle without running it. Whatever it would import or call becomes an inert record."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, ClassVar
from zipfile import BadZipFile

from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.formats.parsing import MALFORMED, reraise_interrupt

MAX_PICKLE_BYTES = 2 << 30


class Record:
    """An object that a pickle asked for. The class stands for the name that it would have imported."""

    __slots__ = ("arguments", "items", "state")
    name: ClassVar[str] = "persistent id"
    arguments: tuple[Any, ...]
    items: list[Any]  # appended values, or assigned pairs
    state: Any

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.items, record.state = arguments, [], None
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, items: list[Any]) -> None:
        self.items += items


@lru_cache(maxsize=1024)
def _stand_in(module: str, name: str) -> type[Record]:
    module = "builtins" if module == "__builtin__" else module
    return type("Record", (Record,), {"__slots__": (), "name": f"{module}.{name}"})


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing. Each global that the pickle names becomes an inert record."""

    def find_class(self, module: str, name: str) -> type[Record]:
        return _stand_in(module, name)

    def persistent_load(self, key: Any) -> Record:
        return Record(key)


def parse(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns whatever goes wrong with another tool's file within the block into a DamagedError."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        reraise_interrupt(error)
        raise DamagedError(f"Cannot read {name}: {error.strerror or error}") from error
    except (*MALFORMED, pickle.PickleError, BadZipFile, EOFError, MemoryError, RuntimeError) as error:
        reraise_interrupt(error)
        raise DamagedError(f"{name} is damaged, or of an unknown format: {str(error)[:200]!r}") from error
