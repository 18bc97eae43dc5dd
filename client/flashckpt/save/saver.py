"""Takes one save from the call to the seal: snapshot, layout, reserve, copy, seal.

A rank reserves a slot only after it has sealed or given up its last save, so its seals are in order.
"""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from flashckpt import devices, gc_pause
from flashckpt.options import MEMORY, StorageType, copy_threads
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.completion.tracker import Tracker
from flashckpt.save.folder_terms import FolderTerms
from flashckpt.save.planner.layout import Layout
from flashckpt.save.planner.omission import Omission
from flashckpt.save.planner.partitioner import RankTopology
from flashckpt.save.planner.save_plan import SavePlan, with_headroom
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.planner.snapshot_cache import SnapshotCache
from flashckpt.save.planner.value_records import ValueEncoder
from flashckpt.save.reservation import TRIES, SlotReserver
from flashckpt.save.staging.async_copy import AsyncCopy
from flashckpt.save.staging.deferral import MutationDetector
from flashckpt.save.staging.mappings import Mapping, Mappings
from flashckpt.save.staging.overlap import Overlap
from flashckpt.save.staging.preallocation import SlotPreallocator, expected_growth
from flashckpt.save.staging.slot_copy import CopyWorkers, SlotCopy
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError, DeadlineError, SlotLostError, UsageError
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.slot import HEADER_BYTES
from flashckpt_proto.helper_threads import Task, shielded
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

LEAVE_SECONDS = 10.0  # that a copy gets to finish after an exception, when the device may be hung
_ABANDON_SECONDS = 2.0  # that a failed call waits for the other ranks to be told; the telling goes on
_THREAD_GRACE = 1.0  # so that a thread's own deadline, with its better message, comes before ours


class Saver:
    """Makes the saves of one Checkpointer, and keeps what the next can reuse of the last."""

    def __init__(
        self,
        session: RunSession,
        tracker: Tracker,
        replicated: str,
        *,
        allow_pickle: bool,
        overlap: bool,
        omits_frozen: bool,
    ) -> None:
        self.folder_terms = FolderTerms()
        threads = copy_threads(len(session.trainer.node_ranks))
        self.omission = Omission(threads, allow_pickle) if omits_frozen else None
        self._session, self._tracker = session, tracker
        self._replicated, self._allow_pickle = replicated, allow_pickle
        self._topology = RankTopology(session.group.rank, session.group.members, session.node_of)
        self._waiter = devices.Waiter(session.timeout)
        self._workers = CopyWorkers(threads, self._waiter)
        self._overlap = Overlap() if overlap else None
        self._mappings = Mappings()
        self._reserver = SlotReserver(session, self._mappings)
        self._preallocator = SlotPreallocator(session, self._mappings)
        self._snapshot_cache, self._encoder = SnapshotCache(), ValueEncoder(allow_pickle=allow_pickle)
        self._layout: Layout | None = None
        self._copies: dict[Mapping, SlotCopy] = {}
        self._last_slot: Mapping | None = None
        self._slot_in_call: Mapping | None = None  # the one that a call of `save` is writing to
        self._leaving = False
        self._device: torch.device | None = None
        # Each save is settled once, by its seal or by giving it up. Only helper threads take this lock.
        self._settling, self._last_settled = threading.Lock(), 0

    @gc_pause.paused()
    def prepare(self, state: Any) -> None:
        """Does ahead of time what only the first save of `state` would have to."""
        self.wait_sealed()
        try:
            plan = self._plan(state, self._new_seal(0, 0, MEMORY, ""))
            if self._overlap:
                self._overlap.prepare(plan.snapshot, plan.layout)
        except BaseException:
            self.forget()
            raise
        self._preallocator.start(plan.capacity + expected_growth(plan), plan.layout.accelerator)

    def prepare_for(self, restored: Index, device: torch.device | None) -> None:
        """Readies slots for a save like the one that was restored."""
        seal, self._device = restored.seal, device or self._device
        needed = seal.origin + seal.size + len(restored.data)
        self._preallocator.start(with_headroom(needed, seal.size - seal.values_offset), device)

    @gc_pause.paused()
    def save(
        self,
        state: Any,
        sequence: int,
        step: int,
        storage: StorageType,
        folder: str,
        metrics: dict[str, float],
    ) -> SaveHandle:
        """Copies and seals a save. With overlap, the copy thread does the end of that."""
        try:
            if (
                self._last_settled < sequence - 1
            ):  # a second interrupt has cut the last call's unwinding short
                self.abandon(sequence - 1, KeyboardInterrupt())
            seal = self._new_seal(sequence, step, storage, folder)
            seal.metrics.update(metrics)
            return self._save(state, seal)
        except BaseException as error:
            self.abandon(sequence, error)
            raise

    def abandon(self, sequence: int, error: BaseException) -> None:
        """Cleans up after a call that raised. Unless its seal is under way, the save fails on all ranks."""

        def settle() -> None:
            with self._settling:
                if self._last_settled < sequence:
                    self._tell_of_failure(SaveId(self._session.trainer.attempt, sequence), error)
                    self._last_settled = sequence

        if self._last_settled < sequence:
            task = Task(settle).start()
            self._slot_in_call = None
            self._workers.restore_callers_streams()
            if not isinstance(error, CheckpointError):
                self.forget()
            task.ended.wait(_ABANDON_SECONDS)

    def forget(self) -> None:
        """Drops what the next save would reuse, which an interrupt may have left half updated."""
        self._snapshot_cache, self._encoder = SnapshotCache(), ValueEncoder(allow_pickle=self._allow_pickle)
        self._layout = None
        if self._overlap:
            self._overlap.forget()

    def bind_thread(self) -> None:
        """Sets a helper thread up for `finish_briefly` and `close`, which use the device."""
        if self._device is not None:
            devices.bind_thread(self._device)

    def wait_settled(self) -> None:
        """Waits for the seal of a call that was interrupted, after which that save has a handle."""
        if self._settling.locked():
            shielded(self._pass_settling_lock)

    def wait_sealed(self) -> None:
        """Waits until an overlapped or interrupted save has been sealed or given up."""
        self.wait_settled()
        seconds = self._waiter.seconds_allowed()
        if self._overlap and not self._overlap.thread.wait(seconds + _THREAD_GRACE):
            raise DeadlineError(f"After {seconds:g} s, the last save is still being copied.")

    def wait(self) -> None:
        """Waits for all that goes on in the background."""
        self.wait_sealed()
        if not self._preallocator.wait(self._session.timeout):
            raise DeadlineError(f"After {self._session.timeout:g} s, the slots are still being allocated.")

    def finish_briefly(self) -> None:
        """Gives a copy that is under way one short time to end, and never raises.

        If it does not end, its slot is removed, so that a late transfer cannot land in another job's save.
        """
        self._waiter.give_up_in(LEAVE_SECONDS)
        self._preallocator.cancel()
        self._leaving = True
        if slot := self._slot_in_call:  # another thread is in the middle of a save
            slot.unlink()
        elif not self._is_idle() and self._last_slot:
            self._last_slot.unlink()

    def close(self) -> None:
        """Ends the threads and unmaps the slots, unless a copy may still write to one."""
        self._waiter.give_up_in(LEAVE_SECONDS)
        self._preallocator.cancel()
        idle = self._is_idle()
        if self._overlap:
            self._overlap.close(self._waiter.seconds_allowed())
        if idle and self._preallocator.wait(self._waiter.seconds_allowed()):
            self._copies, self._last_slot = {}, None
            self._workers.close()
            self._mappings.close()
            self._waiter.reset()  # an exit handler may still save
        else:
            self._mappings.keep_for_ever()
        self.forget()

    def _save(self, state: Any, seal: pb.Seal) -> SaveHandle:
        started = time.monotonic()
        self.wait_sealed()
        self._workers.drain()  # an interrupted call may have left threads or a device copying
        plan = self._plan(state, seal)
        detector = self._overlap.defer(plan.snapshot, plan.layout) if self._overlap else None
        if not (detector and detector.covers_samples):
            plan.take_samples()
        with self._writing_to(self._reserver.reserve(plan)) as mapping:
            self._reserver.warn_if_pageable(mapping)
            copy = self._slot_copy(plan.layout, mapping, detector.deferred if detector else frozenset())
            copy.begin(plan.snapshot)
            if detector:
                handle = self._finish_in_background(plan, mapping, copy, detector, started)
                self._last_settled = seal.sequence
                return handle
            self._workers.drain()
            copy.rewrite_frames()
            plan.write_tail(mapping.view)
        return shielded(partial(self._seal_and_follow, plan, mapping, time.monotonic() - started))

    def _seal_and_follow(self, plan: SavePlan, mapping: Mapping, stall: float) -> SaveHandle:
        seal = plan.seal
        with self._settling:
            if self._last_settled >= seal.sequence:
                raise CheckpointError("The save was interrupted.")
            try:
                progress = self._seal(plan, mapping, stall)
                return self._tracker.follow(SaveId.of(seal), seal.step, StorageType(seal.storage), progress)
            finally:
                self._last_settled = seal.sequence

    def _pass_settling_lock(self) -> None:
        with self._settling:  # whoever holds it is in a call to the agent, which has a deadline
            pass

    @contextmanager
    def _writing_to(self, mapping: Mapping) -> Iterator[Mapping]:
        """Marks the slot as being written. Either `finish_briefly` sees the mark, or the block never runs."""
        try:
            self._slot_in_call = self._last_slot = mapping
            if self._leaving:
                raise UsageError("The Checkpointer was closed during this save.")
            yield mapping
        finally:
            self._slot_in_call = None

    def _is_idle(self) -> bool:
        """Waits until nothing writes to a slot any more, and returns False if time is up before that."""
        try:
            if self._overlap and not self._overlap.thread.wait(self._waiter.seconds_allowed()):
                return False
            self._workers.drain()
        except (RuntimeError, OSError):  # our deadline, or a device that has failed
            return False
        return True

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
            newest_seen=self._session.newest_seen,
            prunes_whole_folders=self.folder_terms.prunes_whole_folders,
            best_step=self.folder_terms.best_step,
        )

    @torch.no_grad()
    def _plan(self, state: Any, seal: pb.Seal) -> SavePlan:
        snapshot = Snapshot(state, allow_pickle=self._allow_pickle, cache=self._snapshot_cache)
        if seal.rank == 0:
            snapshot.attachments.update(self.folder_terms.attachments)
        if self.omission:
            self.omission.apply(snapshot, is_a_save=seal.sequence > 0)
        if self._layout is None or not self._layout.fits(snapshot):
            apart = self._session.has_current_agents
            self._layout = Layout(snapshot, self._topology, self._replicated, sets_frozen_apart=apart)
        self._device = self._layout.accelerator or self._device
        self._tracker.reviews.add_terms(seal, self._layout.packed)
        return SavePlan(snapshot, self._layout, seal, self._encoder)

    def _slot_copy(self, layout: Layout, mapping: Mapping, deferred: frozenset[int]) -> SlotCopy:
        """Returns the copy of a layout into a slot: the one from last time, or else a new one."""
        copy = self._copies.get(mapping)
        if copy is None or not copy.fits(layout, deferred):
            # The old one goes first, because its frames are about to be overwritten.
            self._copies = {m: its for m, its in self._copies.items() if m is not mapping and not m.retired}
            copy = self._copies[mapping] = SlotCopy(layout, mapping, self._workers, deferred)
        return copy

    def _finish_in_background(
        self, plan: SavePlan, mapping: Mapping, copy: SlotCopy, detector: MutationDetector, started: float
    ) -> SaveHandle:
        """Hands the rest of the save to the copy thread, and returns its handle."""
        assert self._overlap is not None
        seal = plan.seal
        rest = AsyncCopy(seal.step, detector, mapping.view, self._session.timeout)
        outcomes = self._tracker.outcomes
        handle = SaveHandle(outcomes, seal.sequence, seal.step, StorageType(seal.storage), rest.wait_captured)
        job = partial(self._copy_and_seal, rest, plan, mapping, copy, handle, time.monotonic() - started)
        try:
            outcomes.add(handle)
            self._overlap.start(rest, job, plan.layout.accelerator)
        except BaseException:
            if not self._overlap.thread.has(job):  # then nothing else would give the handle an outcome
                shielded(partial(outcomes.resolve, handle, CheckpointError("The save was interrupted.")))
                outcomes.mark_reported(handle)
            raise
        return handle

    def _copy_and_seal(
        self,
        rest: AsyncCopy,
        plan: SavePlan,
        mapping: Mapping,
        copy: SlotCopy,
        handle: SaveHandle,
        stall: float,
    ) -> None:
        """Runs on the copy thread."""
        try:
            with self._abandoning(plan.seal):
                rest.run(copy, plan, self._workers)
                with copy.in_side_streams():
                    plan.write_tail(mapping.view)
            progress = self._seal(plan, mapping, stall)
            self._tracker.follow(SaveId.of(plan.seal), handle.step, handle.storage, progress, handle)
        except Exception as error:
            kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
            failure = kind(f"The save of step {handle.step} failed. {error}")
            failure.__cause__ = None if isinstance(error, CheckpointError) else error
            self._tracker.outcomes.resolve(handle, failure)

    def _seal(self, plan: SavePlan, mapping: Mapping, stall: float) -> pb.Progress:
        """Seals the save, and moves it to another slot if its own has been lost.

        No other failure here abandons the save, because a seal that got through may have completed it.
        """
        tries = 0
        while True:
            request = pb.SealRequest(
                trainer=self._session.reference,
                slot=mapping.file,
                seal=plan.seal,
                stall=stall,
                wants_ticket=True,
            )
            try:
                progress = self._session.agent.seal(request)
                self._tracker.reviews.hear(progress.news)
                break
            except SlotLostError:
                with self._abandoning(plan.seal):
                    if (tries := tries + 1) == TRIES:
                        raise
                    mapping = self._move(plan, mapping)
        if plan.needed > self._preallocator.capacity or not mapping.populated:
            self._preallocator.start(max(plan.capacity, self._preallocator.capacity), plan.layout.accelerator)
        return progress

    def _move(self, plan: SavePlan, lost: Mapping) -> Mapping:
        """Copies a save out of a lost slot. The state may have changed by now, but our mapping has not."""
        with self._writing_to(self._reserver.reserve(plan, allow_sparse=False)) as mapping:
            self._copies.pop(mapping, None)
            if mapping.file.path != lost.file.path:
                length = plan.needed - HEADER_BYTES
                ctypes.memmove(mapping.address + HEADER_BYTES, lost.address + HEADER_BYTES, length)
        return mapping

    @contextmanager
    def _abandoning(self, seal: pb.Seal) -> Iterator[None]:
        """Gives the save up if the block fails."""
        try:
            yield
        except BaseException as error:
            self._tell_of_failure(SaveId.of(seal), error)
            raise

    def _tell_of_failure(self, save: SaveId, error: BaseException) -> None:
        """Tells the other ranks at once, so that they do not wait for this one."""
        cause = str(error) if isinstance(error, Exception) and str(error) else type(error).__name__
        reason = f"Rank {self._topology.rank} could not save: {cause}".encode(errors="replace")[:2000]
        request = pb.ConfirmRequest(
            run_key=self._session.reference.run_key, save=save.message(), error=reason.decode(errors="ignore")
        )
        with suppress(CheckpointError):
            self._session.agent.confirm(request, timeout=0)
        self._tracker.abandon(save, error)
