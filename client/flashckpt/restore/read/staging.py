"""Reads through a buffer: part of a piece, a strided target, or a target on a device.

Transfers run on the caller's own stream, so they follow whatever it has done to the targets. Threads fill
pinned buffers while earlier ones are being sent.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from flashckpt import devices
from flashckpt.restore.match.targets import Read
from flashckpt.restore.read.batches import Batch
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.formats.index import BLOCK_BYTES, LEAD, NBYTES, PAYLOAD

_BUFFER_BYTES = 8 << 20  # torch rounds pinned memory up to a power of two
_SLAB_BYTES = _BUFFER_BYTES - 2 * BLOCK_BYTES
BATCH_BYTES = _BUFFER_BYTES - BLOCK_BYTES
_BUFFERS = 4  # of all threads together, at least
_SCATTERED = 8  # pieces in a batch, from which on one transfer and one kernel beat a transfer for each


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


class Inlet:
    """The way into one device: the caller's stream, and a buffer there to scatter small pieces from."""

    def __init__(self, device: torch.device) -> None:
        self.stream = devices.current_stream(device)
        self._device = device
        self._buffer: torch.Tensor | None = None
        self._turn = threading.Lock()

    def send(self, host: torch.Tensor, extents: list[slice], targets: list[torch.Tensor]) -> None:
        if len(targets) < _SCATTERED:
            devices.copy_all(targets, [host[extent] for extent in extents])
            return
        with self._turn:  # the stream keeps the order of these two, and so the buffer's users apart
            if self._buffer is None:
                self._buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=self._device)
            self._buffer[: len(host)].copy_(host, non_blocking=True)
            devices.copy_all(targets, [self._buffer[extent] for extent in extents])


@dataclass
class _Buffer:
    bytes: torch.Tensor
    busy_until: torch.Event | None = None  # the event after its last copy to a device


class Staging:
    """The buffers of one of so many threads."""

    def __init__(self, inlets: dict[torch.device, Inlet], threads: int) -> None:
        self._inlets = inlets
        self._count = -(-_BUFFERS // max(1, threads)) if inlets else 1
        self._buffers: list[_Buffer] = []

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, *_: object) -> None:
        for inlet in self._inlets.values():
            inlet.stream.synchronize()

    def copy(self, read: Read) -> None:
        buffer = self._next_buffer()
        source = self._fetch(read, buffer)
        if device := devices.accelerator_of(read.target):
            with devices.using(self._inlets[device].stream):
                read.target.copy_(source, non_blocking=True)
                buffer.busy_until = self._inlets[device].stream.record_event()
        else:
            read.target.copy_(source)

    def send(self, batch: Batch, device: torch.device) -> None:
        """Whole pieces for contiguous tensors on a device, as bytes."""
        buffer, inlet = self._next_buffer(), self._inlets[device]
        view, bounds = buffer.bytes.numpy().data, [0, *accumulate(batch.lengths)]
        batch.fill([view[start:end] for start, end in pairwise(bounds)])
        extents, targets = [], []
        for piece, _, target in batch.reads:
            columns = piece.columns
            payload = columns[PAYLOAD] - batch.offset
            start, end = max(payload, 0), min(payload + columns[NBYTES], bounds[-1])
            if start < end:  # else only its frame is in this batch
                extents.append(slice(start, end))
                flat = target.as_strided((target.numel(),), (1,)).view(torch.uint8)
                targets.append(flat[start - payload : end - payload])
        with devices.using(inlet.stream):
            inlet.send(buffer.bytes[: bounds[-1]], extents, targets)
            buffer.busy_until = inlet.stream.record_event()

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
        if len(self._buffers) == self._count:
            self._buffers.append(self._buffers.pop(0))
        elif self._inlets:
            self._buffers.append(_Buffer(devices.pinned_bytes(_BUFFER_BYTES)))
        else:
            self._buffers.append(_Buffer(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu")))
        if event := self._buffers[-1].busy_until:
            event.synchronize()
        return self._buffers[-1]
