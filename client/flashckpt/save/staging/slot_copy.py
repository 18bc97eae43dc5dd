"""Copies a snapshot's tensors into a slot."""

import ctypes
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from flashckpt import devices
from flashckpt.save.planner.layout import Layout, Piece
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.staging.device_copy import CopyStream, DeviceCopy
from flashckpt.save.staging.mappings import Mapping
from flashckpt.state.tensors import address_space

_LARGE = 64 << 10  # from here on a copy is worth releasing the GIL for
_BYTES_PER_THREAD = 8 << 20

Move = tuple[int, int, int, int]  # the source, the offset in it, and where it starts and ends in memory


class CopyWorkers:
    """The threads and streams that copies run on."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.lanes: dict[torch.device, CopyStream] = {}
        self._pool = ThreadPoolExecutor(max(1, threads - 1), "flashckpt-copy")
        self._helpers: list[Future[None]] = []

    def lane(self, device: torch.device) -> CopyStream:
        if device not in self.lanes:
            self.lanes[device] = CopyStream(device)
        return self.lanes[device]

    def share(self, hands: Iterable[list[Move]], snapshot: Snapshot) -> None:
        for moves in hands:
            try:
                self._helpers.append(self._pool.submit(_move_large, moves, snapshot))
            except RuntimeError:  # pools take no work in an exit handler
                _move_large(moves, snapshot)

    def join(self) -> None:
        """Waits for the copy threads."""
        wait(self._helpers)
        while self._helpers:
            self._helpers.pop().result()

    def drain(self) -> None:
        """Waits until nothing writes to a slot any more."""
        self.join()
        for lane in self.lanes.values():
            lane.stream.synchronize()

    def close(self) -> None:
        self._pool.shutdown()
        self.lanes = {}


class SlotCopy:
    """One layout's way into one slot. Making it lays the frames, so the slot must be reserved.

    The sources in `deferred` are copied `later`, beside the training, and all others `now`.
    """

    def __init__(
        self, layout: Layout, mapping: Mapping, workers: CopyWorkers, deferred: frozenset[int]
    ) -> None:
        self.layout, self.deferred = layout, deferred
        for position, frame in layout.frames:
            mapping.view[position : position + len(frame)] = frame
        now = [piece for piece in layout.pieces if piece.tensor_index not in deferred]
        later = [piece for piece in layout.pieces if piece.tensor_index in deferred]
        self.now = CopyPass(now, layout, mapping, workers, beside=False)
        self.later = CopyPass(later, layout, mapping, workers, beside=True)
        self.lanes = [workers.lane(device) for device in set(layout.accelerators) if device]

    def begin(self, snapshot: Snapshot) -> None:
        """After this, the calling thread and its streams may change all but the deferred sources."""
        for lane in self.lanes:
            lane.follow()
        self.now.share(snapshot)
        self.now.run(snapshot)
        for transfers in self.now.transfers:
            transfers.lane.lead()

    def rewrite_frames(self) -> None:
        for transfers in (*self.now.transfers, *self.later.transfers):
            transfers.rewrite_frames()


class CopyPass:
    """Pieces that are copied together. `beside` the training, they spare the GIL and half the cores."""

    def __init__(
        self, pieces: list[Piece], layout: Layout, mapping: Mapping, workers: CopyWorkers, *, beside: bool
    ) -> None:
        self._workers = workers
        self._small: list[Move] = []
        self._batch: list[Piece] = []  # what torch copies
        large: list[Move] = []
        on_devices: dict[torch.device, list[Piece]] = {}
        for piece in pieces:
            if device := layout.accelerators[piece.tensor_index]:
                on_devices.setdefault(device, []).append(piece)
            elif not layout.is_raw(piece) or (beside and piece.nbytes < _LARGE):
                self._batch.append(piece)
            else:
                move = (
                    piece.tensor_index,
                    piece.offset,
                    mapping.address + piece.position,
                    mapping.address + piece.end,
                )
                (self._small if piece.nbytes < _LARGE else large).append(move)
        load = sum(piece.nbytes for piece in self._batch) + _size(self._small)
        self._hands = _dealt(large, load, max(1, workers.threads // 2) if beside else workers.threads)
        self._targets = [piece.within(mapping.bytes) for piece in self._batch]
        self.transfers = [
            DeviceCopy(held, layout, mapping, workers.lane(device)) for device, held in on_devices.items()
        ]

    def share(self, snapshot: Snapshot) -> None:
        """Starts the other threads."""
        self._workers.share(self._hands[1:], snapshot)

    def run(self, snapshot: Snapshot) -> None:
        """Follows `share`. Ends when the host's pieces are copied, and the devices' are in their streams."""
        for transfers in self.transfers:
            transfers.enqueue(snapshot.tensors)
        _move_large(self._hands[0], snapshot)
        _move_small(self._small, snapshot.addresses)
        devices.copy_all(self._targets, [piece.of(snapshot.tensors) for piece in self._batch])
        self._workers.join()


def _size(moves: Iterable[Move]) -> int:
    return sum(end - start for _, _, start, end in moves)


def _dealt(moves: list[Move], load: int, threads: int) -> list[list[Move]]:
    """Equal stretches, one for each thread. The first is the caller's, which has `load` to copy besides.

    Moves stay as long as they can: past some 20 MB, `memmove` bypasses the cache and runs twice as fast.
    """
    total = load + _size(moves)
    each = -(-total // max(1, min(threads, total // _BYTES_PER_THREAD)))
    hands: list[list[Move]] = [[]]
    for source, offset, start, end in moves:
        while start < end:
            if load >= each:
                hands.append([])
                load = 0
            taken = min(end - start, each - load)
            hands[-1].append((source, offset, start, start + taken))
            offset, start, load = offset + taken, start + taken, load + taken
    return hands


def _move_large(moves: Iterable[Move], snapshot: Snapshot) -> None:
    """Takes the whole snapshot, which keeps the memory alive even if the caller is interrupted."""
    for source, offset, start, end in moves:
        ctypes.memmove(start, snapshot.addresses[source] + offset, end - start)


def _move_small(moves: Iterable[Move], addresses: Sequence[int]) -> None:
    memory = address_space()
    for source, offset, start, end in moves:
        first = addresses[source] + offset
        memory[start:end] = memory[first : first + end - start]
