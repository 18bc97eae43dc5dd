"""Reads through a buffer: part of a piece, a strided target, or a target on a device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from flashckpt.restore.targets import Read
from flashckpt.state.boxes import Box
from flashckpt_proto.formats.index import BLOCK_BYTES, LEAD, NBYTES, PAYLOAD

_SLAB_BYTES = 8 << 20
_BUFFER_BYTES = _SLAB_BYTES + 2 * BLOCK_BYTES


def slabs(read: Read) -> Iterator[Read]:
    """The read in parts that each fit the buffer."""
    start, end, _ = _extent(read)
    if end - start <= _SLAB_BYTES:
        yield read
        return
    dim = read.box.first_split()
    rows = read.box.sizes[dim]
    row_bytes = math.prod(read.piece.box.sizes[dim + 1 :]) * read.target.element_size()
    step = max(1, _SLAB_BYTES // row_bytes)
    for row in range(0, rows, step):
        length = min(step, rows - row)
        target = read.target.detach().narrow(dim, row, length)
        yield from slabs(Read(read.piece, read.box.narrow(dim, row, length), target))


def _extent(read: Read) -> tuple[int, int, list[int]]:
    """The bytes of the payload from the box's first element to its last, and the payload's strides."""
    sizes, item = read.piece.box.sizes, read.target.element_size()
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    inner: Box = read.box.within(read.piece.box)
    first = sum(offset * stride for offset, stride in zip(inner.offsets, strides))
    last = first + sum((size - 1) * stride for size, stride in zip(inner.sizes, strides))
    return first * item, (last + 1) * item, strides


@dataclass
class _Buffer:
    bytes: torch.Tensor
    busy_until: Any = None  # the event after its last copy to a device


class Staging:
    """One thread's buffers. With a device there are two, so that one fills while the other is sent."""

    def __init__(self, training_streams: dict[torch.device, torch.Stream]) -> None:
        self._training_streams = training_streams
        self._streams: dict[torch.device, torch.Stream] = {}
        self._buffers: list[_Buffer] = []

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def copy(self, read: Read) -> None:
        target = read.target
        if target.is_cpu:
            target.copy_(self._fetch(read, self._next_buffer()))
            return
        with self._stream(target.device) as stream:
            buffer = self._next_buffer()
            target.copy_(self._fetch(read, buffer), non_blocking=True)
            buffer.busy_until = stream.record_event()

    def _fetch(self, read: Read, buffer: _Buffer) -> torch.Tensor:
        part, columns = read.piece.part, read.piece.columns
        start, end, strides = _extent(read)
        base = start // BLOCK_BYTES * BLOCK_BYTES
        view = buffer.bytes.numpy().data[: columns[NBYTES] - base]
        blocks = [view[at : at + BLOCK_BYTES] for at in range(0, end - base, BLOCK_BYTES)]
        offset, span = columns[PAYLOAD] + base, part.first_spans[read.piece.row] + 1 + base // BLOCK_BYTES
        if not base:  # the frame comes with the first block, so that damage to it shows
            blocks.insert(0, memoryview(bytearray(offset - columns[LEAD])))
            offset, span = columns[LEAD], span - 1
        part.read(offset, blocks, part.checksums[span : span + len(blocks)])
        return (
            buffer.bytes[start - base : end - base]
            .view(read.target.dtype)
            .as_strided(read.box.sizes, strides)
        )

    def _next_buffer(self) -> _Buffer:
        if len(self._buffers) < (2 if self._streams else 1):
            pinned = bool(self._training_streams)
            if pinned:  # pinning needs a context, and must not make one on another rank's device
                torch.accelerator.set_device_index(next(iter(self._streams or self._training_streams)))
            self._buffers.append(
                _Buffer(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned))
            )
        else:
            self._buffers.append(self._buffers.pop(0))
        if self._buffers[-1].busy_until is not None:
            self._buffers[-1].busy_until.synchronize()
        return self._buffers[-1]

    def _stream(self, device: torch.device) -> torch.Stream:
        if device not in self._streams:
            self._streams[device] = torch.Stream(device)
            self._streams[device].wait_stream(self._training_streams[device])
        return self._streams[device]
