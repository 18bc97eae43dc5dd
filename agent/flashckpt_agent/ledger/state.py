"""The ledger's fields, and the questions that can be asked of them. Nothing here changes anything."""

import copy

from flashckpt_agent.ledger.records import Disk, Peers, Save, Slot
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SaveId


class LedgerState:
    """The readable half of `Ledger`."""

    def __init__(self, policy: pb.Run) -> None:
        self.policy = policy  # of the last trainer that saved
        self.trainers: dict[str, pb.Trainer] = {}  # the living ones of every attempt, by token
        self.slots: tuple[Slot, ...] = ()
        self.saves: dict[SaveId, Save] = {}
        self.newest_complete = NO_SAVE
        self.newest_committed = NO_SAVE
        # The last saves that a script has pinned or gone back to. Only other nodes may have their parts.
        self.chosen_by_script: tuple[SaveId, ...] = ()
        self.replication_problem = ""  # while it is set, no save waits for the peers

        self.owner = 0  # the highest attempt that the run's folder has shown to have saved, on any node
        self.restored_attempt = 0  # the highest of which a trainer has finished a restore here
        # These describe the attempt that is saving.
        self.attempt = 0
        self.node_ranks: frozenset[int] | None = None  # None until one of its trainers has been admitted
        self.replicated_ranks: frozenset[int] = frozenset()  # other nodes' ranks whose replicas lie here
        self.restorable: SaveId | None = None  # with replicas, the newest whole save of the earlier attempts
        self.tickets_wanted: dict[int, SaveId] = {}  # by rank: its next save
        self.expected_ranks: set[int] = set()  # of a newer attempt, which allocate slots before they save

    # Slots

    def slots_of(self, save: SaveId, *, replicas: bool = False) -> list[Slot]:
        """Returns the slots from which a save can be read: this node's own, or else its replicas."""
        return [slot for slot in self.readable_slots() if slot.save == save and slot.replica == replicas]

    def copy_of(self, rank: int, save: SaveId) -> Slot | None:
        """Returns the slot or replica from which one rank's part of a save can be read."""
        return next((slot for slot in self.readable_slots() if (slot.rank, slot.save) == (rank, save)), None)

    def readable_slots(self) -> list[Slot]:
        """Returns the sealed slots, less those with a ticket: a trainer may be overwriting those already."""
        return [slot for slot in self.slots if slot.sealed and not slot.ticket]

    def slots_of_rank(self, rank: int, *, replicas: bool = False) -> list[Slot]:
        """Returns the slots of one of this node's ranks, or else the replicas of another node's rank."""
        return [slot for slot in self.slots if slot.rank == rank and slot.replica == replicas]

    def save_in(self, slot: Slot) -> Save | None:
        """Returns the save that a slot is sealed with, if it is sealed."""
        return self.saves[slot.save] if slot.sealed and slot.save else None

    def saves_in_own_slots(self) -> list[Save]:
        """Returns the saves of which at least one of this node's ranks has a sealed slot."""
        saves = (self.save_in(slot) for slot in self.slots if not slot.replica)
        return list(dict.fromkeys(save for save in saves if save))

    def has_trainer(self, attempt: int) -> bool:
        return any(trainer.attempt == attempt for trainer in self.trainers.values())

    def is_ousted_from_elsewhere(self, attempt: int) -> bool:
        """Returns whether a job that lives here has lost the run to one that this node knows nothing of."""
        is_elsewhere = self.owner > self.attempt and not self.has_trainer(self.owner)
        return is_elsewhere and self.has_trainer(attempt)

    def in_memory(self, save: Save) -> bool:
        """Returns whether this node's whole part of a save can be read from its slots."""
        return save.node_sealed and not save.error and len(self.slots_of(save.id)) == len(save.seals)

    def can_write(self, save: Save) -> bool:
        """Returns whether this node has its whole part of a save, or any part of one that has replicas."""
        is_held = any(slot.save == save.id for slot in self.readable_slots())
        return self.in_memory(save) or (is_held and save.complete and save.seal.replicas > 0)

    def seal_to_write(self, save: Save) -> pb.Seal:
        """Returns the seal for this node's write. With replicas, it names only the parts that are left."""
        seal = copy.copy(save.seal)
        if seal.replicas:
            seal.node_ranks[:] = sorted(slot.rank for slot in self.slots_of(save.id))
        return seal

    def is_torn(self, save: Save) -> bool:
        """Returns whether an earlier attempt's save has lost a part: it is newer than any whole one."""
        return self.restorable is not None and self.restorable < save.id < SaveId(self.attempt, 0)

    def is_usable(self, save: Save) -> bool:
        """Returns whether a save is complete, and no lost node has taken its only copy of a part along."""
        return save.complete and (save.disk is Disk.COMMITTED or not self.is_torn(save))

    def trainer_is_copying(self) -> bool:
        """Returns whether one of this node's ranks is known to be filling a slot."""
        return any(slot.reserved and not slot.replica for slot in self.slots)

    # The disk

    def at_risk(self) -> list[Save]:
        """Returns the uncommitted saves in memory that a restarted job might need.

        Any save from the newest known complete one on may be the newest that is complete. After the loss of a
        node, the job may need an older one that is kept for that. And until the nodes have voted on a save,
        the one before it may be the last finite one.
        """
        recent = (
            save
            for save in self.saves.values()
            if save.id >= self.newest_complete
            or (save.id > self.newest_committed and (save.needed_for_failover or self._awaits_a_vote(save)))
        )
        return [save for save in recent if self.can_write(save) and save.disk is not Disk.COMMITTED]

    def _awaits_a_vote(self, save: Save) -> bool:
        spans_nodes = bool(save.seals) and len(save.seal.node_ranks) < save.seal.world_size
        return spans_nodes and self.is_held_for_verdict(save)

    def all_written(self) -> bool:
        """Returns whether this node's part of every save at risk is on disk, and so are its replicas."""
        return all(save.disk is Disk.WRITTEN and not save.owes_replicas for save in self.at_risk())

    def next_write(self) -> Save | None:
        """Returns the save to write next: requested ones in their order, then rescues, newest first."""
        wanted = [save for save in self.saves.values() if save.disk is Disk.WANTED]
        if requested := [save for save in wanted if save.requested]:
            return min(requested, key=lambda save: save.id)
        return max(wanted, key=lambda save: save.id, default=None)

    def disk_needs_slots(self) -> bool:
        """Returns whether any write is queued or under way, or a requested save awaits its commit."""
        return any(save.needs_slots for save in self.saves.values())

    def failed_newest_write(self) -> Save | None:
        """Returns the newest save whose write has ended, if that write failed."""
        ended = (s for s in self.saves.values() if s.disk in (Disk.COMMITTED, Disk.FAILED) and not s.error)
        newest = max(ended, key=lambda save: save.id, default=None)
        return newest if newest and newest.disk is Disk.FAILED else None

    # Reviews

    def slots_to_scan(self) -> list[Slot]:
        """Returns this node's own slots whose scan a verdict waits for."""
        saves = {slot: self.save_in(slot) for slot in self.slots if not slot.replica}
        return [
            slot
            for slot, save in saves.items()
            if save
            and save.awaits_verdict
            and slot.rank not in save.findings
            and save.seals[slot.rank].review.scan
        ]

    def is_held_for_verdict(self, save: Save) -> bool:
        """Returns whether a verdict that is yet to come may send this save to disk (rule 11)."""
        held = self.saves_in_own_slots()
        first = min((other.id for other in held if other.awaits_verdict), default=None)
        if first is None or save.error:
            return False
        return save.id >= max(
            (other.id for other in held if self.is_usable(other) and other.id < first), default=first
        )

    def news(self, trainer: pb.Trainer) -> pb.News:
        """Tells a trainer what came of the reviews of its attempt's saves."""
        news = pb.News()
        own = [save for save in self.saves.values() if save.id.attempt == trainer.attempt]
        if scanned := [save.id for save in own if trainer.rank in save.findings and not save.error]:
            news.scanned_sequence = max(scanned).sequence
            news.finding.CopyFrom(self.saves[max(scanned)].findings[trainer.rank].message())
        if alarms := [(save.id.sequence, save.alarm) for save in own if save.alarm]:
            news.alarm_sequence, news.alarm = max(alarms)
        if failures := [(s.id.sequence, s.disk_error) for s in own if s.promoted and s.disk is Disk.FAILED]:
            news.failed_sequence, news.disk_error = max(failures)
        return news

    # Replicas

    def oldest_pending(self) -> Save | None:
        """Returns this node's oldest save that awaits the verdict on its replicas."""
        pending = (s for s in self.saves_in_own_slots() if s.peers is Peers.PENDING and not s.error)
        return min(pending, key=lambda save: save.id, default=None)

    def next_delivery(self) -> Save | None:
        """Returns the save to send to the peers. They go one at a time, so two replicas a rank are enough."""
        save = self.oldest_pending()
        return save if save and self.in_memory(save) and not (save.delivered or save.peer_error) else None

    def wants_replica(self, save_id: SaveId) -> bool:
        """Returns whether a replica of this save is still worth receiving."""
        save = self.saves.get(save_id, Save(save_id))
        undecided = save.peers in (Peers.NONE, Peers.PENDING)
        return save_id.attempt == self.attempt and undecided and not save.error

    def has_lost_own_part(self, save: Save) -> bool:
        """Returns whether this node's ranks are past a save of which it has lost its own part.

        Their verdict on it may have come before its replica did, and then none is to come.
        """
        later = (other.id for other in self.saves_in_own_slots() if other.id.attempt == save.id.attempt)
        return not save.seals and max(later, default=NO_SAVE) > save.id

    def newest_replicated(self) -> Save | None:
        """Returns the save that would outlast the loss of a node."""
        kept = (save for save in self.saves.values() if save.kept and save.peers is Peers.REPLICATED)
        return max(kept, key=lambda save: save.id, default=None)
