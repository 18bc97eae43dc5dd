"""One rank's index: its seal, schema, pieces, values and checksums.

The same bytes follow the data in a slot and are the rank's marker on disk. The trainer writes the
draft, which is all but the checksums; the agent appends those.
"""

import struct
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats.parsing import VERSION, check_version, parsing
from flashckpt_proto.formats.schema import ITEM_SIZES, MAX_DIMENSIONS, Schema
from flashckpt_proto.rpc import agent_pb2 as pb

Table = NDArray[np.int64]
Buffer = bytes | bytearray | memoryview

BLOCK_BYTES = 1 << 20
MAX_BYTES = 256 << 20  # of an index, and of each of its sections when inflated
MAX_WORLD_SIZE = 1 << 20
_MAX_OFFSET = 1 << 48
_MAX_LEAD_BYTES = 8192  # two frames' ends, and the padding after frozen weights
_MAGIC = b"FLASHIDX"
# magic, version, columns of the piece table, then the lengths of the six sections
HEAD = struct.Struct("<8sII6Q")

# Columns of the piece table. A box's offsets and then its sizes follow, padded with 0 and 1.
# Positions count from the start of the data file: a negative one is in memory only.
TENSOR, LEAD, FRAME, PAYLOAD, NBYTES, FRAME_END, BOX = range(7)
# Columns of the value table.
VALUE_OFFSET, VALUE_FRAME_BYTES, VALUE_BYTES, VALUE_DIGEST, VALUE_COLUMNS = range(5)


class Spans(NamedTuple):
    """The ranges that have a checksum each: per piece its lead and its blocks, then the values' blocks."""

    starts: Table
    ends: Table
    first: Table  # per piece, the number of its lead; one more entry, for the values


@dataclass(frozen=True)
class PackedLayout:
    """The sections of an index that stay the same from save to save, compressed."""

    schema: bytes
    pieces: bytes
    partners: bytes
    columns: int
    piece_spans: int
    tail: int

    @classmethod
    def pack(cls, schema: Schema, pieces: Table, partners: list[int]) -> "PackedLayout":
        return cls(
            zlib.compress(schema.encode(), 1),
            zlib.compress(pieces.tobytes(), 1),
            np.array(partners, "<u4").tobytes(),
            pieces.shape[1],
            int((1 + _blocks(pieces[:, NBYTES])).sum()),
            _tail(pieces),
        )

    @cached_property
    def pieces_digest(self) -> int:
        return xxhash.xxh3_128_intdigest(self.pieces)

    def size(self, seal: pb.Seal, values: Table) -> int:
        """Returns the size of the finished index, with its checksums."""
        return HEAD.size + sum(self._lengths(seal, values)) + 8

    def draft(self, seal: pb.Seal, values: Table) -> bytes:
        """Returns the index up to its checksums, which the agent adds."""
        head = HEAD.pack(_MAGIC, VERSION, self.columns, *self._lengths(seal, values))
        sections = [seal.SerializeToString(), self.schema, self.pieces, self.partners, values.tobytes()]
        return b"".join([head, *sections])

    def _lengths(self, seal: pb.Seal, values: Table) -> list[int]:
        checksums = 8 * (self.piece_spans - (self.tail - seal.size) // BLOCK_BYTES)
        fixed = map(len, (self.schema, self.pieces, self.partners))
        return [seal.ByteSize(), *fixed, values.nbytes, checksums]


def total_size(name: str, head: Buffer) -> int:
    """Returns the size of the index that starts with `head`."""
    with parsing(name):
        magic, version, _, *lengths = HEAD.unpack_from(head)
        size: int = HEAD.size + sum(lengths) + 8
        if magic != _MAGIC or size > MAX_BYTES:
            raise ValueError("it has no index of a size within the limit")
    check_version(name, version)
    return size


class Index:
    """A view of an index. Only the seal is parsed at once; the rest, and its checks, on first use."""

    def __init__(self, name: str, data: Buffer, *, draft: bool = False) -> None:
        self.name = name
        self.data = data = memoryview(data)
        if total_size(name, data) != len(data):
            raise DamagedError(f"{name} is damaged: its index has the wrong length")
        if not draft and xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
            raise DamagedError(f"{name} is damaged: its index fails its checksum")
        _, _, self._columns, *lengths = HEAD.unpack_from(data)
        sections, position = [], HEAD.size
        for length in lengths:
            sections.append(data[position : position + length])
            position += length
        stored_seal, self._schema, self._pieces, self._partners, self._values, self._checksums = sections
        with parsing(name):
            self.seal = pb.Seal.FromString(bytes(stored_seal))
            if not self.seal.rank < self.seal.world_size <= MAX_WORLD_SIZE:
                raise ValueError("its rank or world size is out of range")
            seal = self.seal
            if not (seal.frozen_size <= seal.values_offset <= seal.size < _MAX_OFFSET > seal.origin):
                raise ValueError("its sizes are out of range")

    def finish(self, checksums: list[int]) -> None:
        """Completes a draft in place."""
        self._checksums[:] = np.array(checksums, "<u8").tobytes()
        self.data[-8:] = xxhash.xxh3_64_digest(self.data[:-8])

    @cached_property
    def schema_digest(self) -> int:
        return xxhash.xxh3_128_intdigest(self._schema)

    @cached_property
    def layout_digest(self) -> tuple[int, int]:
        return self.schema_digest, xxhash.xxh3_128_intdigest(self._pieces)

    def parse_schema(self) -> Schema:
        with parsing(self.name):
            return Schema.decode(_inflate(self._schema))

    @cached_property
    def partners(self) -> list[int]:
        """The ranks of this node that hold the rest of what this rank replicates."""
        with parsing(self.name):
            ranks: list[int] = np.frombuffer(self._partners, "<u4").tolist()
            if max(ranks, default=0) >= self.seal.world_size:
                raise ValueError("a partner's rank is out of range")
            return ranks

    @cached_property
    def pieces(self) -> Table:
        """The piece table, checked to lie within the file without overlap."""
        with parsing(self.name):
            if self._columns not in range(BOX, BOX + 2 * MAX_DIMENSIONS + 1, 2):
                raise ValueError("its piece table has the wrong width")
            table = np.frombuffer(_inflate(self._pieces), "<i8").reshape(-1, self._columns)
            if ((table >= 1 << 56) | (table < -_MAX_OFFSET)).any():
                raise ValueError("a piece is out of range")
            end = table[:, PAYLOAD] + table[:, NBYTES]
            ordered = (table[:, LEAD] <= table[:, FRAME]) & (table[:, FRAME] < table[:, PAYLOAD])
            ordered &= (table[:, NBYTES] > 0) & (end <= table[:, FRAME_END])
            ordered &= (table[:, FRAME_END] <= self.seal.values_offset) & (
                table[:, LEAD] >= -self.seal.origin
            )
            ordered &= table[:, PAYLOAD] - table[:, LEAD] <= _MAX_LEAD_BYTES
            if not (ordered.all() and (table[1:, LEAD] >= end[:-1]).all()):
                raise ValueError("its pieces overlap or leave the file")
            return table

    @cached_property
    def values(self) -> Table:
        """The table of plain values, checked to lie within the file."""
        with parsing(self.name):
            table = np.frombuffer(self._values, "<i8").reshape(-1, VALUE_COLUMNS)
            extents = table[:, :VALUE_DIGEST]
            inside = ((extents >= 0) & (extents <= self.seal.size)).all()
            inside &= (extents.sum(axis=1) <= self.seal.size).all()
            if not (inside and (table[:, VALUE_OFFSET] >= self.seal.values_offset).all()):
                raise ValueError("a value lies outside the file")
            return table

    @cached_property
    def checksums(self) -> NDArray[np.uint64]:
        with parsing(self.name):
            return np.frombuffer(self._checksums, "<u8")

    @cached_property
    def spans(self) -> Spans:
        """The ranges that the checksums cover."""
        pieces, tail = self.pieces, _tail(self.pieces)
        counts = np.append(1 + _blocks(pieces[:, NBYTES]), -((tail - self.seal.size) // BLOCK_BYTES))
        if counts.sum() != len(self.checksums):
            raise DamagedError(f"{self.name} is damaged: it has the wrong number of checksums")
        first = np.cumsum(counts) - counts
        owner = np.repeat(np.arange(len(counts)), counts)
        # A piece's block 0 is its second span, after the lead; the values have no lead.
        base = np.append(pieces[:, PAYLOAD] - BLOCK_BYTES, tail)
        starts = base[owner] + (np.arange(len(owner)) - first[owner]) * BLOCK_BYTES
        limit = np.append(pieces[:, PAYLOAD] + pieces[:, NBYTES], self.seal.size)
        ends = np.minimum(starts + BLOCK_BYTES, limit[owner])
        starts[first[:-1]] = pieces[:, LEAD]
        return Spans(starts, ends, first)

    @cached_property
    def frozen_spans(self) -> range:
        """The numbers of the spans that hold frozen weights, in memory only or in the data file."""
        bounds = [-min(self.seal.frozen_in_memory, self.seal.origin), self.seal.frozen_size]
        return range(*self.spans.first[np.searchsorted(self.pieces[:, PAYLOAD], bounds)].tolist())


def boxes(pieces: Table, dimensions: int | None = None) -> tuple[Table, Table]:
    """Returns the offsets and the sizes of these pieces."""
    width = (pieces.shape[1] - BOX) // 2
    used = width if dimensions is None else dimensions
    return pieces[:, BOX : BOX + used], pieces[:, BOX + width : BOX + width + used]


def check_against(schema: Schema, indexes: list[Index]) -> None:
    """Raises unless every piece is a box inside its tensor, and has that box's size in bytes."""
    distinct, type_of = schema.types
    width = max((len(tensor.shape) for tensor in distinct), default=0)
    shapes = np.ones((len(distinct), width), np.int64)
    for number, tensor in enumerate(distinct):
        shapes[number, : len(tensor.shape)] = tensor.shape
    item_sizes = np.array([ITEM_SIZES[tensor.dtype] for tensor in distinct], np.int64)
    for index in indexes:
        with parsing(index.name):
            pieces = index.pieces
            if pieces.shape[1] != BOX + 2 * width or (pieces[:, TENSOR] < 0).any():
                raise ValueError("its pieces do not match its schema")
            types = type_of[pieces[:, TENSOR]]
            offsets, sizes = boxes(pieces)
            inside = ((offsets >= 0) & (sizes > 0) & (offsets + sizes <= shapes[types])).all()
            if not inside or (sizes.prod(axis=1) * item_sizes[types] != pieces[:, NBYTES]).any():
                raise ValueError("a piece does not fit its tensor")
            if len(index.values) != schema.values:
                raise ValueError("its values do not match its schema")


def _blocks(nbytes: Table) -> Table:
    return -(-nbytes // BLOCK_BYTES)


def _tail(pieces: Table) -> int:
    """Returns where the last payload of the data file ends."""
    return max(0, int(pieces[-1, PAYLOAD] + pieces[-1, NBYTES])) if len(pieces) else 0


def _inflate(section: Buffer) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(section, MAX_BYTES)
    if not inflater.eof:
        raise ValueError(f"a section is cut short or larger than {MAX_BYTES} bytes")
    return data
