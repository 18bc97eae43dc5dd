"""Moves a slot's bytes through a socket and checksums them in the same pass, on either side.

Memory, not the hash, is the limit: a second pass over a slot would cost as much as the copy.
"""

from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from flashckpt_proto.formats.index import BLOCK_BYTES, Index
from flashckpt_proto.formats.slot import HEADER_BYTES


def transfer_and_checksum(slot: memoryview, index: Index, move: Callable[[memoryview], None]) -> list[int]:
    """Calls `move` on each range from the header's end to the index, and returns the spans' checksums.

    A range is about one block, which is still in the cache after the kernel has copied it.
    """
    origin, moved = index.seal.origin, HEADER_BYTES
    end = origin + index.seal.size
    sums = []
    for start, stop in zip((index.spans.starts + origin).tolist(), (index.spans.ends + origin).tolist()):
        if stop > moved:
            first, moved = moved, min(max(stop, start + BLOCK_BYTES), end)
            move(slot[first:moved])
        sums.append(xxh3_64_intdigest(slot[start:stop]))
    if moved < end:
        move(slot[moved:end])
    return sums
