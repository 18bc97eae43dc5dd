"""Every change of the ledger's state. Each public method here is one transition.

The rules that the comments cite by number are listed in `__init__.py`.
"""

import copy

from flashckpt_agent.ledger import slot_choice
from flashckpt_agent.ledger.records import Disk, Peers, Save, Slot
from flashckpt_agent.ledger.state import LedgerState
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.findings import Finding, merge
from flashckpt_proto.formats.slot import Flag, Header, State
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SAME_SAVES, SaveId, compared_fields, find_conflict

_MAX_RECORDS = 256  # records outlast their slots, for trainers that ask late about a save

OUSTED = (
    "A newer job has started to save into {}, so this one no longer may. Give each job its own folder, with "
    "more than a number for its name. The ranks of one job make their Checkpointer after init_process_group."
)
_MAX_CHOSEN = 8


def _id_of(save: Save) -> SaveId:
    return save.id


class Ledger(LedgerState):
    """One run's trainers, slots and saves on this node."""

    def __init__(self, policy: pb.Run) -> None:
        super().__init__(policy)
        self._last_begun: dict[int, SaveId] = {}  # by rank
        self._departed_ranks: set[int] = set()
        self._crashed_attempt = 0

    # Trainers

    def join(self, trainer: pb.Trainer) -> None:
        """A trainer has opened the run. That ousts nobody, because it may only want to restore."""
        self.trainers[trainer.token] = trainer
        if trainer.attempt == self.attempt:
            self._departed_ranks.discard(trainer.rank)
        elif trainer.attempt > self.attempt:
            self.expected_ranks.add(trainer.rank)

    def update_trainer(self, trainer: pb.Trainer) -> None:
        """A trainer that has joined has new terms, such as the addresses of its peers."""
        self.trainers[trainer.token] = trainer

    def admit(self, trainer: pb.Trainer) -> None:
        """A trainer's job writes to this node. The first of a new attempt ousts the older ones (rule 4)."""
        if trainer.attempt < max(self.attempt, self.owner):
            raise CheckpointError(OUSTED.format(trainer.run.directory))
        self.node_ranks = frozenset(trainer.node_ranks)
        self.replicated_ranks = frozenset(trainer.peering.wards)
        self.restorable = SaveId.of(trainer.newest_whole) if trainer.HasField("newest_whole") else None
        if trainer.attempt > self.attempt:
            self._start_attempt(trainer)

    def note_owner(self, attempt: int) -> None:
        """The run's folder shows that this attempt has saved, perhaps on other nodes only (rule 4)."""
        self.owner = max(self.owner, attempt)

    def depart(self, attempt: int, rank: int) -> None:
        """A trainer will write and seal nothing more, so the saves that still lack its part fail."""
        for slot in self.slots_of_rank(rank):
            if slot.reserved and slot.save and slot.save.attempt == attempt:
                self.erase(slot)
        if attempt == self.attempt:
            self._departed_ranks.add(rank)
            self.tickets_wanted.pop(rank, None)
            self._fail_saves_with_absent_ranks()

    def leave(self, token: str, *, clean: bool) -> bool:
        """A trainer has closed the run, or died. Returns whether the job has ended well and may be freed.

        The saves are rescued when the last trainer leaves, and as soon as one of the saving job dies.
        """
        trainer = self.trainers.pop(token)
        self.depart(trainer.attempt, trainer.rank)
        self.unpin(token)
        if not clean:
            self._crashed_attempt = trainer.attempt
        if not self.trainers or (not clean and trainer.attempt == self.attempt):
            self.rescue()
        ended_well = not self.trainers and trainer.attempt > self._crashed_attempt
        if ended_well and trainer.run.rescue:  # the memory and the policy may be those of an earlier job
            self.policy = copy.copy(self.policy)
            self.policy.rescue = True
        return ended_well

    # Slots

    def add(self, rank: int, *, replica: bool = False) -> Slot:
        """A rank gets a new slot, which is free and has no memory yet."""
        self.slots += (Slot(rank, replica),)
        return self.slots[-1]

    def remove(self, slot: Slot) -> None:
        """A slot's memory has been given back."""
        self.slots = tuple(other for other in self.slots if other is not slot)

    def start_growing(self, slot: Slot) -> None:
        """Memory is being allocated for a slot, and until that ends nobody gets it."""
        slot.growing = True

    def finish_growing(self, slot: Slot) -> None:
        """The allocation has ended, whether or not it succeeded."""
        slot.growing = False

    def reserve(self, slot: Slot, save: SaveId) -> None:
        """A slot is about to be filled with `save`. Whatever it held is gone."""
        slot.save, slot.sealed = save, False

    def erase(self, slot: Slot) -> None:
        """A slot becomes free."""
        slot.save, slot.sealed, slot.fetching = None, False, False

    def pin(self, slot: Slot, reader: str) -> None:
        """A trainer restores from a slot, which stays as it is until `unpin` (rule 2)."""
        slot.readers |= {reader}

    def unpin(self, reader: str) -> None:
        """A trainer has finished its restore."""
        for slot in self.slots:
            slot.readers -= {reader}
        if trainer := self.trainers.get(reader):
            self.restored_attempt = max(self.restored_attempt, trainer.attempt)

    def issue_ticket(self, slot: Slot) -> None:
        """A slot's trainer may now take it for its next save without a call (rule 6)."""
        slot.ticket = self.tickets_wanted[slot.rank]

    def end_ticket(self, slot: Slot, *, claimed: bool) -> None:
        """A ticket has been revoked. If the trainer had claimed it by then, the slot is reserved."""
        save, slot.ticket = slot.ticket, None
        if claimed and save:
            self.reserve(slot, save)
            if self.tickets_wanted.get(slot.rank) == save:
                del self.tickets_wanted[slot.rank]

    # Saves

    def begin_save(self, trainer: pb.Trainer, save: SaveId) -> None:
        """A trainer asks for a slot. Its policy now applies, and the saves that it has skipped fail."""
        self.admit(trainer)
        if save < self._last_begun.get(trainer.rank, NO_SAVE):  # its caller was interrupted, and has gone on
            raise CheckpointError(f"Rank {trainer.rank} has begun a later save.")
        self.policy = trainer.run
        self._last_begun[trainer.rank] = save
        self.tickets_wanted.pop(trainer.rank, None)
        self._fail_saves_with_absent_ranks()

    def seal(self, slot: Slot, seal: pb.Seal, *, wants_ticket: bool = False) -> Save:
        """A rank has filled its slot. The last seal on this node may complete the save and queue a write."""
        save = self._record(SaveId.of(seal))
        slot.save, slot.sealed = save.id, True
        save.seals = {**save.seals, seal.rank: seal}
        save.requested |= seal.storage == pb.DISK
        if seal.replicas and save.peers is Peers.NONE:
            save.peers = Peers.PENDING
        if conflict := find_conflict(map(compared_fields, save.seals.values())):
            self.fail(save.id, conflict)
        self._fail_if_rank_is_absent(save)
        if save.node_sealed and not save.error:
            if len(save.seals) == seal.world_size:
                self.confirm(save.id)
            if save.requested and save.disk is Disk.NONE:
                save.disk = Disk.WANTED
        if wants_ticket:
            self.tickets_wanted[seal.rank] = SaveId(seal.attempt, seal.sequence + 1)
        return save

    def confirm(self, save_id: SaveId) -> None:
        """Every rank of the job has sealed this save, so it is complete."""
        save = self.saves.get(save_id)
        if save is None or save.error:
            return
        save.complete = True
        self.newest_complete = max(self.newest_complete, save_id)
        if save.disk is Disk.COMMITTED:
            self.newest_committed = max(self.newest_committed, save_id)
        runs_without_replicas = save_id.attempt == self.attempt and save.peers is Peers.NONE
        for old in self.saves.values():
            is_rescue = old.disk is Disk.WANTED and not (old.requested or old.promoted)
            if is_rescue and self._rescue_is_overtaken(old, save):
                old.disk = Disk.NONE
            if runs_without_replicas and old.kept and old.id.attempt < save_id.attempt:
                old.kept = False
        self._judge_if_all_parts_are_here(save)

    def fail(self, save_id: SaveId, error: str) -> None:
        """This save will never be complete. One that is complete already stays so (rule 3)."""
        save = self._record(save_id)
        if not (save.complete or save.error):
            save.error = error
            if save.disk is Disk.WANTED:
                save.disk = Disk.NONE

    # Reviews

    def note_finding(self, save: Save, rank: int, finding: Finding) -> None:
        """One rank's part of a save has been scanned."""
        save.findings = {**save.findings, rank: finding}
        self._judge_if_all_parts_are_here(save)

    def judge(self, save_id: SaveId, verdict: Finding, *, to_disk: bool = False) -> None:
        """All parts of a complete save have been scanned, and this is what they hold (rule 12)."""
        save = self.saves.get(save_id)
        if save is None or not save.awaits_verdict:
            return
        save.verdict = verdict
        if to_disk:
            self._promote(save)
        complete = [other for other in self.saves.values() if other.seals and self.is_usable(other)]
        before = max((other for other in complete if other.id < save_id), key=_id_of, default=None)
        after = min((other for other in complete if other.id > save_id), key=_id_of, default=None)
        for older, newer in ((before, save), (save, after)):
            if newer and newer.health and not (older and older.awaits_verdict):
                self._keep_way_back(older, newer)

    # The disk

    def request(self, save_id: SaveId) -> bool:
        """A trainer asks for a save on disk. Returns False if this node holds nothing of it to write."""
        save = self.saves.get(save_id)
        if save is not None and save.requested and save.disk not in (Disk.NONE, Disk.FAILED):
            save.disk_error = ""  # it is that of an earlier try, which a rescue is repeating
            return True
        if save is None or not self.can_write(save):
            return False
        save.requested, save.disk_error = True, ""
        if save.disk is not Disk.WRITING:
            save.disk = Disk.WANTED
        return True

    def choose(self, save_id: SaveId) -> bool:
        """A script pins or goes back to a save that is not on disk, and perhaps pruned. It is requested."""
        others = (other for other in self.chosen_by_script if other != save_id)
        self.chosen_by_script = (*others, save_id)[-_MAX_CHOSEN:]
        if (save := self.saves.get(save_id)) and save.disk is Disk.COMMITTED:
            if not self.can_write(save):
                return False
            save.disk = Disk.NONE
        return self.request(save_id)

    def rescue(self) -> None:
        """The job or the agent is ending, so the saves at risk go to disk, unless the policy forbids it."""
        if self.policy.rescue:
            for save in self.at_risk():
                if save.disk in (Disk.NONE, Disk.FAILED):
                    save.disk = Disk.WANTED

    def start_write(self, save: Save) -> None:
        """The persister reads the save's slots or replicas from now on."""
        save.disk = Disk.WRITING

    def finish_write(self, save: Save) -> None:
        """This node's part of the save is on disk, and waits for the commit.

        If the job has gone on elsewhere, the other parts may never come, so it waits only as a rescue does.
        """
        save.requested &= bool(self.trainers) or self.owner <= save.id.attempt
        save.disk, save.replicas_written = Disk.WRITTEN, False

    def finish_replica_writes(self, save: Save) -> None:
        """Each replica of the save has been written, or its own node's file has appeared."""
        save.replicas_written = True

    def fail_write(self, save: Save, error: str) -> None:
        """A write or a commit has failed. A rescue or a request may try it again."""
        save.disk, save.disk_error, save.disk_failed = Disk.FAILED, error, True

    def abandon_write(self, save: Save) -> None:
        """A rescue stops waiting for the other nodes' parts, which may never come."""
        save.disk = Disk.NONE

    def commit(self, save: Save, *, promoted_meanwhile: bool = False) -> None:
        """The save's manifest is published, which also shows that it is complete.

        If a trainer asked for it while it was committed as a rescue, it stays wanted, to get a new manifest.
        """
        if not promoted_meanwhile:
            save.disk, save.disk_error = Disk.COMMITTED, ""
        self.confirm(save.id)

    # Replicas

    def seal_replica(self, slot: Slot, seal: pb.Seal) -> Save:
        """A replica from another node has arrived whole."""
        save = self._record(SaveId.of(seal))
        slot.save, slot.sealed = save.id, True
        save.replicas = {**save.replicas, seal.rank: seal}
        if save.peers is Peers.NONE:
            save.peers = Peers.PENDING
        return save

    def start_fetch(self, rank: int, save: SaveId) -> Slot:
        """A lost copy is about to come from a peer, into a new slot that has no memory yet (rule 10)."""
        slot = self.add(rank, replica=True)
        slot.save, slot.fetching = save, True
        return slot

    def finish_fetch(self, slot: Slot, seal: pb.Seal, attempt: int) -> None:
        """A lost copy has arrived whole, for the job of `attempt`. It stays until a newer is replicated."""
        slot.fetching = False
        save = self.seal_replica(slot, seal)
        self.confirm(save.id)
        if save.id.attempt == attempt:  # the peers knew its verdict
            self.decide(save.id, "")
        elif save.peers is Peers.PENDING:  # no verdict on an earlier attempt's save is to come
            save.peers = Peers.GIVEN_UP
        save.kept = True

    def finish_delivery(self, save: Save, error: str = "", *, peer_is_failing: bool = False) -> None:
        """This node has sent its part to its peers. With an `error`, it votes to give up the replication.

        If a peer is failing, it votes so on the queued saves too, because each would wait as long again.
        """
        save.delivered, save.peer_error = not error, error
        if peer_is_failing:
            for queued in self.saves.values():
                if queued.seals and queued.awaits_replication:
                    queued.peer_error = error

    def stop_waiting_for_peers(self, problem: str) -> None:
        """Replication is too slow, so no save waits for it until one has been replicated (rule 9)."""
        self.replication_problem = problem

    def decide(self, save_id: SaveId, error: str) -> None:
        """All nodes have agreed that a save is replicated or, with an `error`, that it is given up."""
        save = self.saves.get(save_id)
        if save is None or save.peers is not Peers.PENDING or save.error:
            return
        save.peers = Peers.GIVEN_UP if error else Peers.REPLICATED
        save.peer_error = self.replication_problem = error
        if not error:
            for other in self.saves.values():
                other.kept = other is save
                if other.id < save_id and other.peers is Peers.PENDING and not other.seals:
                    other.peers = Peers.GIVEN_UP  # its verdict may have come before its replica did

    def drop_replication(self, rank: int) -> bool:
        """A rank that can get no slot lets go of a save kept for replication (rule 9). True if it did."""
        waiting = slot_choice.kept_only_for_replication(self, rank)
        if pending := [save for save in waiting if save.peers is Peers.PENDING]:
            if pending[-1].peer_error:
                return False  # it has voted so already, and waits for the verdict
            pending[-1].peer_error = "Saves come faster than the peers take them."
            return True
        own = self.slots_of_rank(rank)
        if not waiting or any(s.readers or (s.save and self.saves[s.save].needs_slots) for s in own):
            return False  # a slot will come free when the reader or the disk is done
        if any(save.awaits_verdict for save in self.saves_in_own_slots()):
            return False  # or at that verdict
        waiting[0].kept = False
        self.replication_problem = (
            f"There is no memory to keep step {waiting[0].step} until a newer save is replicated."
        )
        return True

    # Taking over from a dead agent

    def adopt(self, header: Header) -> Slot:
        """A slot that an earlier agent left is taken over as its header says. Older attempts come first."""
        seal, flags = header.record.seal, header.flags
        self.policy, self.attempt = header.record.run, max(self.attempt, seal.attempt)
        slot = self.add(seal.rank, replica=header.record.replica)
        self.reserve(slot, SaveId.of(seal))
        if header.state is not State.SEALED:
            return slot
        save = self.seal_replica(slot, seal) if slot.replica else self.seal(slot, seal)
        save.kept |= Flag.KEPT in flags
        if header.health is not None:
            save.verdict = Finding(header.health)
        if flags & (Flag.REPLICATED | Flag.GIVEN_UP):
            save.peers = Peers.REPLICATED if Flag.REPLICATED in flags else Peers.GIVEN_UP
        if flags & (Flag.COMPLETE | Flag.COMMITTED):
            self.confirm(save.id)
        save.requested |= Flag.PROMOTED in flags
        save.promoted |= Flag.WAY_BACK in flags
        if Flag.COMMITTED in flags:
            self.commit(save)
        elif save.disk is Disk.NONE and save.requested:
            if save.kept or self.in_memory(save):  # and not what is left of an old write that has failed
                self.request(save.id)
        elif save.disk is Disk.NONE and save.promoted and self.can_write(save):
            save.disk = Disk.WANTED
        return slot

    def finish_adoption(self) -> None:
        """All slots and living trainers are known, so the ranks that died while no agent ran depart now."""
        present = {trainer.rank for trainer in self.trainers.values() if trainer.attempt == self.attempt}
        saves = [save for save in self.saves.values() if save.id.attempt == self.attempt and save.seals]
        absent = {rank for save in saves for rank in save.seal.node_ranks} - present
        for rank in absent:
            self.depart(self.attempt, rank)
        self._judge_earlier_attempts({})  # a header does not tell that its save had failed
        if absent or not self.trainers:
            self.rescue()

    def _start_attempt(self, trainer: pb.Trainer) -> None:
        """Settles the saves of the older attempts by what the new one found on all its nodes."""
        self.attempt, self.replication_problem = trainer.attempt, ""
        self._last_begun, self.tickets_wanted = {}, {}
        self._departed_ranks, self.expected_ranks = set(), set()
        whole, partial = {*map(SaveId.of, trainer.whole)}, {*map(SaveId.of, trainer.partial)}
        for save in list(self.saves.values()):
            if save.id in whole:
                self.confirm(save.id)
            elif save.id.attempt < self.attempt and (save.id in partial or not save.node_sealed):
                self.fail(save.id, "The job restarted before every rank had sealed this save.")
            replicated = save.id == SaveId.of(trainer.newest_replicated)
            save.kept = replicated or save.id == self.restorable
            if save.peers is not Peers.NONE:
                save.peers = Peers.REPLICATED if replicated else Peers.GIVEN_UP
        verdicts = {SaveId.of(verdict.save): Finding.of(verdict.finding) for verdict in trainer.verdicts}
        self._judge_earlier_attempts(verdicts)

    def _judge_earlier_attempts(self, verdicts: dict[SaveId, Finding]) -> None:
        """No vote on their saves is to come, and every later save would wait for it."""
        for save in sorted(self.saves.values(), key=_id_of):
            if save.id.attempt < self.attempt:
                self.judge(save.id, verdicts.get(save.id) or merge(save.findings.values()))

    def _judge_if_all_parts_are_here(self, save: Save) -> None:
        is_alone = save.complete and save.awaits_verdict and len(save.seals) == save.seal.world_size
        if is_alone and (finding := save.node_finding):
            self.judge(save.id, finding, to_disk=save.is_chosen_for_disk)

    def _keep_way_back(self, older: Save | None, newer: Save) -> None:
        assert newer.verdict
        alarm = f"Step {newer.step} has {newer.verdict.describe()}."
        is_worse = older is None or older.health < newer.health
        if older and is_worse and older.seal.folder == newer.seal.folder != "":
            alarm += " It replaces the last finite save, which had the same folder."
        elif (
            older
            and is_worse
            and (older.step < newer.step or (newer.seal.folder and older.step == newer.step))
        ):
            self._promote(older)
            alarm += f" Step {older.step} is kept on disk as the way back."
        if is_worse or (older and older.id.attempt < newer.id.attempt):
            newer.alarm = f"{alarm} If the values are meant, pass check_finite=False."

    def _promote(self, save: Save) -> None:
        """One of an earlier attempt goes as a rescue, because its other parts may have gone with a node."""
        if save.id.attempt == self.attempt and not save.requested:
            save.promoted = self.request(save.id)
        elif self.in_memory(save) and not save.requested:
            save.promoted = True
            if save.disk in (Disk.NONE, Disk.FAILED):
                save.disk = Disk.WANTED

    def _rescue_is_overtaken(self, rescued: Save, complete: Save) -> bool:
        """Returns whether a restarted job's complete save, or a newer commit, has made a rescue needless."""
        older_than_a_commit = rescued.needed_for_failover and rescued.id < self.newest_committed
        return rescued.id.attempt < complete.id.attempt or older_than_a_commit

    def _fail_saves_with_absent_ranks(self) -> None:
        for save in self.saves_in_own_slots():
            self._fail_if_rank_is_absent(save)

    def _fail_if_rank_is_absent(self, save: Save) -> None:
        """Fails a save of this attempt that lacks a rank that has ended, or has begun a later save."""
        if save.id.attempt != self.attempt:
            return
        for rank in save.missing_ranks:
            if rank in self._departed_ranks:
                self.fail(save.id, f"Rank {rank} ended without making this save. {SAME_SAVES}")
            elif self._last_begun.get(rank, NO_SAVE) > save.id:
                self.fail(save.id, f"Rank {rank} went on without finishing this save.")

    def _record(self, save_id: SaveId) -> Save:
        """Returns a save's record. A new one may push out the oldest that no slot and no commit needs."""
        if save_id not in self.saves and len(self.saves) >= _MAX_RECORDS:
            held = {slot.save for slot in self.slots}
            ended = (s for s in self.saves.values() if s.id not in held and s.disk is not Disk.WRITTEN)
            if oldest := next(ended, None):
                del self.saves[oldest.id]
        return self.saves.setdefault(save_id, Save(save_id))
