"""Moves a slot's bytes through a socket and checksums them in the same pass, on either side.

Memory, not the hash, is the limit: a second pass over a slot would cost as much as the copy.
"""

from collections.abc import Callable

from xxhash import xxh3_64, xxh3_64_intdigest

from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.slot import HEADER_BYTES

_BATCH_BYTES = 256 << 10  # still in the core's cache after the kernel has copied it


def carry(slot: memoryview, index: Index, move: Callable[[memoryview], None]) -> list[int]:
    """Calls `move` on each stretch from the header's end to the index. Gives the spans' checksums."""
    origin, moved = index.seal.origin, HEADER_BYTES
    end = origin + index.seal.size

    def reach(position: int) -> None:
        nonlocal moved
        if position > moved:
            start, moved = moved, min(max(position, moved + _BATCH_BYTES), end)
            move(slot[start:moved])

    sums = []
    for start, stop in zip((index.spans.starts + origin).tolist(), (index.spans.ends + origin).tolist()):
        if stop - start <= _BATCH_BYTES:
            reach(stop)
            sums.append(xxh3_64_intdigest(slot[start:stop]))
            continue
        digest = xxh3_64()
        for at in range(start, stop, _BATCH_BYTES):
            reach(upto := min(at + _BATCH_BYTES, stop))
            digest.update(slot[at:upto])
        sums.append(digest.intdigest())
    reach(end)
    return sums
