"""Cuts the reads of whole pieces into runs of adjacent spans, one system call each."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flashckpt.restore.find.parts import RankPart
from flashckpt_proto.formats.index import PAYLOAD, Table


class Batch(NamedTuple):
    """Adjacent spans of one data file."""

    part: RankPart
    offset: int  # in the data file
    first: int  # the number of its first span
    addresses: list[int]  # of each span in its target, or 0 for a frame
    lengths: list[int]
    pieces: Table  # their positions among the rows asked for; the first and last may go on in other batches

    def fill(self, buffers: list[memoryview]) -> None:
        """Reads and verifies the spans, one into each buffer."""
        self.part.read(self.offset, buffers, self.part.checksums[self.first : self.first + len(buffers)])


def batches(part: RankPart, rows: Table, addresses: list[int], limit: int) -> Iterator[Batch]:
    """Yields the batches that read these rows of a part's piece table to these addresses.

    Each has the spans that start within one range of `limit` bytes, so it is at most a block longer.
    """
    order = np.argsort(rows, kind="stable")
    spans, rows = part.index.spans, rows[order]
    counts = spans.first[rows + 1] - spans.first[rows]
    piece_of = np.repeat(np.arange(len(rows)), counts)  # for each span
    within = np.arange(len(piece_of)) - (np.cumsum(counts) - counts)[piece_of]  # 0 for a piece's frame
    numbers = spans.first[rows][piece_of] + within
    starts, ends = spans.starts[numbers], spans.ends[numbers]
    shifts = np.array(addresses)[order] - part.index.pieces[rows, PAYLOAD]
    destinations, lengths = np.where(within, starts + shifts[piece_of], 0).tolist(), (ends - starts).tolist()
    breaks = (np.diff(numbers) != 1) | (starts[1:] != ends[:-1]) | (np.diff(starts // limit) != 0)
    for low, high in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(numbers)]):
        pieces = order[piece_of[low] : piece_of[high - 1] + 1]
        yield Batch(
            part, int(starts[low]), int(numbers[low]), destinations[low:high], lengths[low:high], pieces
        )
