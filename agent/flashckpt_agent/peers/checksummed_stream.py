"""Moves a slot's bytes through a socket and checksums them in the same pass, on either side.

Memory, not the hash, is the limit: a second pass over a slot would cost as much as the copy. Frozen weights
are the exception. Their checksums travel first, and only the blocks that the receiver lacks follow.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from xxhash import xxh3_64_intdigest

from flashckpt_proto.formats.index import BLOCK_BYTES, Index
from flashckpt_proto.formats.slot import HEADER_BYTES
from flashckpt_proto.peers.connection import Connection

Span = tuple[int, int]  # its start and its end in the slot
Move = Callable[[memoryview], None]
Compare = Callable[[Sequence[Span]], list[int]]

_COMPARED_TOGETHER = 128  # spans; few enough that neither side is silent for long


def transfer_and_checksum(
    slot: memoryview, index: Index, move: Move, compare: Compare | None = None
) -> list[int]:
    """Calls `move` on each range from the header's end to the index, and returns the spans' checksums.

    With `compare`, that gets the frozen spans instead, and returns their checksums.
    """
    origin = index.seal.origin
    spans = list(zip((index.spans.starts + origin).tolist(), (index.spans.ends + origin).tolist()))
    end = origin + index.seal.size
    if not (compare and (frozen := index.frozen_spans)):
        return _stream(slot, spans, HEADER_BYTES, end, move)
    sums = _stream(slot, spans[: frozen.start], HEADER_BYTES, spans[frozen.start][0], move)
    for first in frozen[::_COMPARED_TOGETHER]:
        sums += compare(spans[first : min(first + _COMPARED_TOGETHER, frozen.stop)])
    return sums + _stream(slot, spans[frozen.stop :], spans[frozen.stop - 1][1], end, move)


def send_lacking(connection: Connection, slot: memoryview, move: Move, spans: Sequence[Span]) -> list[int]:
    """The sender's `Compare`: it sends the checksums, and then the spans that the receiver asks for."""
    sums = [xxh3_64_intdigest(slot[start:end]) for start, end in spans]
    move(memoryview(np.array(sums, "<u8").tobytes()))
    connection.receive_into([lacking := memoryview(bytearray(len(spans)))])
    for start, end in compress(spans, lacking):
        move(slot[start:end])
    return sums


def receive_lacking(
    connection: Connection, slot: memoryview, others: Sequence[memoryview], spans: Sequence[Span]
) -> list[int]:
    """The receiver's `Compare`. A span may be in the slot from an older save, or in one of the `others`."""

    def has(span: Span, checksum: int) -> bool:
        own = slot[span[0] : span[1]]
        for other in others:
            if xxh3_64_intdigest(own) == checksum:
                return True
            if span[1] <= len(other):
                np.copyto(np.frombuffer(own, np.uint8), np.frombuffer(other[span[0] : span[1]], np.uint8))
        return xxh3_64_intdigest(own) == checksum

    connection.receive_into([told := memoryview(bytearray(8 * len(spans)))])
    sums: list[int] = np.frombuffer(told, "<u8").tolist()
    lacking = [not has(span, checksum) for span, checksum in zip(spans, sums)]
    connection.send_bytes(bytes(lacking))
    for number, (start, end) in compress(enumerate(spans), lacking):
        connection.receive_into([slot[start:end]])
        sums[number] = xxh3_64_intdigest(slot[start:end])
    return sums


def _stream(slot: memoryview, spans: Sequence[Span], moved: int, end: int, move: Move) -> list[int]:
    """Moves the bytes from `moved` to `end` about a block at a time, which is hashed while in the cache."""
    sums = []
    for start, stop in spans:
        if stop > moved:
            first, moved = moved, min(max(stop, start + BLOCK_BYTES), end)
            move(slot[first:moved])
        sums.append(xxh3_64_intdigest(slot[start:stop]))
    if moved < end:
        move(slot[moved:end])
    return sums
