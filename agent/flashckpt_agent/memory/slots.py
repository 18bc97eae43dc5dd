"""`Slots` ties each slot of the ledger to its segment, and keeps the headers up to date."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from flashckpt_agent.ledger import Disk, Ledger, Peers, Save, Slot, slot_choice
from flashckpt_agent.memory.budget import Room
from flashckpt_agent.memory.checksums import Checksummer
from flashckpt_agent.memory.scanner import Scanner
from flashckpt_agent.memory.segments import Segment, Segments
from flashckpt_agent.memory.tickets import Tickets
from flashckpt_agent.scheduling import running_on
from flashckpt_proto.errors import DamagedError, NoSpaceError, SlotLostError
from flashckpt_proto.findings import UNSCANNED, Finding, merge
from flashckpt_proto.formats import slot as header
from flashckpt_proto.formats.slot import Flag, State
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class Slots:
    """One run's slots in shared memory.

    Every method is called with the lock held. The long steps, allocating and checksumming, release it.
    """

    def __init__(self, ledger: Ledger, store: Segments, lock: threading.Lock) -> None:
        self.ledger = ledger
        self.segments: dict[Slot, Segment] = {}
        self.tickets = Tickets(ledger, self.segments, self.discard)
        self.changed = threading.Condition(lock)
        self.version = time.time_ns()  # counts changes; it starts so that no two agents show the same one
        self.budget = store.budget
        self.near_cpus: dict[int, list[int]] = {}  # by rank: the CPUs on whose NUMA node its pages belong
        self.job_cpus: list[int] = []  # on which the work for this run is done; empty for any
        self.job_room: Callable[[], Room | None] = lambda: None
        self.needed_bytes: dict[int, int] = {}  # by rank: what its last reservation asked for
        self.scanner = Scanner(self)
        self.checksummer = Checksummer(self)
        self.on_verdict: Callable[[], None] = lambda: None  # a scan may have sent a save to disk
        self._growing_to: dict[Slot, int] = {}
        self._store = store

    @property
    def nbytes(self) -> int:
        """The memory that the slots have, or are being given."""
        return sum(
            ({slot: segment.capacity for slot, segment in self.segments.items()} | self._growing_to).values()
        )

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """Releases the lock for a long step. Anything may have changed afterwards."""
        self.changed.release()
        try:
            yield
        finally:
            self.changed.acquire()

    def publish(self) -> None:
        """Brings segments, headers and tickets up to date with the ledger, and then wakes all who wait.

        The headers come first so that, after a kill, the next agent knows whatever anyone has acted on.
        """
        self.tickets.revoke_outdated()
        for slot in slot_choice.slots_to_discard(self.ledger):
            self.discard(slot)
        for slot in slot_choice.slots_to_erase(self.ledger):
            header.clear(self.segments[slot].view)
            self.ledger.erase(slot)
        for slot, segment in self.segments.items():
            if save := self.ledger.save_in(slot):
                header.set_flags(segment.view, header.flags(segment.view) & Flag.HASHED | _flags_of(save))
        for slot, segment in self.segments.items():  # after the flags, which have what a verdict has caused
            if (save := self.ledger.save_in(slot)) and save.verdict:
                header.set_health(segment.view, save.health)
        self.tickets.issue()
        self.version += 1
        self.changed.notify_all()

    # Memory

    def allocate(self, slot: Slot, capacity: int, needed: int, *, sparse: bool = False) -> None:
        """Gives a slot `capacity` bytes, or just what is `needed` if memory is short.

        With `sparse`, a new slot gets no pages but its header's. A new slot that gets no memory is removed.
        """
        segment = self.segments.get(slot)
        present = segment.capacity if segment else 0
        try:
            if (room := self.job_room()) and room.free < capacity - present:
                if room.free < needed - present:
                    raise room.refusal(needed - present)
                capacity = needed
            self._growing_to[slot] = max(capacity, present)
            with self._allocating(slot):
                try:
                    segment = self._create_or_grow(segment, capacity, sparse)
                except NoSpaceError:
                    segment = self._create_or_grow(segment, needed, sparse)
            self.segments[slot] = segment
        finally:
            self._growing_to.pop(slot, None)
            if slot not in self.segments:
                self.ledger.remove(slot)
            self.publish()

    def fill_holes(self, slot: Slot) -> None:
        """Allocates the pages that a sparse slot lacks, so that it is safe to touch through a mapping."""
        segment = self.segments[slot]
        try:
            with self._allocating(slot):
                segment.fill_holes()
        finally:
            self.publish()

    def discard(self, slot: Slot) -> None:
        """Removes a slot, and gives its memory back."""
        self.ledger.remove(slot)
        if segment := self.segments.pop(slot, None):
            segment.remove()

    def relink(self, slot: Slot) -> None:
        """Copies a slot to a new file if someone has deleted its own. That releases the lock."""
        if self.segments[slot].linked or slot.growing:
            return
        self.tickets.revoke(slot)
        if (lost := self.segments.get(slot)) is None:
            return
        try:
            with self._allocating(slot):
                copy = self._store.copy_of(lost)
            if slot.sealed:  # its checksums may have come meanwhile
                seal = self.seal_of(slot)
                with suppress(DamagedError):
                    copy.view[seal.origin + seal.size :][: len(lost.index(seal))] = lost.index(seal)
            copy.view[: header.HEADER_BYTES] = lost.view[: header.HEADER_BYTES]  # last, in case of a kill
            self.segments[slot] = copy
            lost.remove()
        finally:
            self.publish()

    def adopt(self, segment: Segment, found: header.Header) -> Slot:
        """Takes over a segment that an earlier agent left."""
        if found.state is State.RESERVED:
            segment.note_holes()
        slot = self.ledger.adopt(found)
        self.segments[slot] = segment
        return slot

    # Seals

    def seal(self, trainer: pb.Trainer, request: pb.SealRequest) -> Slot | None:
        """Records that a trainer has filled its slot. Returns the slot, or None if the call is a repeat."""
        seal, save = request.seal, SaveId.of(request.seal)
        self.tickets.notice_claims()
        while True:
            if save in self.ledger.saves and seal.rank in self.ledger.saves[save].seals:
                return None
            self.ledger.admit(trainer)
            slot = self._reserved_slot(request)
            if slot.growing:
                self.changed.wait()
            elif self.segments[slot].sparse:
                self.fill_holes(slot)
            else:
                break
        self.segments[slot].index(seal)  # raises if the index does not fit
        header.write(self.segments[slot].view, State.SEALED, pb.SlotRecord(run=trainer.run, seal=seal))
        self.ledger.seal(slot, seal, wants_ticket=request.wants_ticket)
        self.publish()
        if slot in self.segments:
            self.relink(slot)
        return slot

    def seal_of(self, slot: Slot) -> pb.Seal:
        """Returns the seal of a sealed slot or replica."""
        assert slot.save is not None
        save = self.ledger.saves[slot.save]
        return (save.replicas if slot.replica else save.seals)[slot.rank]

    # Readers

    def offer(self, reader: str, *, with_findings: bool = False) -> list[pb.OfferedSlot]:
        """Lists the sealed slots. With a `reader`, they are checksummed, and pinned until `release`."""
        if reader:
            self.tickets.revoke_all()
        else:
            self.tickets.notice_claims()
        sealed = {
            slot: save for slot in self.segments if (save := self.ledger.save_in(slot)) and not save.error
        }
        if reader:
            for slot in sealed:
                self.ledger.pin(slot, reader)
            for slot, save in sealed.items():
                with suppress(DamagedError):  # the reader finds that too, and falls back with a warning
                    self.checksummer.finish_index(slot, save.id)
                while slot.growing:  # it is being relinked
                    self.changed.wait()
                if slot in self.segments:
                    self.relink(slot)
        if reader or with_findings:
            for slot in sealed:
                self.scanner.scan(slot)
        return [
            pb.OfferedSlot(
                seal=self.seal_of(slot),
                file=self.segments[slot].file(),
                complete=save.complete,
                replica=slot.replica,
                committed=save.disk is Disk.COMMITTED,
                finding=_finding_of(save, slot.rank).message(),
            )
            for slot, save in sealed.items()
            if self.holds(slot, save.id)
        ]

    def release(self, reader: str) -> None:
        """Unpins the slots that `offer` pinned for a reader."""
        self.ledger.unpin(reader)
        self.publish()

    def holds(self, slot: Slot, save: SaveId | None) -> bool:
        return slot.sealed and slot.save == save and slot in self.segments

    def _reserved_slot(self, request: pb.SealRequest) -> Slot:
        """Returns the slot that a seal names, or raises if it is no longer reserved for that save."""
        path, seal = request.slot.path, request.seal
        for slot in self.ledger.slots_of_rank(seal.rank):
            if (
                slot.save == SaveId.of(seal)
                and slot in self.segments
                and str(self.segments[slot].path) == path
            ):
                return slot
        raise SlotLostError(f"The slot {path} was lost while step {seal.step} was copied into it.")

    @contextmanager
    def _allocating(self, slot: Slot) -> Iterator[None]:
        """Releases the lock while a slot gets pages, and runs on its rank's NUMA node meanwhile."""
        self.ledger.start_growing(slot)
        try:
            with self.unlocked(), running_on(self.near_cpus.get(slot.rank) or self.job_cpus):
                yield
        finally:
            self.ledger.finish_growing(slot)

    def _create_or_grow(self, segment: Segment | None, capacity: int, sparse: bool) -> Segment:
        if segment is None:
            return self._store.create(capacity, sparse=sparse)
        segment.fill_holes()
        segment.grow(capacity)
        return segment


def _finding_of(save: Save, rank: int) -> Finding:
    own = save.findings.get(rank, UNSCANNED)
    return merge([own, save.verdict._replace(tolerated=())]) if save.verdict else own


def _flags_of(save: Save) -> Flag:
    """Returns the header flags that tell a later agent what the ledger knows of a save."""
    facts = {
        Flag.COMPLETE: save.complete,
        Flag.PROMOTED: save.requested,
        Flag.WAY_BACK: save.promoted and not save.requested and save.disk is not Disk.NONE,
        Flag.COMMITTED: save.disk is Disk.COMMITTED,
        Flag.REPLICATED: save.peers is Peers.REPLICATED,
        Flag.GIVEN_UP: save.peers is Peers.GIVEN_UP,
        Flag.KEPT: save.kept,
    }
    return Flag(sum(flag for flag, holds in facts.items() if holds))
