"""One run's slots: the ledger's decisions, carried out on segments.

Every method is called with the lock held, unless it says otherwise. The long steps, allocating and
checksumming, release it.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flashckpt_agent.ledger import SLOTS, Ledger
from flashckpt_agent.memory.checksums import checksums
from flashckpt_agent.memory.segments import Segment, Segments
from flashckpt_agent.records import Disk, Peers, Save, Slot
from flashckpt_agent.scheduling import running_on
from flashckpt_proto.errors import DamagedError, DeadlineError, NoSpaceError, SlotLostError
from flashckpt_proto.formats import slot as header
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.slot import Flag, State
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SAME_SAVES, SaveId

_PAUSE = 5.0  # seconds; a trainer that has given up a copy keeps its slot reserved


class Slots:
    def __init__(self, store: Segments, lock: threading.Lock) -> None:
        self.ledger = Ledger()
        self.segments: dict[Slot, Segment] = {}
        self.changed = threading.Condition(lock)
        self.version = time.time_ns()  # so that no two agents show a watcher the same one
        self._store = store
        self.budget = store.budget
        self.near_cpus: dict[int, list[int]] = {}  # by rank
        self._hashing: dict[tuple[Slot, SaveId | None], bool] = {}  # and whether anyone waits for it

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        self.changed.release()
        try:
            yield
        finally:
            self.changed.acquire()

    def publish(self) -> None:
        """Brings the headers up to date with the ledger, before anyone can act on a change."""
        for slot in self.ledger.discardable():
            self.discard(slot)
        for slot, segment in self.segments.items():
            if slot.sealed and slot.save:
                save = self.ledger.saves[slot.save]
                if save.error and self.ledger.reusable(slot):
                    header.clear(segment.view)
                    self.ledger.reserve(slot, None)
                else:
                    header.set_flags(segment.view, header.flags(segment.view) & Flag.HASHED | _flags(save))
        self.version += 1
        self.changed.notify_all()

    def discard(self, slot: Slot) -> None:
        self.ledger.slots.remove(slot)
        if segment := self.segments.pop(slot, None):
            segment.remove()

    def reserve(self, trainer: pb.Trainer, sequence: int, needed: int, capacity: int) -> pb.SlotFile:
        save, rank = SaveId(trainer.attempt, sequence), trainer.rank
        deadline, third_refused = time.monotonic() + trainer.run.timeout, False
        while True:
            self.ledger.admit(trainer)
            slot = self.ledger.choose(rank, save)
            self.publish()
            if slot and slot not in self.segments:
                continue  # it has just been discarded
            if slot and not self.segments[slot].linked:
                self.discard(slot)
            elif slot and self.segments[slot].capacity >= needed:
                self.ledger.reserve(slot, save)
                seal = pb.Seal(attempt=save.attempt, sequence=save.sequence, rank=rank)
                header.write(
                    self.segments[slot].view, State.RESERVED, pb.SlotRecord(run=trainer.run, seal=seal)
                )
                return self.segments[slot].file()
            elif slot or (self.ledger.may_add(rank) and not (third_refused and self._count(rank) >= SLOTS)):
                third = slot is None and self._count(rank) >= SLOTS
                try:
                    self.allocate(slot or self.ledger.add(rank), capacity, needed)
                except NoSpaceError:
                    if not third:
                        raise
                    third_refused = True
            else:
                self._wait_for_slot(trainer, save, deadline)

    def warm(self, trainer: pb.Trainer, capacity: int) -> list[pb.SlotFile]:
        rank = trainer.rank
        with suppress(NoSpaceError):  # the save that needs the slot will say so
            while True:
                own = self._own(rank)
                small = (s for s in own if self.ledger.reusable(s) and self.segments[s].capacity < capacity)
                if any(slot.growing for slot in own):
                    self.changed.wait()
                elif (slot := next(small, None)) or len(own) < SLOTS:
                    self.allocate(slot := slot or self.ledger.add(rank), capacity, capacity)
                    if slot not in self.segments:
                        break  # a newer job has no such rank here
                else:
                    break
        return [self.segments[slot].file() for slot in self._own(rank) if slot in self.segments]

    def seal(self, trainer: pb.Trainer, file: pb.SlotFile, seal: pb.Seal) -> Slot | None:
        """The slot, unless an earlier try of this call has sealed it."""
        save = SaveId.of(seal)
        if save in self.ledger.saves and seal.rank in self.ledger.saves[save].seals:
            return None
        self.ledger.admit(trainer)
        slot = next((s for s, segment in self.segments.items() if str(segment.path) == file.path), None)
        if slot is None or (slot.rank, slot.save, slot.replica) != (seal.rank, save, False):
            raise SlotLostError(f"The slot {file.path} was lost while step {seal.step} was copied into it.")
        self.segments[slot].index(seal)
        self.relink(slot)
        header.write(self.segments[slot].view, State.SEALED, pb.SlotRecord(run=trainer.run, seal=seal))
        self.ledger.seal(slot, seal)
        self.publish()
        return slot

    def adopt(self, segment: Segment, found: header.Header) -> Slot:
        seal = found.record.seal
        slot = self.ledger.add(seal.rank, replica=found.record.replica)
        self.segments[slot] = segment
        self.ledger.reserve(slot, SaveId.of(seal))
        self.ledger.attempt = max(self.ledger.attempt, seal.attempt)
        if found.state is State.SEALED:
            save = (self.ledger.seal_replica if slot.replica else self.ledger.seal)(slot, seal)
            save.kept |= bool(found.flags & Flag.KEPT)
            if found.flags & (Flag.REPLICATED | Flag.GIVEN_UP):
                save.peers = Peers.REPLICATED if found.flags & Flag.REPLICATED else Peers.GIVEN_UP
            if found.flags & (Flag.COMPLETE | Flag.COMMITTED):
                self.ledger.confirm(save.id)
            save.requested |= bool(found.flags & Flag.PROMOTED)
            if found.flags & Flag.COMMITTED:
                save.disk = Disk.COMMITTED
                self.ledger.confirm(save.id)
            elif save.requested and save.disk is Disk.NONE:
                self.ledger.request(save.id)
        return slot

    def relink(self, slot: Slot) -> None:
        if not self.segments[slot].linked and not slot.growing:
            self.segments[slot] = self._store.relink(self.segments[slot])

    def seal_of(self, slot: Slot) -> pb.Seal:
        assert slot.save is not None
        save = self.ledger.saves[slot.save]
        return (save.replicas if slot.replica else save.seals)[slot.rank]

    def finish_index(self, slot: Slot, save: SaveId | None, *, urgent: bool = True) -> None:
        """Checksums the slot if it still holds `save`. It may be reused meanwhile, which ends the work.

        Until it is `urgent` to someone, the work pauses while a trainer copies, and leaves it the memory bus.
        """
        work, patience = (slot, save), time.monotonic() + _PAUSE

        def holds() -> bool:
            return slot.sealed and slot.save == save and slot in self.segments

        def may_go_on() -> bool:
            copying = any(other.save and not (other.sealed or other.replica) for other in self.ledger.slots)
            return self._hashing[work] or not copying or not holds()

        def wanted() -> bool:
            with self.changed:
                self.changed.wait_for(may_go_on, patience - time.monotonic())
                return holds()

        while work in self._hashing:
            if urgent and not self._hashing[work]:
                self._hashing[work] = True
                self.changed.notify_all()
            self.changed.wait()
        if not holds() or header.flags(self.segments[slot].view) & Flag.HASHED:
            return
        segment, seal = self.segments[slot], self.seal_of(slot)
        draft = Index(str(segment.path), bytearray(segment.index(seal)), draft=True)
        self._hashing[work] = urgent
        try:
            with self.unlocked():
                sums = checksums(segment.view, draft, wanted)
            if sums is not None and holds():
                draft.finish(sums)
                self.install_index(slot, draft)
        finally:
            del self._hashing[work]
            self.changed.notify_all()

    def install_index(self, slot: Slot, finished: Index) -> None:
        """The first stays, for a reader may be using it."""
        segment = self.segments[slot]
        if not header.flags(segment.view) & Flag.HASHED:
            segment.index(finished.seal)[:] = finished.data
            header.set_flags(segment.view, header.flags(segment.view) | Flag.HASHED)

    def offer(self, reader: str) -> list[pb.OfferedSlot]:
        """With a `reader`, the slots are finished, and kept until `release`."""
        sealed = [(slot, slot.save) for slot in self.segments if slot.sealed and slot.save]
        sealed = [(slot, save) for slot, save in sealed if not self.ledger.saves[save].error]
        if reader:
            for slot, _ in sealed:
                slot.readers.add(reader)
            for slot, save in sealed:
                with suppress(DamagedError):  # the reader finds that too, and falls back with a warning
                    self.finish_index(slot, save)
                if slot in self.segments:
                    self.relink(slot)
        return [
            pb.OfferedSlot(
                seal=self.seal_of(slot),
                file=self.segments[slot].file(),
                complete=self.ledger.saves[save].complete,
                replica=slot.replica,
                committed=self.ledger.saves[save].disk is Disk.COMMITTED,
            )
            for slot, save in sealed
            if slot in self.segments and slot.sealed and slot.save == save
        ]

    def release(self, reader: str) -> None:
        for slot in self.ledger.slots:
            slot.readers.discard(reader)
        self.publish()

    def _own(self, rank: int) -> list[Slot]:
        return [slot for slot in self.ledger.slots if slot.rank == rank and not slot.replica]

    def _count(self, rank: int) -> int:
        return len(self._own(rank))

    def allocate(self, slot: Slot, capacity: int, needed: int) -> None:
        """Gives the slot `capacity` bytes, or just what is `needed` if memory is short."""
        segment, slot.growing = self.segments.get(slot), True
        try:
            with self.unlocked(), running_on(self.near_cpus.get(slot.rank, ())):
                try:
                    segment = self._sized(segment, capacity)
                except NoSpaceError:
                    segment = self._sized(segment, needed)
            self.segments[slot] = segment
        finally:
            slot.growing = False
            if slot not in self.segments:
                self.ledger.slots.remove(slot)
            self.publish()

    def _sized(self, segment: Segment | None, capacity: int) -> Segment:
        if segment is None:
            return self._store.create(capacity)
        segment.grow(capacity)
        return segment

    def _wait_for_slot(self, trainer: pb.Trainer, save: SaveId, deadline: float) -> None:
        # Ranks that wait side by side wake each other as they look again, so wait for a real change.
        def ready() -> bool:
            ousted = self.ledger.attempt != trainer.attempt
            return (
                ousted
                or self.ledger.choose(trainer.rank, save) is not None
                or self._may_add(trainer.rank) != could
                or self.ledger.drop_replication(trainer.rank)
            )

        could = self._may_add(trainer.rank)
        if self.changed.wait_for(ready, deadline - time.monotonic()):
            return
        own = [self.ledger.saves[s.save] for s in self._own(trainer.rank) if s.sealed and s.save]
        if unfinished := [held.seal.step for held in own if not held.complete]:
            cause = f"not every rank has saved step {max(unfinished)}. {SAME_SAVES}"
        else:
            cause = "the disk or a reader still needs them. Save to disk less often, or raise `timeout`."
        raise DeadlineError(
            f"None of rank {trainer.rank}'s slots came free in {trainer.run.timeout:g} s: {cause}"
        )

    def _may_add(self, rank: int) -> tuple[bool, int]:
        return self.ledger.may_add(rank), self._count(rank)


def _flags(save: Save) -> Flag:
    return Flag(
        Flag.COMPLETE * save.complete
        | Flag.PROMOTED * save.requested
        | Flag.COMMITTED * (save.disk is Disk.COMMITTED)
        | Flag.REPLICATED * (save.peers is Peers.REPLICATED)
        | Flag.GIVEN_UP * (save.peers is Peers.GIVEN_UP)
        | Flag.KEPT * save.kept
    )
