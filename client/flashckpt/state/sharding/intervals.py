"""Works out which indexes of one dimension a rank holds, after that dimension was split once or more."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flashckpt.state.sharding.boxes import Box

Intervals = tuple[tuple[int, int], ...]  # the starts and lengths of what a rank holds, in its order


class Split(NamedTuple):
    """One split, which keeps chunk `position` of `ranks`.

    With a `factor`, it does so in so many stretches.
    """

    position: int
    ranks: int
    factor: int = 1


def held(size: int, splits: Sequence[Split]) -> Intervals:
    """Returns what is left of a dimension of `size` after the splits, in their order."""
    intervals: Intervals = ((0, size),) if size else ()
    for position, ranks, factor in splits:
        stretches = (_chunk(intervals, stretch, factor) for stretch in range(factor))
        intervals = _joined(
            [interval for stretch in stretches for interval in _chunk(stretch, position, ranks)]
        )
    return intervals


def as_order(splits: Sequence[Split]) -> list[Split]:
    """Reads the factors as FSDP does: a split of what later mesh dimensions of that size had left."""
    order: list[Split] = []
    for split in reversed(splits):
        before = [math.prod(other.ranks for other in order[:count]) for count in range(len(order) + 1)]
        if split.factor in before:
            order.insert(before.index(split.factor), split._replace(factor=1))
        else:
            order.insert(0, split)
    return order


def length(intervals: Intervals) -> int:
    return sum(size for _, size in intervals)


def packed(intervals: Intervals) -> Intervals:
    """Returns where the intervals lie in the rank's own tensor."""
    sizes = [size for _, size in intervals]
    return tuple(zip(itertools.accumulate(sizes, initial=0), sizes))


def boxes(intervals: Sequence[Intervals]) -> tuple[Box, ...]:
    """Returns the boxes of a tensor that has these intervals along its dimensions."""
    return tuple(
        Box(tuple(r[0] for r in box), tuple(r[1] for r in box)) for box in itertools.product(*intervals)
    )


def _chunk(intervals: Intervals, position: int, count: int) -> Intervals:
    """Returns one chunk of the intervals as `torch.chunk` would cut them, with empty chunks at the end."""
    size = -(-length(intervals) // count)
    chunk, at = [], -position * size
    for start, interval in intervals:
        first, last = max(0, -at), min(interval, size - at)
        if first < last:
            chunk.append((start + first, last - first))
        at += interval
    return tuple(chunk)


def _joined(intervals: list[tuple[int, int]]) -> Intervals:
    """Merges intervals that touch."""
    joined: list[tuple[int, int]] = []
    for start, size in intervals:
        if joined and sum(joined[-1]) == start:
            joined[-1] = (joined[-1][0], joined[-1][1] + size)
        else:
            joined.append((start, size))
    return tuple(joined)
