"""Computes the checksums of a sealed slot. The agent does this so that the trainer need not wait for it."""

from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from flashckpt_proto.formats.index import Index

_BATCH = 32  # spans: a few milliseconds at most


def checksums(slot: memoryview, index: Index, wanted: Callable[[], bool] = lambda: True) -> list[int] | None:
    """Returns a checksum for each span of the index. It gives up with None once `wanted()` is false."""
    origin = index.seal.origin
    starts, ends = index.spans.starts + origin, index.spans.ends + origin
    sums: list[int] = []
    for first in range(0, len(starts), _BATCH):
        if not wanted():
            return None
        spans = zip(starts[first : first + _BATCH].tolist(), ends[first : first + _BATCH].tolist())
        sums += [xxh3_64_intdigest(slot[start:end]) for start, end in spans]
    return sums
