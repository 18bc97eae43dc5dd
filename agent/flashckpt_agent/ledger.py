"""The rules for one run's slots on one node. No I/O, no clock and no lock.

Invariants:
1. A sealed slot is reused only if its save has failed or a newer save is complete on all ranks.
2. Nor is it reused while a reader or the disk needs it.
3. A complete save never fails, and a failed one never completes.
4. Once an attempt has reserved a slot, no older attempt reserves or seals.
5. A rank has two slots, and a third only while one that it would reuse is held back.

With replicas, a complete save gets a second verdict, the same on all nodes: replicated, or given up.
6. Neither slots nor replicas of a save are reused before that verdict.
7. Those of a replicated save are kept until a newer one is replicated.
8. While the peers are in trouble no save waits for them. A rank gets a fourth slot; then it asks to give up
   its newest waiting save; and if memory is too short to go on otherwise, it breaks rule 7.
"""

from collections.abc import Iterable

from flashckpt_agent.records import Disk, Peers, Save, Slot
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SAME_SAVES, SaveId, claims, find_conflict

SLOTS = 2
_RECORDS = 256  # of saves that have left memory, for trainers that ask late


class Ledger:
    def __init__(self) -> None:
        self.attempt = 0
        self.slots: list[Slot] = []
        self.saves: dict[SaveId, Save] = {}
        self.newest_complete = NO_SAVE
        self.trouble = ""  # why saves no longer wait for the peers
        self._node_ranks: frozenset[int] | None = None
        self._wards: frozenset[int] = frozenset()
        self._restorable: SaveId | None = None  # with replicas, the newest whole save of earlier attempts
        self._newest_committed = NO_SAVE
        self._reserved: dict[int, SaveId] = {}  # by rank, the last
        self._departed: set[int] = set()
        self._expected: set[int] = set()  # ranks of a newer attempt, which warm slots before they save

    def admit(self, trainer: pb.Trainer) -> None:
        """Lets a trainer write. The first of a new attempt settles what the older ones left."""
        if trainer.attempt < self.attempt:
            raise CheckpointError(
                f"A newer job has started to save into {trainer.run.directory}, so this one no longer may. "
                "Give each job its own folder. The ranks of one job make their Checkpointer after "
                "init_process_group."
            )
        self._node_ranks, self._wards = frozenset(trainer.node_ranks), frozenset(trainer.peering.wards)
        self._restorable = SaveId.of(trainer.newest_whole) if trainer.HasField("newest_whole") else None
        if trainer.attempt == self.attempt:
            return
        self.attempt = trainer.attempt
        self._reserved.clear()
        self._departed.clear()
        self._expected.clear()
        whole, partial = {*map(SaveId.of, trainer.whole)}, {*map(SaveId.of, trainer.partial)}
        for save in list(self.saves.values()):
            if save.id in whole:
                self.confirm(save.id)
            elif save.id.attempt < self.attempt and (save.id in partial or not save.node_sealed):
                self.fail(save.id, "The job restarted before every rank had sealed this save.")
            replicated = save.id == SaveId.of(trainer.newest_replicated)
            save.kept = replicated or save.id == self._restorable
            if save.peers is not Peers.NONE:
                save.peers = Peers.REPLICATED if replicated else Peers.GIVEN_UP
        self.trouble = ""

    def choose(self, rank: int, save: SaveId) -> Slot | None:
        """The slot that `rank` may fill with `save`, if it has one."""
        self._reserved[rank] = save
        for earlier in self._unresolved():
            self._check_absent(earlier)
        for slot in self._of(rank):
            if slot.save and not slot.sealed and slot.save.attempt == save.attempt and not slot.growing:
                return slot  # the same call again, or the rank gave up on its last copy
        return next((slot for slot in self._of(rank) if self.reusable(slot)), None)

    def may_add(self, rank: int) -> bool:
        own = self._of(rank)
        if any(slot.growing for slot in own):
            return False
        if len(own) == SLOTS + 1:
            return bool(self._waiting_for_peers(own))
        return len(own) < SLOTS or (len(own) == SLOTS and any(map(self._held_back, own)))

    def add(self, rank: int, *, replica: bool = False) -> Slot:
        self.slots.append(Slot(rank, replica=replica))
        return self.slots[-1]

    def reserve(self, slot: Slot, save: SaveId | None) -> None:
        slot.save, slot.sealed = save, False

    def seal(self, slot: Slot, seal: pb.Seal) -> Save:
        save = self._record(SaveId.of(seal))
        slot.save, slot.sealed = save.id, True
        save.seals[seal.rank] = seal
        save.requested |= seal.storage == pb.DISK
        if seal.replicas and save.peers is Peers.NONE:
            save.peers = Peers.PENDING
        if conflict := find_conflict(map(claims, save.seals.values())):
            self.fail(save.id, conflict)
        self._check_absent(save)
        if save.node_sealed and not save.error:
            if len(save.seals) == seal.world_size:
                self.confirm(save.id)
            if save.requested and save.disk is Disk.NONE:
                save.disk = Disk.WANTED
        return save

    def confirm(self, save_id: SaveId) -> None:
        """Every rank of the job has sealed this save."""
        save = self.saves.get(save_id)
        if save is None or save.error:
            return
        save.complete = True
        self.newest_complete = max(self.newest_complete, save_id)
        if save.disk is Disk.COMMITTED:
            self._newest_committed = max(self._newest_committed, save_id)
        for old in self.saves.values():
            needless = old.id.attempt < save_id.attempt or (old.guarded and old.id < self._newest_committed)
            if old.disk is Disk.WANTED and not old.requested and needless:
                old.disk = Disk.NONE  # the restarted job, or a commit, has overtaken this rescue
            if old.kept and old.id.attempt < save_id.attempt == self.attempt and save.peers is Peers.NONE:
                old.kept = False  # the job now runs without replicas

    def fail(self, save_id: SaveId, error: str) -> None:
        save = self._record(save_id)
        if not (save.complete or save.error):
            save.error = error
            if save.disk is Disk.WANTED:
                save.disk = Disk.NONE

    def depart(self, attempt: int, rank: int) -> None:
        """A trainer has ended, so it will write and seal nothing more."""
        for slot in self._of(rank):
            if slot.save and not slot.sealed and slot.save.attempt == attempt:
                slot.save = None
        if attempt == self.attempt:
            self._departed.add(rank)
            for save in self._unresolved():
                self._check_absent(save)

    def arrive(self, attempt: int, rank: int) -> None:
        if attempt == self.attempt:
            self._departed.discard(rank)
        elif attempt > self.attempt:
            self._expected.add(rank)

    def request(self, save_id: SaveId) -> bool:
        """Asks for a save on disk. False if this node no longer holds it."""
        save = self.saves.get(save_id)
        if save is not None and save.requested and save.disk not in (Disk.NONE, Disk.FAILED):
            save.disk_error = ""  # of an earlier try, which a rescue is repeating
            return True
        if save is None or not self.in_memory(save):
            return False
        save.requested, save.disk_error = True, ""
        if save.disk is not Disk.WRITING:
            save.disk = Disk.WANTED
        return True

    def rescue(self) -> None:
        """Any save from the newest known complete one on may be the newest that is complete."""
        for save in self.at_risk():
            if save.disk in (Disk.NONE, Disk.FAILED):
                save.disk = Disk.WANTED

    def at_risk(self) -> list[Save]:
        recent = (
            save
            for save in self.saves.values()
            if save.id >= self.newest_complete or (save.guarded and save.id > self._newest_committed)
        )
        return [save for save in recent if self.in_memory(save) and save.disk is not Disk.COMMITTED]

    def next_write(self) -> Save | None:
        """Requested saves in their order, then rescues from the newest down."""
        wanted = sorted((s for s in self.saves.values() if s.disk is Disk.WANTED), key=lambda s: s.id)
        return next((save for save in wanted if save.requested), wanted[-1] if wanted else None)

    def slots_of(self, save: SaveId, *, replicas: bool = False) -> list[Slot]:
        return [slot for slot in self.slots if slot.sealed and slot.save == save and slot.replica == replicas]

    def in_memory(self, save: Save) -> bool:
        return save.node_sealed and not save.error and len(self.slots_of(save.id)) == len(save.seals)

    def reusable(self, slot: Slot) -> bool:
        if slot.growing or slot.readers:
            return False
        if slot.save is None:
            return True
        return self._obsolete(slot) and not (
            self.saves[slot.save].needs_slots or self.saves[slot.save].guarded
        )

    def discardable(self) -> list[Slot]:
        """Slots of ranks that have left the node, and those that an ousted trainer may still write to."""
        return [
            slot
            for slot in self.slots
            if (self._has_left(slot) and self.reusable(slot))
            or (slot.save and not slot.sealed and slot.save.attempt < self.attempt and not slot.growing)
        ]

    def oldest_pending(self) -> Save | None:
        held = (
            self.saves[slot.save] for slot in self.slots if slot.sealed and slot.save and not slot.replica
        )
        pending = (save for save in held if save.peers is Peers.PENDING and not save.error)
        return min(pending, key=lambda save: save.id, default=None)

    def next_delivery(self) -> Save | None:
        """One at a time, so that two replicas for each rank are enough."""
        save = self.oldest_pending()
        return save if save and self.in_memory(save) and not (save.delivered or save.peer_error) else None

    def decide(self, save_id: SaveId, error: str) -> None:
        """The verdict on a save's replicas."""
        save = self.saves.get(save_id)
        if save is None or save.peers is not Peers.PENDING or save.error:
            return
        save.peers = Peers.GIVEN_UP if error else Peers.REPLICATED
        save.peer_error = self.trouble = error
        for other in self.saves.values() if not error else ():
            other.kept = other is save

    def newest_replicated(self) -> Save | None:
        kept = (save for save in self.saves.values() if save.kept and save.peers is Peers.REPLICATED)
        return max(kept, key=lambda save: save.id, default=None)

    def drop_replication(self, rank: int) -> bool:
        """Rule 8, for a rank that can get no slot. True if anything has changed."""
        own = self._of(rank)
        waiting = self._waiting_for_peers(own)
        if pending := [save for save in waiting if save.peers is Peers.PENDING]:
            if asked := not pending[-1].peer_error:
                pending[-1].peer_error = "Saves come faster than the peers take them."
            return asked
        if not waiting or any(s.readers or (s.save and self.saves[s.save].needs_slots) for s in own):
            return False
        waiting[0].kept = False
        self.trouble = f"There is no memory to keep step {waiting[0].step} until a newer save is replicated."
        return True

    def wants_replica(self, save_id: SaveId) -> bool:
        save = self.saves.get(save_id, Save(save_id))
        return (
            save_id.attempt == self.attempt and not save.error and save.peers in (Peers.NONE, Peers.PENDING)
        )

    def choose_replica(self, rank: int) -> Slot | None:
        return next(filter(self.reusable, self._of(rank, replicas=True)), None)

    def may_add_replica(self, rank: int) -> bool:
        """More than two only if no verdict is on its way, for that would free one."""
        held = self._of(rank, replicas=True)
        undecided = (not (s.sealed and s.save) or self.saves[s.save].peers is Peers.PENDING for s in held)
        return len(held) < SLOTS or (len(held) < SLOTS + 2 and not any(undecided))

    def seal_replica(self, slot: Slot, seal: pb.Seal) -> Save:
        save = self._record(SaveId.of(seal))
        slot.save, slot.sealed = save.id, True
        save.replicas[seal.rank] = seal
        if save.peers is Peers.NONE:
            save.peers = Peers.PENDING
        return save

    def copy_of(self, rank: int, save: SaveId) -> Slot | None:
        return next((s for s in self.slots if s.sealed and (s.rank, s.save) == (rank, save)), None)

    def _waiting_for_peers(self, own: list[Slot]) -> list[Save]:
        """The saves that only the peers' sake keeps in these slots, oldest first, once waiting is no use."""
        held = {slot: self.saves[slot.save] for slot in own if slot.sealed and slot.save}
        current = [save for save in held.values() if save.id.attempt == self.attempt and not save.error]
        if len(held) < len(own) or not all(save.complete for save in current):
            return []
        if not self.trouble and any(save.peers is Peers.PENDING for save in current):
            return []
        spare = (save for slot, save in held.items() if self._obsolete(slot) and not slot.readers)
        return sorted((save for save in spare if save.guarded and not save.needs_slots), key=lambda s: s.id)

    def _has_left(self, slot: Slot) -> bool:
        if self._node_ranks is None:
            return False
        return slot.rank not in (self._wards if slot.replica else self._node_ranks | self._expected)

    def _obsolete(self, slot: Slot) -> bool:
        if not (slot.save and slot.sealed):
            return False
        if slot.replica or (self._restorable and self._restorable < slot.save < SaveId(self.attempt, 0)):
            return True  # only `guarded` keeps a replica, and a save that a lost node has torn is no use
        return slot.save < self.newest_complete or bool(self.saves[slot.save].error)

    def _held_back(self, slot: Slot) -> bool:
        """Whether something other than the pace of the other ranks keeps this slot."""
        stale = slot.save is not None and self.newest_complete < slot.save < SaveId(self.attempt, 0)
        return stale or slot.save is None or self._obsolete(slot)

    def _of(self, rank: int, *, replicas: bool = False) -> list[Slot]:
        return [slot for slot in self.slots if slot.rank == rank and slot.replica == replicas]

    def _unresolved(self) -> Iterable[Save]:
        held = {slot.save for slot in self.slots if slot.sealed and slot.save and not slot.replica}
        return [self.saves[save] for save in held if not self.saves[save].complete]

    def _check_absent(self, save: Save) -> None:
        if save.id.attempt != self.attempt or not save.seals:
            return
        for rank in filter(save.lacks, save.seal.node_ranks):
            if rank in self._departed:
                self.fail(save.id, f"Rank {rank} ended without making this save. {SAME_SAVES}")
            elif self._reserved.get(rank, NO_SAVE) > save.id:
                self.fail(save.id, f"Rank {rank} went on without finishing this save.")

    def _record(self, save_id: SaveId) -> Save:
        if save_id not in self.saves and len(self.saves) >= _RECORDS:
            held = {slot.save for slot in self.slots}
            over = (s for s in self.saves.values() if s.id not in held and s.disk is not Disk.WRITTEN)
            if oldest := next(over, None):
                del self.saves[oldest.id]
        return self.saves.setdefault(save_id, Save(save_id))
