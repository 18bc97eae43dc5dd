"""A snapshot's plain values as the last records of a data file.

Each is there twice: as a pickle in a frame for stock PyTorch, and in our own form, which runs no code.
"""

import pickle
from typing import NamedTuple

import numpy as np
import xxhash

from flashckpt.save.planner.snapshot import Snapshot, refusal
from flashckpt.state import values
from flashckpt.state.flat import planner_bytes
from flashckpt_proto.formats.frames import value_frame
from flashckpt_proto.formats.index import VALUE_COLUMNS, Table
from flashckpt_proto.formats.schema import SMALL_BYTES


class Records(NamedTuple):
    data: bytes
    table: Table


def encode(snapshot: Snapshot, offset: int, *, allow_pickle: bool) -> Records:
    chunks: list[bytes] = []
    rows = []
    for number, value in enumerate(snapshot.values):
        try:
            own = values.encode(value, allow_pickle=allow_pickle)
        except ValueError as error:
            raise refusal(snapshot.path_of(~number), error) from None
        # `torch.load` knows protocol 2 best, but that spells bytes out as text.
        pickled = pickle.dumps(value, 2 if len(own) < SMALL_BYTES else 4)
        head, tail = value_frame(len(pickled))
        if (raw := planner_bytes(value)) is not None:  # stock DCP gives these to the planner that wrote them
            head, pickled, tail = b"", raw, b""
        frame_bytes = len(head) + len(pickled) + len(tail)
        chunks += (head, pickled, tail, own)
        rows.append((offset, frame_bytes, len(own), xxhash.xxh3_64_intdigest(own) >> 1))
        offset += frame_bytes + len(own)
    return Records(b"".join(chunks), np.array(rows, np.int64).reshape(-1, VALUE_COLUMNS))
