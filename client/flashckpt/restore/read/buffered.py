"""Reads through a buffer: part of a piece, a strided target, or a target on a device.

Transfers run on the caller's own stream, so they follow whatever it has done to the targets. Threads fill
pinned buffers while earlier ones are being sent.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from flashckpt import devices
from flashckpt.restore.match.targets import Read
from flashckpt.restore.read.batches import Batch
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.tensors import address_space
from flashckpt_proto.formats.index import BLOCK_BYTES, LEAD, NBYTES, PAYLOAD

_BUFFER_BYTES = 8 << 20  # torch rounds pinned memory up to a power of two
_SLAB_BYTES = _BUFFER_BYTES - 2 * BLOCK_BYTES
BATCH_BYTES = _BUFFER_BYTES - BLOCK_BYTES
_BUFFERS = 4  # of all threads together, at least
_SCATTERED = 8  # pieces in a batch, from which on one transfer and one kernel beat a transfer for each


def slabs(read: Read) -> Iterator[Read]:
    """Splits a read into parts that each fit a buffer."""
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
    """Returns the payload's bytes from the box's first element to its last, and the payload's strides."""
    sizes, item = read.piece.box.sizes, read.target.element_size()
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    inner: Box = read.box.within(read.piece.box)
    first = sum(offset * stride for offset, stride in zip(inner.offsets, strides))
    last = first + sum((size - 1) * stride for size, stride in zip(inner.sizes, strides))
    return first * item, (last + 1) * item, strides


def _read_blocks(read: Read, base: int, blocks: list[memoryview]) -> None:
    """Reads and verifies the blocks of a payload from its byte `base` on."""
    part, columns = read.piece.part, read.piece.columns
    offset, span = columns[PAYLOAD] + base, part.first_spans[read.piece.row] + 1 + base // BLOCK_BYTES
    if not base:  # the frame comes with the first block, so that damage to it shows
        blocks = [memoryview(bytearray(offset - columns[LEAD])), *blocks]
        offset, span = columns[LEAD], span - 1
    part.read(offset, blocks, part.checksums[span : span + len(blocks)])


class DeviceInput:
    """The way into one device: the caller's stream, and a buffer there to scatter small pieces from."""

    def __init__(self, device: torch.device, waiter: devices.Waiter) -> None:
        self.device, self.stream, self._waiter = device, devices.current_stream(device), waiter
        self._scatter_buffer: torch.Tensor | None = None
        self._lock = threading.Lock()

    def send(self, host: torch.Tensor, extents: list[slice], targets: list[torch.Tensor]) -> None:
        """Queues the copies of these ranges of a page-locked buffer to their targets."""
        if len(targets) < _SCATTERED:
            devices.copy_all(targets, [host[extent] for extent in extents])
            return
        with self._lock:  # the stream keeps the order of these two, and so the buffer's users apart
            if self._scatter_buffer is None:
                self._scatter_buffer = devices.empty(_BUFFER_BYTES, torch.uint8, self.device)
            devices.copy_all([self._scatter_buffer[: len(host)]], [host])
            devices.copy_all(targets, [self._scatter_buffer[extent] for extent in extents])

    def finish_with(self, buffer: "_Buffer") -> None:
        """Waits until the transfers out of a buffer have run, and destroys their event on this device."""
        with devices.using(self.stream):
            try:
                self._waiter.until(buffer.is_free)
            finally:
                buffer.busy_until = buffer.sent_to = None


@dataclass
class _Buffer:
    """A host buffer that is filled from a source. It is busy until its last transfer to a device has run."""

    bytes: torch.Tensor
    sent_to: DeviceInput | None = None
    busy_until: torch.Event | None = None  # it follows the buffer's last transfer in that device's stream

    def is_free(self) -> bool:
        return self.busy_until is None or self.busy_until.query()

    def note_transfer(self, device_input: DeviceInput) -> None:
        self.sent_to, self.busy_until = device_input, device_input.stream.record_event()

    def wait(self) -> None:
        if self.sent_to:
            self.sent_to.finish_with(self)


class BufferedReader:
    """The buffers of one of `threads` reading threads. Leaving it waits for their transfers."""

    def __init__(self, inputs: dict[torch.device, DeviceInput], threads: int) -> None:
        self._inputs = inputs
        self._count = -(-_BUFFERS // max(1, threads)) if inputs else 1
        self._buffers: list[_Buffer] = []

    def __enter__(self) -> "BufferedReader":
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:  # so that each event is destroyed, even if one wait raises
            for buffer in self._buffers:
                stack.callback(buffer.wait)

    def copy(self, read: Read) -> None:
        """Reads a box that fits one buffer into any target."""
        start, end, _ = _extent(read)
        target = read.target
        is_raw = target.is_contiguous() and not (target.is_conj() or target.is_neg())
        if is_raw and end - start == target.nbytes and not devices.accelerator_of(target):
            return self._read_rows(read, start, end)
        buffer = self._next_buffer()
        source = self._fetch(read, buffer)
        if device := devices.accelerator_of(read.target):
            with devices.using(self._inputs[device].stream):
                if read.target.is_conj() or read.target.is_neg():  # the fused copy refuses such a view
                    read.target.copy_(source, non_blocking=True)
                else:
                    devices.copy_all([read.target], [source])
                buffer.note_transfer(self._inputs[device])
        else:
            read.target.copy_(source)

    def send(self, batch: Batch, reads: list[Read], device: torch.device) -> None:
        """Reads a batch of these `reads`, which are of whole pieces, into contiguous tensors on a device."""
        buffer, device_input = self._next_buffer(), self._inputs[device]
        view, bounds = buffer.bytes.numpy().data, [0, *accumulate(batch.lengths)]
        batch.fill([view[start:end] for start, end in pairwise(bounds)])
        extents, targets = [], []
        for piece, _, target in map(reads.__getitem__, batch.pieces.tolist()):
            columns = piece.columns
            payload = columns[PAYLOAD] - batch.offset
            start, end = max(payload, 0), min(payload + columns[NBYTES], bounds[-1])
            if start < end:  # else only its frame is in this batch
                extents.append(slice(start, end))
                flat = target.as_strided((target.numel(),), (1,)).view(torch.uint8)
                targets.append(flat[start - payload : end - payload])
        with devices.using(device_input.stream):
            device_input.send(buffer.bytes[: bounds[-1]], extents, targets)
            buffer.note_transfer(device_input)

    def _read_rows(self, read: Read, start: int, end: int) -> None:
        """Reads one range of a payload straight into its target.

        Only a block that it cuts needs the buffer.
        """
        part, columns = read.piece.part, read.piece.columns
        target = address_space()[read.target.data_ptr() :][: end - start]
        if not part.verifies(read.piece.row):
            return part.read(columns[PAYLOAD] + start, [target], [])
        base, spare = start // BLOCK_BYTES * BLOCK_BYTES, self._next_buffer().bytes.numpy().data
        blocks, cut = [], list[tuple[int, memoryview]]()
        for at in range(base, end, BLOCK_BYTES):
            stop = min(at + BLOCK_BYTES, columns[NBYTES])
            if start <= at and stop <= end:
                blocks.append(target[at - start : stop - start])
            else:
                blocks.append(spare[len(cut) * BLOCK_BYTES :][: stop - at])
                cut.append((at, blocks[-1]))
        _read_blocks(read, base, blocks)
        for at, block in cut:
            low, high = max(at, start), min(at + len(block), end)
            target[low - start : high - start] = block[low - at : high - at]

    def _fetch(self, read: Read, buffer: _Buffer) -> torch.Tensor:
        """Reads the blocks that a box touches into the buffer, and returns the box as a view of that."""
        start, end, strides = _extent(read)
        base = start // BLOCK_BYTES * BLOCK_BYTES
        view = buffer.bytes.numpy().data[: read.piece.columns[NBYTES] - base]
        _read_blocks(read, base, [view[at : at + BLOCK_BYTES] for at in range(0, end - base, BLOCK_BYTES)])
        return (
            buffer.bytes[start - base : end - base]
            .view(read.target.dtype)
            .as_strided(read.box.sizes, strides)
        )

    def _next_buffer(self) -> _Buffer:
        """Returns a new buffer, or once there are enough the oldest, when its transfers have run."""
        if len(self._buffers) == self._count:
            self._buffers.append(self._buffers.pop(0))
        elif self._inputs:
            self._buffers.append(_Buffer(devices.page_locked_bytes(_BUFFER_BYTES)))
        else:
            self._buffers.append(_Buffer(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu")))
        self._buffers[-1].wait()
        return self._buffers[-1]
