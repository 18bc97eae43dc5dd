"""One save, from the call to the seal: snapshot, layout, reserve, copy, seal.

A rank reserves a slot only after it has sealed or given up the last, so its seals are in order.
"""

import ctypes
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from flashckpt import collector
from flashckpt.options import MEMORY, StorageType, copy_threads
from flashckpt.run.membership import Membership
from flashckpt.save.arrange.layout import Layout
from flashckpt.save.arrange.outline import Outline, with_room
from flashckpt.save.arrange.sharing import Seat
from flashckpt.save.arrange.snapshot import Snapshot
from flashckpt.save.copy import pinning
from flashckpt.save.copy.deferring import Deferral, Witness, stepped
from flashckpt.save.copy.mappings import Mapping, Mappings
from flashckpt.save.copy.overlap import Flight, Overlap
from flashckpt.save.copy.passes import Copy, Engines
from flashckpt.save.copy.warming import Warmer, growth
from flashckpt.save.follow.handle import SaveHandle
from flashckpt.save.follow.tracker import Tracker
from flashckpt_proto.errors import CheckpointError, SlotLostError
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.slot import HEADER_BYTES
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

_TRIES = 3


class Saver:
    def __init__(
        self, member: Membership, tracker: Tracker, replicated: str, *, allow_pickle: bool, overlap: bool
    ) -> None:
        self._member, self._tracker = member, tracker
        self._replicated, self._allow_pickle = replicated, allow_pickle
        self._seat = Seat(member.group.rank, member.group.members, member.node_of)
        self._engines = Engines(copy_threads(len(member.trainer.node_ranks)))
        self._overlap = Overlap(member.timeout) if overlap else None
        self._mappings = Mappings()
        self._warmer = Warmer(member, self._mappings)
        self._layout: Layout | None = None
        self._deferral: Deferral | None = None
        self._copies: weakref.WeakKeyDictionary[Mapping, Copy] = weakref.WeakKeyDictionary()

    @collector.paused()
    def prepare(self, state: Any) -> None:
        outline = self._outline(state, self._new_seal(0, 0, MEMORY, ""))
        self._watch(outline)
        self._warmer.start(outline.capacity + growth(outline), outline.layout.accelerator)

    def prepare_for(self, restored: Index, device: torch.device | None) -> None:
        """The next save will be much like the one that was restored."""
        seal = restored.seal
        needed = seal.origin + seal.size + len(restored.data)
        self._warmer.start(with_room(needed, seal.size - seal.values_offset), device)

    @collector.paused()
    def save(
        self, state: Any, sequence: int, step: int, storage: StorageType, folder: str = ""
    ) -> SaveHandle:
        started, seal = time.monotonic(), self._new_seal(sequence, step, storage, folder)
        with self._abandoning(seal):
            self.land()
            self._engines.join()  # an interrupted call may have left its threads copying
            outline = self._outline(state, seal)
            witness = self._watch(outline)
            mapping = self._reserve(outline)
            copy = self._copy(outline.layout, mapping, witness.deferred if witness else frozenset())
            copy.begin(outline.snapshot)
            if not witness:
                self._engines.drain()
                copy.mend()
                outline.write_tail(mapping.view)
        if witness:
            return self._take_off(outline, mapping, copy, witness, started)
        progress = self._seal(outline, mapping, time.monotonic() - started)
        return self._tracker.follow(SaveId.of(seal), step, storage, progress)

    def land(self) -> None:
        """Waits until an overlapped save has been sealed or given up."""
        if self._overlap:
            self._overlap.land()

    def wait(self) -> None:
        """For all that goes on in the background."""
        self.land()
        self._warmer.wait()

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()
        self._warmer.close()
        self._copies.clear()
        self._engines.close()
        self._mappings.close()
        self._layout = self._deferral = None

    def _new_seal(self, sequence: int, step: int, storage: StorageType, folder: str) -> pb.Seal:
        trainer = self._member.trainer
        return pb.Seal(
            run_id=trainer.run.id,
            attempt=trainer.attempt,
            sequence=sequence,
            step=step,
            storage=storage.name,
            rank=trainer.rank,
            world_size=self._member.group.size,
            node_ranks=trainer.node_ranks,
            replicas=len(trainer.peering.holders),
            time=time.time(),
            folder=folder,
        )

    @torch.no_grad()
    def _outline(self, state: Any, seal: pb.Seal) -> Outline:
        snapshot = Snapshot(state, allow_pickle=self._allow_pickle)
        if self._layout is None or not self._layout.fits(snapshot):
            self._layout = Layout(snapshot, self._seat, self._replicated)
        return Outline(snapshot, self._layout, seal, allow_pickle=self._allow_pickle)

    @torch.no_grad()
    def _watch(self, outline: Outline) -> Witness | None:
        """None if nothing is to be gained by finishing this save in the background."""
        if self._overlap is None:
            return None
        snapshot, layout, owners = outline.snapshot, outline.layout, stepped(outline.snapshot)
        if self._deferral is None or not self._deferral.fits(snapshot, layout, owners):
            self._deferral = Deferral(snapshot, layout, owners)
        if self._deferral.sources:
            self._overlap.hook()
        return (
            Witness(snapshot, self._deferral, owners)
            if self._deferral.sources or layout.accelerator
            else None
        )

    def _reserve(self, outline: Outline) -> Mapping:
        device = outline.layout.accelerator
        request = pb.ReserveRequest(
            trainer=self._member.reference,
            sequence=outline.seal.sequence,
            needed=outline.needed,
            capacity=outline.capacity,
            near_cpus=pinning.near_cpus(device),
        )
        for _ in range(_TRIES - 1):
            with suppress(SlotLostError):
                return self._mappings.ready(self._member.call("Reserve", request), device)
        return self._mappings.ready(self._member.call("Reserve", request), device)

    def _copy(self, layout: Layout, mapping: Mapping, deferred: frozenset[int]) -> Copy:
        copy = self._copies.get(mapping)
        if copy is None or copy.layout is not layout or copy.deferred != deferred:
            self._copies.pop(mapping, None)  # its frames are about to be overwritten
            copy = self._copies[mapping] = Copy(layout, mapping, self._engines, deferred)
        return copy

    def _take_off(
        self, outline: Outline, mapping: Mapping, copy: Copy, witness: Witness, started: float
    ) -> SaveHandle:
        assert self._overlap is not None
        seal, flight = outline.seal, Flight(outline.seal.step, witness, mapping.view, self._member.timeout)
        handle = self._tracker.outcomes.open(seal.sequence, seal.step, StorageType(seal.storage))
        handle._wait_captured = flight.wait_captured
        copy.later.share(outline.snapshot)
        stall = time.monotonic() - started
        self._overlap.start(flight, partial(self._fly, flight, outline, mapping, copy, handle, stall))
        return handle

    def _fly(
        self, flight: Flight, outline: Outline, mapping: Mapping, copy: Copy, handle: SaveHandle, stall: float
    ) -> None:
        try:
            with self._abandoning(outline.seal):
                flight.fly(copy, outline.snapshot, self._engines)
                outline.write_tail(mapping.view)
            progress = self._seal(outline, mapping, stall)
            self._tracker.follow(SaveId.of(outline.seal), handle.step, handle.storage, progress, handle)
        except Exception as error:
            kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
            failure = kind(f"The save of step {handle.step} failed. {error}")
            failure.__cause__ = None if isinstance(error, CheckpointError) else error
            self._tracker.outcomes.resolve(handle, failure)

    def _seal(self, outline: Outline, mapping: Mapping, stall: float) -> pb.Progress:
        """Any other failure abandons nothing: a seal that got through may have completed the save."""
        tries = 0
        while True:
            request = pb.SealRequest(
                trainer=self._member.reference, slot=mapping.file, seal=outline.seal, stall=stall
            )
            try:
                progress: pb.Progress = self._member.call("Seal", request)
                break
            except SlotLostError:
                with self._abandoning(outline.seal):
                    if (tries := tries + 1) == _TRIES:
                        raise
                    mapping = self._move(outline, mapping)
        if outline.needed > self._warmer.capacity:
            self._warmer.start(outline.capacity, outline.layout.accelerator)
        return progress

    def _move(self, outline: Outline, lost: Mapping) -> Mapping:
        """The state may have changed by now, but our mapping of the lost slot still holds the save."""
        mapping = self._reserve(outline)
        self._copies.pop(mapping, None)
        if mapping.file.path != lost.file.path:
            length = outline.needed - HEADER_BYTES
            ctypes.memmove(mapping.address + HEADER_BYTES, lost.address + HEADER_BYTES, length)
        return mapping

    @contextmanager
    def _abandoning(self, seal: pb.Seal) -> Iterator[None]:
        """Tells the other ranks of a failure at once, so that they do not wait for this one."""
        try:
            yield
        except BaseException as error:
            save, cause = SaveId.of(seal), str(error) or type(error).__name__
            reason = f"Rank {self._seat.rank} could not save: {cause}".encode(errors="replace")[:2000]
            request = pb.ConfirmRequest(
                run_key=self._member.reference.run_key,
                save=save.message(),
                error=reason.decode(errors="ignore"),
            )
            with suppress(CheckpointError):
                self._member.link.call("Confirm", request, 0)
            self._tracker.abandon(save, error)
            raise
