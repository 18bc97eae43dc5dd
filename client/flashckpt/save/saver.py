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

from flashckpt import gc_pause
from flashckpt.options import MEMORY, StorageType, copy_threads
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.completion.tracker import Tracker
from flashckpt.save.planner.layout import Layout
from flashckpt.save.planner.partitioner import RankTopology
from flashckpt.save.planner.save_plan import SavePlan, with_room
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.staging import pinning
from flashckpt.save.staging.deferral import Deferral, MutationDetector, stepped
from flashckpt.save.staging.mappings import Mapping, Mappings
from flashckpt.save.staging.overlap import AsyncCopy, Overlap
from flashckpt.save.staging.preallocation import SlotPreallocator, growth
from flashckpt.save.staging.slot_copy import CopyWorkers, SlotCopy
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError, SlotLostError
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.slot import HEADER_BYTES
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

_TRIES = 3


class Saver:
    def __init__(
        self, session: RunSession, tracker: Tracker, replicated: str, *, allow_pickle: bool, overlap: bool
    ) -> None:
        self._session, self._tracker = session, tracker
        self._replicated, self._allow_pickle = replicated, allow_pickle
        self._topology = RankTopology(session.group.rank, session.group.members, session.node_of)
        self._workers = CopyWorkers(copy_threads(len(session.trainer.node_ranks)))
        self._overlap = Overlap(session.timeout) if overlap else None
        self._mappings = Mappings()
        self._warmer = SlotPreallocator(session, self._mappings)
        self._layout: Layout | None = None
        self._deferral: Deferral | None = None
        self._copies: weakref.WeakKeyDictionary[Mapping, SlotCopy] = weakref.WeakKeyDictionary()

    @gc_pause.paused()
    def prepare(self, state: Any) -> None:
        plan = self._plan(state, self._new_seal(0, 0, MEMORY, ""))
        self._watch(plan)
        self._warmer.start(plan.capacity + growth(plan), plan.layout.accelerator)

    def prepare_for(self, restored: Index, device: torch.device | None) -> None:
        """The next save will be much like the one that was restored."""
        seal = restored.seal
        needed = seal.origin + seal.size + len(restored.data)
        self._warmer.start(with_room(needed, seal.size - seal.values_offset), device)

    @gc_pause.paused()
    def save(
        self, state: Any, sequence: int, step: int, storage: StorageType, folder: str = ""
    ) -> SaveHandle:
        started, seal = time.monotonic(), self._new_seal(sequence, step, storage, folder)
        with self._abandoning(seal):
            self.wait_sealed()
            self._workers.join()  # an interrupted call may have left its threads copying
            plan = self._plan(state, seal)
            detector = self._watch(plan)
            mapping = self._reserve(plan)
            copy = self._copy(plan.layout, mapping, detector.deferred if detector else frozenset())
            copy.begin(plan.snapshot)
            if not detector:
                self._workers.drain()
                copy.rewrite_frames()
                plan.write_tail(mapping.view)
        if detector:
            return self._take_off(plan, mapping, copy, detector, started)
        progress = self._seal(plan, mapping, time.monotonic() - started)
        return self._tracker.follow(SaveId.of(seal), step, storage, progress)

    def wait_sealed(self) -> None:
        """Waits until an overlapped save has been sealed or given up."""
        if self._overlap:
            self._overlap.wait_sealed()

    def wait(self) -> None:
        """For all that goes on in the background."""
        self.wait_sealed()
        self._warmer.wait()

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()
        self._warmer.close()
        self._copies.clear()
        self._workers.close()
        self._mappings.close()
        self._layout = self._deferral = None

    def _new_seal(self, sequence: int, step: int, storage: StorageType, folder: str) -> pb.Seal:
        trainer = self._session.trainer
        return pb.Seal(
            run_id=trainer.run.id,
            attempt=trainer.attempt,
            sequence=sequence,
            step=step,
            storage=storage.name,
            rank=trainer.rank,
            world_size=self._session.group.size,
            node_ranks=trainer.node_ranks,
            replicas=len(trainer.peering.holders),
            time=time.time(),
            folder=folder,
        )

    @torch.no_grad()
    def _plan(self, state: Any, seal: pb.Seal) -> SavePlan:
        snapshot = Snapshot(state, allow_pickle=self._allow_pickle)
        if self._layout is None or not self._layout.fits(snapshot):
            self._layout = Layout(snapshot, self._topology, self._replicated)
        return SavePlan(snapshot, self._layout, seal, allow_pickle=self._allow_pickle)

    @torch.no_grad()
    def _watch(self, plan: SavePlan) -> MutationDetector | None:
        """None if nothing is to be gained by finishing this save in the background."""
        if self._overlap is None:
            return None
        snapshot, layout, owners = plan.snapshot, plan.layout, stepped(plan.snapshot)
        if self._deferral is None or not self._deferral.fits(snapshot, layout, owners):
            self._deferral = Deferral(snapshot, layout, owners)
        if self._deferral.sources:
            self._overlap.hook()
        return (
            MutationDetector(snapshot, self._deferral, owners)
            if self._deferral.sources or layout.accelerator
            else None
        )

    def _reserve(self, plan: SavePlan) -> Mapping:
        device = plan.layout.accelerator
        request = pb.ReserveRequest(
            trainer=self._session.reference,
            sequence=plan.seal.sequence,
            needed=plan.needed,
            capacity=plan.capacity,
            near_cpus=pinning.near_cpus(device),
        )
        for _ in range(_TRIES - 1):
            with suppress(SlotLostError):
                return self._mappings.ready(self._session.agent.reserve(request), device)
        return self._mappings.ready(self._session.agent.reserve(request), device)

    def _copy(self, layout: Layout, mapping: Mapping, deferred: frozenset[int]) -> SlotCopy:
        copy = self._copies.get(mapping)
        if copy is None or copy.layout is not layout or copy.deferred != deferred:
            self._copies.pop(mapping, None)  # its frames are about to be overwritten
            copy = self._copies[mapping] = SlotCopy(layout, mapping, self._workers, deferred)
        return copy

    def _take_off(
        self, plan: SavePlan, mapping: Mapping, copy: SlotCopy, detector: MutationDetector, started: float
    ) -> SaveHandle:
        assert self._overlap is not None
        seal, flight = plan.seal, AsyncCopy(plan.seal.step, detector, mapping.view, self._session.timeout)
        storage = StorageType(seal.storage)
        handle = self._tracker.outcomes.open(seal.sequence, seal.step, storage, flight.wait_captured)
        copy.later.share(plan.snapshot)
        stall = time.monotonic() - started
        self._overlap.start(flight, partial(self._fly, flight, plan, mapping, copy, handle, stall))
        return handle

    def _fly(
        self,
        flight: AsyncCopy,
        plan: SavePlan,
        mapping: Mapping,
        copy: SlotCopy,
        handle: SaveHandle,
        stall: float,
    ) -> None:
        try:
            with self._abandoning(plan.seal):
                flight.run(copy, plan.snapshot, self._workers)
                plan.write_tail(mapping.view)
            progress = self._seal(plan, mapping, stall)
            self._tracker.follow(SaveId.of(plan.seal), handle.step, handle.storage, progress, handle)
        except Exception as error:
            kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
            failure = kind(f"The save of step {handle.step} failed. {error}")
            failure.__cause__ = None if isinstance(error, CheckpointError) else error
            self._tracker.outcomes.resolve(handle, failure)

    def _seal(self, plan: SavePlan, mapping: Mapping, stall: float) -> pb.Progress:
        """Any other failure abandons nothing: a seal that got through may have completed the save."""
        tries = 0
        while True:
            request = pb.SealRequest(
                trainer=self._session.reference, slot=mapping.file, seal=plan.seal, stall=stall
            )
            try:
                progress = self._session.agent.seal(request)
                break
            except SlotLostError:
                with self._abandoning(plan.seal):
                    if (tries := tries + 1) == _TRIES:
                        raise
                    mapping = self._move(plan, mapping)
        if plan.needed > self._warmer.capacity:
            self._warmer.start(plan.capacity, plan.layout.accelerator)
        return progress

    def _move(self, plan: SavePlan, lost: Mapping) -> Mapping:
        """The state may have changed by now, but our mapping of the lost slot still holds the save."""
        mapping = self._reserve(plan)
        self._copies.pop(mapping, None)
        if mapping.file.path != lost.file.path:
            length = plan.needed - HEADER_BYTES
            ctypes.memmove(mapping.address + HEADER_BYTES, lost.address + HEADER_BYTES, length)
        return mapping

    @contextmanager
    def _abandoning(self, seal: pb.Seal) -> Iterator[None]:
        """Tells the other ranks of a failure at once, so that they do not wait for this one."""
        try:
            yield
        except BaseException as error:
            save, cause = SaveId.of(seal), str(error) or type(error).__name__
            reason = f"Rank {self._topology.rank} could not save: {cause}".encode(errors="replace")[:2000]
            request = pb.ConfirmRequest(
                run_key=self._session.reference.run_key,
                save=save.message(),
                error=reason.decode(errors="ignore"),
            )
            with suppress(CheckpointError):
                self._session.agent.confirm(request, timeout=0)
            self._tracker.abandon(save, error)
            raise
