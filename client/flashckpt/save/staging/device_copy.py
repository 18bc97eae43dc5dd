"""Copies tensors from an accelerator into a slot.

A large contiguous piece is transferred directly. The others are first gathered in a buffer on the device that
mirrors a *window* of the slot. That saves a transfer for each small piece, and bounds the memory that a
strided one needs.

Three limits of CUDA shape the transfers:

- A transfer must lie within one registered range of the slot. So transfers are split wherever the slot's
  offset is a multiple of `CHUNK_BYTES`, which divides the size of those ranges.
- All copies to the host share one copy engine. It ignores priorities, and stays with a stream for as long as
  that has a copy ready, so the training's `loss.item()` would wait for the whole save. Beside the training,
  a tiny kernel between the chunks makes the engine turn to other streams.
- A stream blocks its caller, with no deadline, once about a thousand operations are queued. So operations are
  queued in batches, and a batch waits until the one before the last has run.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from flashckpt import devices
from flashckpt.save.planner.layout import Layout, Piece
from flashckpt.save.staging.mappings import Mapping
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.frames import ALIGNMENT

WINDOW_BYTES = 16 << 20
CHUNK_BYTES = 32 << 20  # 0.6 ms on PCIe 5
BATCH_OPERATIONS = 256
_QUEUED_BATCHES = 2
_TENSORS_PER_KERNEL = 32  # the fused copy takes at least so many in one launch

# Picks what to copy out of a snapshot's tensors. Plans hold these, and so keep no tensor of the state alive.
_Selector = Callable[[Sequence[torch.Tensor]], torch.Tensor]


class _Copy(NamedTuple):
    """One copy of a plan: where it goes, and how to pick its source from a snapshot."""

    destination: torch.Tensor
    select: _Selector


class _Call(NamedTuple):
    """The arguments of one `devices.copy_all`."""

    copies: list[_Copy]
    operations: int  # how many it puts into the stream, at most
    gathers: bool = False  # it copies within the device, and its destinations went through `as_copyable`

    def enqueue(self, tensors: Sequence[torch.Tensor]) -> None:
        selected = [copy.select(tensors) for copy in self.copies]
        destinations = [copy.destination for copy in self.copies]
        devices.copy_all(destinations, devices.as_copyable(selected) if self.gathers else selected)


class CopyStream:
    """One device's side stream for saves, and the buffers that copies in it use."""

    def __init__(self, device: torch.device, waiter: devices.Waiter) -> None:
        self.device, self.waiter = device, waiter
        self.stream = devices.new_stream(device)
        self.callers: torch.Stream | None = None  # the stream on which the last save was called
        self._in_use = False

    @cached_property
    def window_buffer(self) -> torch.Tensor:
        """The buffer that pieces are gathered in. Windows take turns in it, in the stream's order."""
        with devices.using(self.stream):
            return devices.empty(WINDOW_BYTES, torch.uint8, self.device)

    @cached_property
    def tiny_kernel(self) -> _Copy:
        """A copy of one element that converts its dtype, and so runs as a kernel and not on a copy engine."""
        with devices.using(self.stream):
            integer = devices.empty(1, torch.int32, self.device)
            return _Copy(devices.empty(1, torch.float32, self.device), lambda _: integer)

    def wait_for_caller(self) -> None:
        """Starts a save: this stream waits for the work that the calling thread has queued so far."""
        self._in_use, self.callers = True, devices.current_stream(self.device)
        devices.order_after(self.stream, self.callers)

    def hold_caller(self) -> None:
        """Makes the calling thread's later work on the device wait for what is in this stream now."""
        devices.order_after(devices.current_stream(self.device), self.stream)

    def drain(self) -> None:
        """Ends a save: the host waits until its copies have run."""
        if self._in_use:
            self.waiter.until(self.stream.query)
            self._in_use = False


class DeviceCopy:
    """Copies some pieces from one device into one slot. It is planned once, and queued for each save."""

    def __init__(
        self,
        pieces: list[Piece],
        layout: Layout,
        mapping: Mapping,
        stream: CopyStream,
        *,
        beside_training: bool,
    ) -> None:
        self.stream = stream
        self._slot, self._page_locked = mapping.view, mapping.page_locked
        direct: list[Piece] = []
        gathered: list[Piece] = []
        for piece in pieces:
            if piece.nbytes >= devices.GATHERED_BYTES and layout.is_raw(piece):
                direct.append(piece)
            else:
                gathered += _split_for_windows(piece)
        frames = dict(layout.frames)
        windows = list(_group_into_windows(gathered, frames))
        transfers = _direct_transfers(direct, mapping, stream.tiny_kernel if beside_training else None)
        calls = [_Call(copies, len(copies)) for copies in _in_lists_of(BATCH_OPERATIONS, list(transfers))]
        for window in windows:
            calls += _window_calls(window, layout, mapping, stream.window_buffer)
        self._batches = _group_into_batches(calls)
        self._overwritten = {piece.end: frames[piece.end] for window in windows for piece in window[:-1]}

    def enqueue(self, tensors: Sequence[torch.Tensor]) -> None:
        """Queues all copies in the side stream. If there are many, this waits for the first ones to run."""
        stream, waiter = self.stream.stream, self.stream.waiter
        batch_ends: deque[torch.Event] = deque()
        with devices.using(stream), torch.inference_mode():
            if not self._page_locked:  # then a transfer blocks until it has run, and that has no deadline
                waiter.until(stream.query)
            try:
                for number, batch in enumerate(self._batches):
                    if number:
                        batch_ends.append(stream.record_event())
                    if len(batch_ends) == _QUEUED_BATCHES:
                        waiter.until(lambda: batch_ends[0].query())
                        batch_ends.popleft()
                    for call in batch:
                        call.enqueue(tensors)
            finally:
                batch_ends.clear()  # events must die here, and a traceback would keep them

    def rewrite_frames(self) -> None:
        """Writes the frames again that lie inside windows, because a window is transferred whole."""
        slot = self._slot
        for position, frame in self._overwritten.items():
            slot[position : position + len(frame)] = frame


def _direct_transfers(pieces: list[Piece], mapping: Mapping, separator: _Copy | None) -> Iterator[_Copy]:
    """Yields the transfers of contiguous pieces, with any `separator` after each chunk's worth of bytes."""
    unseparated = 0
    for piece in pieces:
        for start, end in _split_at_chunks(piece.position, piece.end):
            if separator and unseparated + end - start > CHUNK_BYTES:
                yield separator
                unseparated = 0
            unseparated += end - start
            if end - start == piece.nbytes:
                yield _Copy(piece.within(mapping.bytes), piece.of)
            else:
                item = piece.dtype.itemsize
                elements = slice((start - piece.position) // item, (end - piece.position) // item)
                yield _Copy(mapping.bytes[start:end].view(piece.dtype), partial(_elements, piece, elements))
    if separator and pieces:
        yield separator


def _elements(piece: Piece, elements: slice, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return piece.of(tensors).view(-1)[elements]


def _window_calls(
    pieces: list[Piece], layout: Layout, mapping: Mapping, buffer: torch.Tensor
) -> Iterator[_Call]:
    """Yields the calls that gather a window's pieces in the buffer, and then the call that transfers it."""
    start, end = pieces[0].position, pieces[-1].end
    base = start - start % ALIGNMENT  # the offset in the slot that the buffer's first byte stands for
    alike: dict[tuple[torch.dtype, bool], list[Piece]] = {}
    for piece in pieces:  # one odd tensor would cost all the others of its call their shared kernel
        alike.setdefault((piece.dtype, layout.contiguous[piece.tensor_index]), []).append(piece)
    for (_, contiguous), group in alike.items():
        destinations = devices.as_copyable([piece.within(buffer, base) for piece in group])
        gathers = [_Copy(destination, piece.of) for destination, piece in zip(destinations, group)]
        per_kernel = _TENSORS_PER_KERNEL if contiguous else 1
        for copies in _in_lists_of(BATCH_OPERATIONS * per_kernel, gathers):
            yield _Call(copies, -(-len(copies) // per_kernel), gathers=True)
    transfers = [
        _Copy(mapping.bytes[low:high], partial(_constant, buffer[low - base : high - base]))
        for low, high in _split_at_chunks(start, end)
    ]
    yield _Call(transfers, len(transfers))


def _constant(tensor: torch.Tensor, _: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensor


def _split_at_chunks(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Splits a range of the slot at each multiple of `CHUNK_BYTES`."""
    first_border = start - start % CHUNK_BYTES + CHUNK_BYTES
    return pairwise([start, *range(first_border, end, CHUNK_BYTES), end])


def _in_lists_of(length: int, copies: list[_Copy]) -> Iterator[list[_Copy]]:
    return (copies[first : first + length] for first in range(0, len(copies), length))


def _group_into_batches(calls: Iterable[_Call]) -> list[list[_Call]]:
    """Groups the calls, in order, so that no batch has more than `BATCH_OPERATIONS` operations."""
    batches: list[list[_Call]] = []
    room = 0
    for call in calls:
        if call.operations > room:
            batches.append([])
            room = BATCH_OPERATIONS
        batches[-1].append(call)
        room -= call.operations
    return batches


def _split_for_windows(piece: Piece) -> Iterator[Piece]:
    """Splits a piece into parts that each fit a window."""
    room = WINDOW_BYTES - ALIGNMENT
    if piece.nbytes <= room:
        yield piece
        return
    box = piece.box or Box.whole(piece.shape)
    dim = box.first_split()
    row_bytes = piece.nbytes // box.sizes[dim]
    step = max(1, room // row_bytes)
    for row in range(0, box.sizes[dim], step):
        part = box.narrow(dim, row, min(step, box.sizes[dim] - row))
        position, nbytes = piece.position + row * row_bytes, part.sizes[dim] * row_bytes
        yield from _split_for_windows(
            Piece(piece.tensor_index, part, piece.dtype, part.sizes, position, nbytes)
        )


def _group_into_windows(pieces: list[Piece], frames: dict[int, bytes]) -> Iterator[list[Piece]]:
    """Groups pieces that have nothing but frames between them, as many as a window holds."""
    window: list[Piece] = []
    for piece in pieces:
        if window:
            frame = frames.get(window[-1].end)
            adjacent = frame is not None and window[-1].end + len(frame) == piece.position
            if not adjacent or piece.end - window[0].position > WINDOW_BYTES - ALIGNMENT:
                yield window
                window = []
        window.append(piece)
    if window:
        yield window
