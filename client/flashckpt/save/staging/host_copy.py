"""Copies tensors that are on the CPU into a slot, on one or several threads.

Into a slot whose pages this process has not touched yet, large pieces go by `pwrite`. That spares the kernel
a fault for each page and the zeroing of it, which together take longer than the copy.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from flashckpt import devices
from flashckpt.save.planner.layout import Layout, Piece
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.staging.mappings import Mapping
from flashckpt.state.tensors import address_space
from flashckpt_proto.helper_threads import Task

_LARGE_BYTES = 64 << 10  # from this size on, a copy is worth releasing the GIL for
_BYTES_PER_THREAD = 8 << 20  # less than this is not worth another thread


class Chunk(NamedTuple):
    """Adjacent bytes of one tensor, and the addresses in the slot that they go to."""

    tensor: int  # its number in the snapshot
    offset: int  # in bytes, from the tensor's address
    start: int
    end: int


class HostThreads:
    """The threads that help with large copies. `count` includes the thread that asks for the copy."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._running: list[Task[None]] = []

    def start(self, copy: Callable[[], None]) -> None:
        """Runs a copy on another thread."""
        self._running.append(task := Task(copy))  # first, so that no copy runs that `wait` does not know
        task.start()

    def wait(self) -> None:
        """Returns once no copy of a failed or interrupted save can write to a slot any more."""
        for copy in self._running:
            if not copy.cancel():
                copy.ended.wait()
        self._running = []

    def join(self) -> None:
        """Waits for all copies that were started, and raises if one has failed."""
        for copy in self._running:
            copy.ended.wait()
        ended, self._running = self._running, []
        for copy in ended:
            copy.result()


class HostCopy:
    """Copies some pieces from the CPU into one slot. It is planned once, and run for each save.

    A copy `beside_training` takes half the threads, and holds the GIL as little as it can.
    """

    def __init__(
        self,
        pieces: list[Piece],
        layout: Layout,
        mapping: Mapping,
        threads: HostThreads,
        *,
        beside_training: bool,
    ) -> None:
        self._threads, self._mapping = threads, mapping
        self._small: list[Chunk] = []
        self._by_torch: list[Piece] = []
        large: list[Chunk] = []
        for piece in pieces:
            is_small = piece.nbytes < _LARGE_BYTES
            if not layout.is_raw(piece) or (beside_training and is_small):
                self._by_torch.append(piece)
            else:
                start = mapping.address + piece.position
                chunk = Chunk(piece.tensor_index, piece.offset, start, start + piece.nbytes)
                (self._small if is_small else large).append(chunk)
        self._torch_destinations = [piece.within(mapping.bytes) for piece in self._by_torch]
        other_bytes = sum(piece.nbytes for piece in self._by_torch) + _total_bytes(self._small)
        count = max(1, threads.count // 2) if beside_training else threads.count
        self._own_chunks, *self._chunks_by_thread = split_evenly(large, other_bytes, count)

    def run(self, snapshot: Snapshot) -> None:
        """Copies the pieces, and returns once all of them are in the slot."""
        if self._mapping.populated:
            for chunks in self._chunks_by_thread:
                self._threads.start(partial(_copy_large, chunks, snapshot))
            _copy_large(self._own_chunks, snapshot)
        else:
            for chunks in self._chunks_by_thread:  # a write locks its file, so only one thread goes that way
                self._threads.start(partial(_populate_and_copy, chunks, snapshot, self._mapping))
            _write_large(self._own_chunks, snapshot, self._mapping)
        _copy_small(self._small, snapshot.addresses)
        devices.copy_all(self._torch_destinations, [piece.of(snapshot.tensors) for piece in self._by_torch])
        self._threads.join()


def extents_written_to_file(layout: Layout) -> list[tuple[int, int]]:
    """Returns the ranges of a new slot whose pages `HostCopy` allocates as it fills them."""
    large = (piece for piece in layout.pieces if piece.nbytes >= _LARGE_BYTES and layout.is_raw(piece))
    return [(piece.position, piece.end) for piece in large]


def split_evenly(chunks: list[Chunk], other_bytes: int, threads: int) -> list[list[Chunk]]:
    """Divides the chunks among at most so many threads, so that each copies the same number of bytes.

    The first list is for the calling thread, which has `other_bytes` to copy besides. A chunk is split only
    where a thread's share ends: past some 20 MB, `memmove` bypasses the cache and runs twice as fast.
    """
    total = other_bytes + _total_bytes(chunks)
    threads = max(1, min(threads, total // _BYTES_PER_THREAD))
    share = -(-total // threads)
    chunks_by_thread: list[list[Chunk]] = [[]]
    assigned = other_bytes  # to the thread whose list is being filled
    for tensor, offset, start, end in chunks:
        while start < end:
            if assigned >= share:
                chunks_by_thread.append([])
                assigned = 0
            taken = min(end - start, share - assigned)
            chunks_by_thread[-1].append(Chunk(tensor, offset, start, start + taken))
            offset, start, assigned = offset + taken, start + taken, assigned + taken
    return chunks_by_thread


def _total_bytes(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)


def _copy_large(chunks: Iterable[Chunk], snapshot: Snapshot) -> None:
    """Copies without the GIL.

    Holding the snapshot keeps the tensors alive even if the save is interrupted.
    """
    for tensor, offset, start, end in chunks:
        ctypes.memmove(start, snapshot.addresses[tensor] + offset, end - start)


def _write_large(chunks: Iterable[Chunk], snapshot: Snapshot, mapping: Mapping) -> None:
    memory = address_space()
    for tensor, offset, start, end in chunks:
        first = snapshot.addresses[tensor] + offset
        mapping.write(start - mapping.address, memory[first : first + end - start])


def _populate_and_copy(chunks: Iterable[Chunk], snapshot: Snapshot, mapping: Mapping) -> None:
    for chunk in chunks:
        if mapping.populate(chunk.start - mapping.address, chunk.end - mapping.address):
            _copy_large([chunk], snapshot)
        else:  # the kernel is old, or the tmpfs is full, which a write reports as an error
            _write_large([chunk], snapshot, mapping)


def _copy_small(chunks: Iterable[Chunk], addresses: Sequence[int]) -> None:
    """Copies by assigning slices, which keeps the GIL and has the least overhead for each chunk."""
    memory = address_space()
    for tensor, offset, start, end in chunks:
        first = addresses[tensor] + offset
        memory[start:end] = memory[first : first + end - start]
