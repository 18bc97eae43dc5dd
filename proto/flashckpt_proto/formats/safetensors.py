"""The safetensors format, which `export` and the agent write, and `load` reads."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats.schema import ITEM_SIZES

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # readers refuse more
RESERVED = "__metadata__"
DTYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}


class Entry(NamedTuple):
    """One tensor of a safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


def in_file_order(entries: Iterable[Entry]) -> list[Entry]:
    """The format allows no padding between tensors, so the widest go first to keep each one aligned."""
    return sorted(entries, key=lambda entry: -ITEM_SIZES[entry.dtype])


def header(entries: list[Entry], notes: Mapping[str, str]) -> bytes:
    """Returns the bytes before those of the tensors, which follow in the order of `entries`."""
    fields: dict[str, object] = {RESERVED: {"format": "pt", **notes}}
    end = 0
    for entry in entries:
        start, end = end, end + entry.nbytes
        fields[entry.name] = {
            "dtype": DTYPES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedValueError(
            f"{len(entries)} tensors are too many for one file. Use a folder of smaller shards."
        )
    return struct.pack("<Q", len(text)) + text
