"""Arithmetic on boxes: the rectangular parts of a tensor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Box(NamedTuple):
    """A rectangular part of a tensor: where it starts in each dimension, and its sizes."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def narrow(self, dim: int, start: int, length: int) -> "Box":
        """Returns a slice of it along one dimension. `start` counts from this box's own corner."""
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim] += start
        sizes[dim] = length
        return Box(tuple(offsets), tuple(sizes))

    def overlap(self, other: "Box") -> "Box | None":
        """Returns the part that both boxes have, or None."""
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other))
        sizes = tuple(end - start for start, end in zip(starts, ends))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def without(self, inner: "Box") -> Iterator["Box"]:
        """Yields what is left when a box inside this one is taken away."""
        rest = self
        for dim, (start, size) in enumerate(zip(*inner)):
            before = start - rest.offsets[dim]
            if before:
                yield rest.narrow(dim, 0, before)
            if after := rest.sizes[dim] - before - size:
                yield rest.narrow(dim, before + size, after)
            rest = rest.narrow(dim, before, size)

    def within(self, outer: "Box") -> "Box":
        """Returns this box as counted from the corner of `outer`."""
        return Box(tuple(a - b for a, b in zip(self.offsets, outer.offsets)), self.sizes)

    def first_split(self) -> int:
        """Returns the outermost dimension that can be cut. Cutting it leaves contiguous parts contiguous."""
        return next((dim for dim, size in enumerate(self.sizes) if size > 1), 0)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns this box of a tensor, as a view."""
        if self.sizes == tensor.shape:
            return tensor
        return tensor[tuple(slice(start, start + size) for start, size in zip(*self))]


def flat_boxes(shape: tuple[int, ...], start: int, end: int) -> Iterator[Box]:
    """Yields the elements from `start` to `end` in row-major order, as at most two boxes per dimension."""
    if start >= end:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])

    def in_row(number: int, low: int, high: int) -> Iterator[Box]:
        for box in flat_boxes(shape[1:], low - number * row, high - number * row):
            yield Box((number, *box.offsets), (1, *box.sizes))

    first, last = -(-start // row), end // row  # of the whole rows
    if first > last:
        yield from in_row(last, start, end)
        return
    yield from in_row(first - 1, start, first * row)
    if first < last:
        yield Box.whole(shape).narrow(0, first, last - first)
    yield from in_row(last, last * row, end)
