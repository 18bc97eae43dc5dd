"""Copies from an accelerator into a slot.

A large contiguous piece is one transfer. The others are first gathered in a buffer on the device that mirrors
a window of the slot. That saves a transfer for each small piece, and bounds the memory for a strided one.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from flashckpt import devices
from flashckpt.save.planner.layout import Layout, Piece
from flashckpt.save.staging.mappings import Mapping
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.formats.frames import ALIGNMENT

WINDOW_BYTES = 16 << 20


class CopyStream:
    """One device's side stream, and its buffer. Windows take turns in that, in the stream's order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = devices.new_stream(device)

    @cached_property
    def buffer(self) -> torch.Tensor:
        with devices.using(self.stream):
            return torch.empty(WINDOW_BYTES, dtype=torch.uint8, device=self.device)

    def follow(self) -> None:
        """The lane waits for the calling thread's work so far."""
        self.stream.wait_stream(devices.current_stream(self.device))

    def lead(self) -> None:
        """The calling thread's later work waits for the lane."""
        devices.current_stream(self.device).wait_stream(self.stream)


class DeviceCopy:
    """Some pieces of one device, in the slot's order."""

    def __init__(self, pieces: list[Piece], layout: Layout, mapping: Mapping, lane: CopyStream) -> None:
        self.lane = lane
        self._direct: list[Piece] = []
        gathered: list[Piece] = []
        for piece in pieces:
            if piece.nbytes >= devices.GATHERED_BYTES and layout.is_raw(piece):
                self._direct.append(piece)
            else:
                gathered += _slabs(piece)
        self._targets = [piece.within(mapping.bytes) for piece in self._direct]
        frames = dict(layout.frames)
        groups = list(_neighbours(gathered, frames))
        self._windows = [_Window(group, layout, mapping, lane) for group in groups]
        self._slot = mapping.view
        self._covered = [(piece.end, frames[piece.end]) for group in groups for piece in group[:-1]]

    def enqueue(self, sources: Sequence[torch.Tensor]) -> None:
        with devices.using(self.lane.stream), torch.inference_mode():
            devices.copy_all(self._targets, [piece.of(sources) for piece in self._direct])
            for window in self._windows:
                window.enqueue(sources)

    def rewrite_frames(self) -> None:
        """Once the transfers have ended, lays the frames again that the windows have covered."""
        slot = self._slot
        for position, frame in self._covered:
            slot[position : position + len(frame)] = frame


class _Window:
    def __init__(self, pieces: list[Piece], layout: Layout, mapping: Mapping, lane: CopyStream) -> None:
        start, end = pieces[0].position, pieces[-1].end
        base = start - start % ALIGNMENT
        self._host, self._device = mapping.bytes[start:end], lane.buffer[start - base : end - base]
        alike: dict[tuple[torch.dtype, bool], list[Piece]] = {}
        for piece in pieces:  # one odd tensor would cost all the others of its call their shared kernel
            alike.setdefault((piece.dtype, layout.contiguous[piece.tensor_index]), []).append(piece)
        self._groups = [
            (group, devices.as_carrier([piece.within(lane.buffer, base) for piece in group]))
            for group in alike.values()
        ]

    def enqueue(self, sources: Sequence[torch.Tensor]) -> None:
        for pieces, targets in self._groups:
            devices.copy_all(targets, devices.as_carrier([piece.of(sources) for piece in pieces]))
        self._host.copy_(self._device, non_blocking=True)


def _slabs(piece: Piece) -> Iterator[Piece]:
    """The piece in parts that each fit a window."""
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
        yield from _slabs(Piece(piece.tensor_index, part, piece.dtype, part.sizes, position, nbytes))


def _neighbours(pieces: list[Piece], frames: dict[int, bytes]) -> Iterator[list[Piece]]:
    """Pieces with nothing but frames between them, as many as a window holds."""
    group: list[Piece] = []
    for piece in pieces:
        if group:
            frame = frames.get(group[-1].end)
            adjacent = frame is not None and group[-1].end + len(frame) == piece.position
            if not adjacent or piece.end - group[0].position > WINDOW_BYTES - ALIGNMENT:
                yield group
                group = []
        group.append(piece)
    if group:
        yield group
