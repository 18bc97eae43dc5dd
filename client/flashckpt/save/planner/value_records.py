"""Encodes a snapshot's plain values as the last records of a data file.

Each is there twice: as a pickle in a frame for stock PyTorch, and in our own form, which runs no code.
"""

import pickle
from typing import Any, NamedTuple

import numpy as np
import xxhash

from flashckpt.adapters.base import refusal
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.state import packing, values
from flashckpt.state.classes import NoClasses
from flashckpt.state.containers import SCALARS
from flashckpt.state.flat import planner_bytes
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats.frames import value_frame
from flashckpt_proto.formats.index import VALUE_COLUMNS, Table
from flashckpt_proto.formats.schema import SMALL_BYTES

_PROTOCOL = 2  # `torch.load` knows it best, but it spells bytes out as text, so a large value gets the next
_LARGE_PROTOCOL = 4
_MAX_REMEMBERED = 4096


class Records(NamedTuple):
    """All plain values of one save, and their table in the index."""

    data: bytes
    table: Table


class _Record(NamedTuple):
    """One plain value as the data file holds it."""

    data: bytes  # the framed pickle, and then our own form
    frame_bytes: int
    digest: int


class ValueEncoder:
    """Encodes the plain values of one Checkpointer's saves.

    Most are the same from save to save: settings, parameter names, an unused generator. Pickling is ten times
    as fast as the rest, so a small value's record is found again by its pickle.
    """

    def __init__(self, *, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._last: dict[bytes, _Record] = {}  # by pickle

    def encode(self, snapshot: Snapshot, offset: int) -> Records:
        """Returns the records for a data file in which they start at `offset`."""
        chunks, rows = [], []
        remembered: dict[bytes, _Record] = {}
        for number, value in enumerate(snapshot.values):
            key = _pickle_if_cheap(value)
            try:
                record = (key and self._last.get(key)) or self._new_record(value, key)
            except ValueError as error:
                raise refusal(snapshot.path_of(~number), error) from None
            if key and len(record.data) < SMALL_BYTES and len(remembered) < _MAX_REMEMBERED:
                remembered[key] = record
            chunks.append(record.data)
            rows.append((offset, record.frame_bytes, len(record.data) - record.frame_bytes, record.digest))
            offset += len(record.data)
        for data in snapshot.attachments.values():  # stock PyTorch does not see them, so they need no frame
            chunks.append(data)
            rows.append((offset, 0, len(data), xxhash.xxh3_64_intdigest(data) >> 1))
            offset += len(data)
        self._last = remembered
        return Records(b"".join(chunks), np.array(rows, np.int64).reshape(-1, VALUE_COLUMNS))

    def _new_record(self, value: Any, pickled: bytes | None) -> _Record:
        own = values.encode(value, allow_pickle=self._allow_pickle)
        if type(value) is packing.Packed:
            pickled = value.data
        elif pickled is None or len(own) >= SMALL_BYTES:
            pickled = _pickle_for_stock(value, own)
        head, tail = value_frame(len(pickled))
        if (raw := planner_bytes(value)) is not None:  # stock DCP gives these to the planner that wrote them
            head, pickled, tail = b"", raw, b""
        digest = xxhash.xxh3_64_intdigest(own) >> 1
        return _Record(b"".join((head, pickled, tail, own)), len(head) + len(pickled) + len(tail), digest)


def _pickle_for_stock(value: Any, own: bytes) -> bytes:
    """Returns the pickle that stock PyTorch reads. `own` is the value in our own form."""
    protocol = _PROTOCOL if len(own) < SMALL_BYTES else _LARGE_PROTOCOL
    try:
        return pickle.dumps(value, protocol)
    except (pickle.PicklingError, AttributeError):  # a config's class is local, so its fields must do
        try:
            plain = values.decode("A value", own, allow_pickle=True, classes=NoClasses())
        except DamagedError:  # a dict of its fields cannot stand in a set
            plain = repr(value)
        return pickle.dumps(plain, protocol)


def _pickle_if_cheap(value: Any) -> bytes | None:
    """Returns the pickle of a value that is small and made of built-in types alone, and else None."""
    return pickle.dumps(value, _PROTOCOL) if _is_small_builtin(value, depth=2) else None


def _is_small_builtin(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind is list or kind is tuple:
        if len(value) > _MAX_REMEMBERED or not depth:
            return False
        kinds = set(map(type, value))
        if bytes not in kinds and kinds <= SCALARS:
            return True
        return all(_is_small_builtin(item, depth - 1) for item in value)
    if kind is np.ndarray:
        return bool(value.nbytes < SMALL_BYTES and not value.dtype.hasobject)
    return kind in SCALARS and (kind not in (str, bytes) or len(value) < SMALL_BYTES)
