"""Copies a snapshot's tensors into a slot, from the CPU and from any accelerators."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from flashckpt import devices
from flashckpt.save.planner.layout import Layout, Piece
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.staging.device_copy import CopyStream, DeviceCopy
from flashckpt.save.staging.host_copy import HostCopy, HostThreads, extents_written_to_file
from flashckpt.save.staging.mappings import Mapping


class CopyWorkers:
    """The threads and the device streams that one Checkpointer's copies run on."""

    def __init__(self, threads: int, waiter: devices.Waiter) -> None:
        self.threads = HostThreads(threads)
        self._waiter = waiter
        self._streams: dict[torch.device, CopyStream] = {}

    def stream(self, device: torch.device) -> CopyStream:
        if device not in self._streams:
            self._streams[device] = CopyStream(device, self._waiter)
        return self._streams[device]

    def drain(self) -> None:
        """Waits until nothing writes to a slot any more. Raises DeadlineError if a device is hung."""
        self.threads.wait()  # a copy that failed has failed its own save already
        for stream in self._streams.values():
            stream.drain()

    def restore_callers_streams(self) -> None:
        """Undoes a switch to a side stream that an interrupt has left in force."""
        for stream in self._streams.values():
            if stream.callers and devices.current_stream(stream.device) == stream.stream:
                torch.accelerator.set_stream(stream.callers)

    def close(self) -> None:
        self._streams = {}


class SlotCopy:
    """Copies the tensors of one layout into one slot. It is kept, and run again for each save.

    The tensors whose numbers are in `deferred` are copied by the pass `later`, beside the training, and all
    others by the pass `now`. The constructor writes the layout's frames, so the slot must be reserved.
    """

    def __init__(
        self, layout: Layout, mapping: Mapping, workers: CopyWorkers, deferred: frozenset[int]
    ) -> None:
        self._layout, self._deferred = layout, deferred
        if not mapping.populated:
            mapping.populate_around(extents_written_to_file(layout))
        for position, frame in layout.frames:
            mapping.view[position : position + len(frame)] = frame
        now = [piece for piece in layout.pieces if piece.tensor_index not in deferred]
        later = [piece for piece in layout.pieces if piece.tensor_index in deferred]
        self.now = CopyPass(now, layout, mapping, workers, beside_training=False)
        self.later = CopyPass(later, layout, mapping, workers, beside_training=True)
        self.streams = [workers.stream(device) for device in set(layout.accelerators) if device]

    def fits(self, layout: Layout, deferred: frozenset[int]) -> bool:
        return layout is self._layout and (deferred is self._deferred or deferred == self._deferred)

    @contextmanager
    def in_side_streams(self) -> Iterator[None]:
        """Sends the calling thread's work on each device to the stream of the copies, in order with them."""
        with ExitStack() as stack:
            for stream in self.streams:
                stack.enter_context(devices.using(stream.stream))
            yield

    def begin(self, snapshot: Snapshot) -> None:
        """Runs the pass `now`. Afterwards the caller and its streams may change all but deferred tensors."""
        for stream in self.streams:
            stream.wait_for_caller()
        self.now.run(snapshot)
        for device_copy in self.now.device_copies:
            device_copy.stream.hold_caller()

    def rewrite_frames(self) -> None:
        """Repairs the frames that transfers from a device have overwritten. Those must have ended."""
        for device_copy in (*self.now.device_copies, *self.later.device_copies):
            device_copy.rewrite_frames()


class CopyPass:
    """Copies a set of pieces, each from the CPU or the device that it is on."""

    def __init__(
        self,
        pieces: list[Piece],
        layout: Layout,
        mapping: Mapping,
        workers: CopyWorkers,
        *,
        beside_training: bool,
    ) -> None:
        by_device: dict[torch.device | None, list[Piece]] = {None: []}
        for piece in pieces:
            by_device.setdefault(layout.accelerators[piece.tensor_index], []).append(piece)
        self._host_copy = HostCopy(
            by_device[None], layout, mapping, workers.threads, beside_training=beside_training
        )
        self.device_copies = [
            DeviceCopy(on_device, layout, mapping, workers.stream(device), beside_training=beside_training)
            for device, on_device in by_device.items()
            if device is not None
        ]

    def run(self, snapshot: Snapshot) -> None:
        """Returns once the CPU's pieces are in the slot, and the devices' are queued in their streams."""
        for device_copy in self.device_copies:
            device_copy.enqueue(snapshot.tensors)
        self._host_copy.run(snapshot)
