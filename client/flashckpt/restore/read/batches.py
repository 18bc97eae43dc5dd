"""Cuts the reads of whole pieces into runs of adjacent spans, one system call each."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flashckpt.restore.find.parts import RankPart
from flashckpt.restore.match.targets import Read
from flashckpt_proto.formats.index import PAYLOAD


class Batch(NamedTuple):
    """Adjacent spans of one data file."""

    part: RankPart
    offset: int  # in the data file
    first: int  # the number of its first span
    addresses: list[int]  # of each span in its target, or 0 for a frame
    lengths: list[int]
    reads: list[Read]  # the first and the last may go on in other batches

    def fill(self, buffers: list[memoryview]) -> None:
        """Reads and verifies the spans, one into each buffer."""
        self.part.read(self.offset, buffers, self.part.checksums[self.first : self.first + len(buffers)])


def batches(part: RankPart, reads: list[Read], limit: int) -> Iterator[Batch]:
    """Yields the batches for these reads. Each has the spans that start within one range of `limit` bytes."""
    reads = sorted(reads, key=lambda read: read.piece.row)
    spans, rows = part.index.spans, np.array([read.piece.row for read in reads])
    counts = spans.first[rows + 1] - spans.first[rows]
    owners = np.repeat(np.arange(len(reads)), counts)
    within = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    numbers = spans.first[rows][owners] + within
    starts, ends = spans.starts[numbers], spans.ends[numbers]
    shifts = np.array([read.target.data_ptr() for read in reads]) - part.index.pieces[rows, PAYLOAD]
    addresses, lengths = np.where(within, starts + shifts[owners], 0).tolist(), (ends - starts).tolist()
    breaks = (np.diff(numbers) != 1) | (starts[1:] != ends[:-1]) | (np.diff(starts // limit) != 0)
    for low, high in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(numbers)]):
        touched = reads[owners[low] : owners[high - 1] + 1]
        yield Batch(
            part, int(starts[low]), int(numbers[low]), addresses[low:high], lengths[low:high], touched
        )
