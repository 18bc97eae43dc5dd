"""Cuts the reads of whole pieces into runs of adjacent spans, one system call each."""

from collections.abc import Iterator
from typing import NamedTuple

from flashckpt.restore.parts import Part
from flashckpt.restore.targets import Read
from flashckpt_proto.formats.index import BLOCK_BYTES, LEAD, NBYTES, PAYLOAD


class Batch(NamedTuple):
    part: Part
    offset: int  # in the data file
    first: int  # the number of its first span
    spans: list[tuple[int, int]]  # the target's address, or 0 for a frame, and the length
    reads: list[Read]  # the first and the last may go on in other batches

    def fill(self, buffers: list[memoryview]) -> None:
        self.part.read(self.offset, buffers, self.part.checksums[self.first : self.first + len(buffers)])


def batches(part: Part, reads: list[Read], limit: int) -> Iterator[Batch]:
    """A batch ends with the block that takes it to `limit`. `reads` are in the order of the file."""
    first_spans, batch, end = part.first_spans, Batch(part, 0, 0, [], []), 0
    for read in reads:
        _, row, columns, _ = read.piece
        lead, payload, nbytes = columns[LEAD], columns[PAYLOAD], columns[NBYTES]
        if lead != end or batch.first + len(batch.spans) != first_spans[row] or end - batch.offset >= limit:
            if batch.spans:
                yield batch
            batch = Batch(part, lead, first_spans[row], [], [])
        address, end = read.target.data_ptr(), payload + nbytes
        batch.reads.append(read)
        batch.spans.extend(((0, payload - lead), (address, min(nbytes, BLOCK_BYTES))))
        for at in range(BLOCK_BYTES, nbytes, BLOCK_BYTES) if nbytes > BLOCK_BYTES else ():
            if payload + at - batch.offset >= limit:
                yield batch
                batch = Batch(part, payload + at, batch.first + len(batch.spans), [], [read])
            batch.spans.append((address + at, min(BLOCK_BYTES, nbytes - at)))
    if batch.spans:
        yield batch
