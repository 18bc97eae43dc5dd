"""Checksums a sealed slot, off the trainer's time."""

from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from flashckpt_proto.formats.index import Index

_BATCH = 256


def checksums(slot: memoryview, index: Index, wanted: Callable[[], bool] = lambda: True) -> list[int] | None:
    """One for each span. None if the save stopped being `wanted` on the way."""
    origin = index.seal.origin
    spans = list(zip((index.spans.starts + origin).tolist(), (index.spans.ends + origin).tolist()))
    sums: list[int] = []
    for first in range(0, len(spans), _BATCH):
        if not wanted():
            return None
        sums += [xxh3_64_intdigest(slot[start:end]) for start, end in spans[first : first + _BATCH]]
    return sums
