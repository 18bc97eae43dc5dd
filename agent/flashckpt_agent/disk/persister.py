"""The thread that takes one run's saves to disk.

It writes one save at a time. A written save then waits for the other nodes without holding up the next.
"""

import errno
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from flashckpt_agent.counters import Counters
from flashckpt_agent.disk.assembler import Assembler
from flashckpt_agent.disk.commit import Commit, CommitStatus
from flashckpt_agent.disk.fencing import Fence
from flashckpt_agent.disk.frozen_files import FrozenFiles
from flashckpt_agent.disk.metadata import MetadataWriter
from flashckpt_agent.disk.pruning import Pruner, was_removed_uncommitted
from flashckpt_agent.disk.retention import RetentionPolicy
from flashckpt_agent.ledger import Disk, Save, Slot
from flashckpt_agent.memory.checksums import checksums
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.scheduling import lower_priority, running_on
from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.findings import UNSCANNED
from flashckpt_proto.formats.index import Index
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder

log = logging.getLogger(__name__)

_LEADER_SECONDS = 3.0  # seconds that the other nodes leave to rank 0's, so that one of them does the work
_RANKS_PER_DELAY = 256
_POLL = (0.01, 1.0)
_WAIT_FOR_OTHER_NODES = 15.0
_MARKER_RETRY_SECONDS = 2.0
_LATE_LISTING = 1.0  # seconds after which a share shows a file that another node wrote together with ours
_STAND_IN_SECONDS = 2.0  # beyond the length of a write, before a replica stands in for a node's own slot


@dataclass
class _PendingCommit:
    """A save whose part this node has written, and which waits for the other nodes' parts and the commit."""

    save: Save
    commit: Commit
    first_try: bool
    took: float  # seconds, for this node's write
    since: float  # when that ended
    next_poll: float = 0.0  # 0 while a look at the folder is owed
    passed_over: bool = False  # by the nodes whose parts are missing
    may_be_last: bool = True  # no look since this node's last write has found a part missing
    ready_since: float | None = None
    published: bool = False  # by this node
    replica_write_at: dict[int, float] = field(default_factory=dict)  # by rank


class Persister:
    """Writes and commits one run's saves on a thread of its own.

    Its methods are called with the lock held.
    """

    def __init__(
        self, slots: Slots, folder: Folder, policy: Callable[[], pb.Run], counters: Counters
    ) -> None:
        self.folder = folder
        self.last_error = ""
        self.prune_error = ""  # of the last commit, which its trainers are warned of
        self.newest: Save | None = None  # of the committed saves
        self.running = False
        self.rotten: set[SaveId] = set()  # the saves whose slots have failed their checksums
        self._slots = slots
        self._policy = policy
        self._counters = counters
        self._pending: dict[SaveId, _PendingCommit] = {}
        self._metadata = MetadataWriter()
        self.frozen_files = FrozenFiles()
        self.assembler = Assembler(folder, slots.changed)
        self._pruner = Pruner(folder)
        self._fence = Fence(slots, folder)

    def wake(self) -> None:
        """Starts the thread if there is a save to write. Without one, the fence is looked after apart."""
        if not self.running and self._slots.ledger.next_write():
            self.running = True
            threading.Thread(target=self._work, name="persist", daemon=True).start()
        elif not self.running:
            self._fence.wake()

    def behind(self, *, leaving: bool = False) -> bool:
        """Returns whether a write or a commit is worth waiting for. A rescue's other parts may never come.

        A caller that is `leaving` needs only this node's share done, since the last node to write commits.
        """
        if self._slots.ledger.disk_needs_slots() or self._fence.is_busy or self.assembler.is_running:
            return True
        now = time.monotonic()
        return any(
            p.ready_since
            or not p.next_poll
            or p.may_be_last
            or (not p.passed_over and now < p.since + _patience(p, leaving=leaving))
            for p in self._pending.values()
        )

    def _work(self) -> None:
        """Writes each wanted save and polls the pending commits, until there are none of either."""
        lower_priority()
        with running_on(self._slots.job_cpus), self._slots.changed:
            while (save := self._slots.ledger.next_write()) or self._pending:
                if save:
                    self._run_guarded(save, self._write)
                for _, pending in sorted(self._pending.items()):
                    if pending.next_poll <= time.monotonic():
                        self._run_guarded(pending.save, self._poll)
                if self._pending and not self._slots.ledger.next_write():
                    self._slots.changed.wait(
                        min(p.next_poll for p in self._pending.values()) - time.monotonic()
                    )
            self.running = False
            self._slots.publish()

    def _run_guarded(self, save: Save, action: Callable[[Save], None]) -> None:
        """Runs one step for a save, and records any error as the failure of its write."""
        try:
            action(save)
        except Exception as error:
            expected = isinstance(error, OSError | CheckpointError)
            self._pending.pop(save.id, None)
            self.last_error = f"Step {save.seal.step} was not written to {self.folder.location}: {error}"
            self._slots.ledger.fail_write(save, self.last_error)
            self._counters.failures["persist"] += 1
            log.error("%s", save.disk_error, exc_info=not expected)
            self._slots.publish()
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            if is_full and save.requested and len(save.seal.node_ranks) < save.seal.world_size:
                threading.Thread(target=self._mark_failure_later, args=[save], daemon=True).start()

    def _mark_failure_later(self, save: Save) -> None:
        """Tells the other nodes of a failed write once the disk has room for that. It runs without the lock.

        They keep their slots for it until they hear, or a later save is committed, which takes a slot.
        """
        commit, deadline = Commit(self.folder, save.seal), time.monotonic() + self._policy().timeout
        while time.monotonic() < deadline:
            time.sleep(_MARKER_RETRY_SECONDS)
            is_overtaken = self.newest is not None and self.newest.id > save.id
            if is_overtaken or save.disk is not Disk.FAILED or not self._slots.ledger.trainers:
                return
            with suppress(OSError, CheckpointError):
                if commit.mark_failed_if_awaited():
                    return

    def _write(self, save: Save) -> None:
        """Writes the files of this node's ranks that the folder lacks, and adds a pending commit."""
        started, commit = time.monotonic(), Commit(self.folder, self._slots.ledger.seal_to_write(save))
        first_try = save.seal.storage == pb.DISK and not save.disk_failed
        self._pending.pop(save.id, None)
        self._slots.ledger.start_write(save)
        self._fence.check(save)
        with self._slots.unlocked():
            written = commit.prepare_folder()
        for slot in self._slots.ledger.slots_of(save.id):
            if written is not None and slot.rank not in written:
                nbytes = self._write_rank(commit, slot, verify=not first_try)
                self._counters.persisted_bytes += nbytes
        self._slots.ledger.finish_write(save)
        now = time.monotonic()
        self._pending[save.id] = _PendingCommit(save, commit, first_try, now - started, now)
        self._slots.publish()

    def _write_rank(self, commit: Commit, slot: Slot, *, verify: bool) -> int:
        """Writes one rank's data and then its index, and returns how many bytes of data that took.

        Another thread takes the checksums meanwhile.
        """
        seal = self._slots.seal_of(slot)
        try:
            if verify:
                self._verify(commit, slot)
            segment = self._slots.segments[slot]
            with self._slots.unlocked():
                commit.write_data(slot.rank, segment.data(seal)[seal.frozen_size :])
            self._slots.checksummer.finish_index(slot, commit.save)
            self._slots.scanner.scan(slot)
            finding = self._slots.ledger.saves[commit.save].findings.get(slot.rank, UNSCANNED)
            segment = self._slots.segments[slot]
            with self._slots.unlocked():
                index, nbytes = Index(str(segment.path), segment.index(seal)), seal.size - seal.frozen_size
                if seal.frozen_size:
                    nbytes += self.frozen_files.store(commit, index, segment.data(seal)[: seal.frozen_size])
                commit.write_finding(slot.rank, finding)
                commit.write_index(slot.rank, index.data)
            return nbytes
        except Exception as error:
            if not slot.replica:
                if isinstance(error, DamagedError):
                    self.rotten.add(commit.save)
                with self._slots.unlocked():
                    commit.give_up(slot.rank)
            raise

    def _verify(self, commit: Commit, slot: Slot) -> None:
        """Raises if a slot fails its checksums, so that a rotten save cannot replace a good one on disk."""
        self._slots.checksummer.finish_index(slot, commit.save)
        segment, seal = self._slots.segments[slot], self._slots.seal_of(slot)
        with self._slots.unlocked():
            index = Index(str(segment.path), segment.index(seal))
            if checksums(segment.view, index) != index.checksums.tolist():
                raise DamagedError(f"{segment.path} is damaged: it fails its checksums")

    def _write_from_replicas(self, pending: _PendingCommit) -> None:
        """Writes missing parts from the replicas here, once each, for their node may be lost."""
        save, now = pending.save, time.monotonic()
        due = [
            slot
            for slot in self._slots.ledger.slots_of(save.id, replicas=True)
            if pending.replica_write_at.setdefault(slot.rank, now + _STAND_IN_SECONDS + pending.took) <= now
        ]
        if not due or save.disk is not Disk.WRITTEN:
            return
        self._slots.ledger.start_write(save)
        for slot in due:
            pending.replica_write_at[slot.rank] = math.inf
            with self._slots.unlocked():
                written = pending.commit.prepare_folder()
            if written is not None and slot.rank not in written:
                try:
                    self._write_rank(pending.commit, slot, verify=True)
                except (OSError, CheckpointError) as error:  # its own node may yet write it
                    self.last_error = (
                        f"Rank {slot.rank}'s replica of step {save.step} was not written: {error}"
                    )
                    log.error("%s", self.last_error)
        self._slots.ledger.finish_write(save)
        pending.since += time.monotonic() - now
        pending.may_be_last = True
        self._slots.publish()

    def _release_replicas(self, pending: _PendingCommit) -> None:
        """Tells the ledger once no replica here has yet to stand in."""
        save, ledger = pending.save, self._slots.ledger
        times = (pending.replica_write_at.get(slot.rank) for slot in ledger.slots_of(save.id, replicas=True))
        if save.owes_replicas and all(at == math.inf for at in times):
            ledger.finish_replica_writes(save)
            self._slots.publish()

    def _poll(self, save: Save) -> None:
        """Looks once at a pending commit, and then finishes it, gives it up, or sets the next look."""
        pending, policy, requested = self._pending[save.id], self._policy(), save.requested
        if save.error:
            raise CheckpointError(save.error)
        under_way = self._under_way()
        with self._slots.unlocked():
            status = self._advance(pending, requested)
            if status is CommitStatus.OVERTAKEN and requested:  # a full disk takes no marker of a failure
                retention = RetentionPolicy.of(policy, pending.commit.seal)
                if was_removed_uncommitted(self.folder, retention, pending.commit.seal):
                    raise CheckpointError("another node could not write its part")
        waited = time.monotonic() - pending.since
        if status in (CommitStatus.COMMITTED, CommitStatus.OVERTAKEN):
            self._fence.check(save)
            if (
                status is CommitStatus.COMMITTED and save.awaits_verdict
            ):  # the job may have died before its vote
                with self._slots.unlocked():
                    finding = pending.commit.finding()
                self._slots.ledger.judge(save.id, finding)
            under_way += self._under_way()  # with the way back, if that verdict has sent one to disk
            # A newer job on other nodes has its own policy, and saves of its own under way.
            may_prune = self._slots.ledger.owner <= self._slots.ledger.attempt
            # Rank 0's node is the committer unless it is late, and then it finishes what a dead one has left.
            if pending.published or 0 in pending.commit.seal.node_ranks:
                with self._slots.unlocked():
                    self._clean_up(pending.commit, policy, under_way, may_prune=may_prune)
                if not pending.published or self._metadata.first_schema.attachments:
                    self.assembler.wake()
            self._finish(save, promoted_meanwhile=save.requested != requested)
        elif status is CommitStatus.WAITING and not save.requested and self._outdated(save, waited):
            del self._pending[save.id]
            self._slots.ledger.abandon_write(save)
            self._slots.publish()
        elif status is CommitStatus.WAITING and waited > policy.timeout:
            raise CheckpointError(f"the other nodes' parts did not appear there in {policy.timeout:g} s")
        else:
            if status is CommitStatus.WAITING:
                pending.may_be_last = False
                self._write_from_replicas(pending)
                self._release_replicas(pending)
            pending.next_poll = time.monotonic() + min(max(waited / 10, _POLL[0]), _POLL[1])

    def _under_way(self) -> list[SaveId]:
        """Returns the saves whose files must not be taken for those of a failed one."""
        ledger = self._slots.ledger
        from_here = (
            save.id
            for save in ledger.saves.values()
            if (save.requested or save.promoted) and (save.needs_slots or save.disk is Disk.WRITTEN)
        )
        return [*from_here, *ledger.chosen_by_script]

    def _advance(self, pending: _PendingCommit, requested: bool) -> CommitStatus:
        """Commits the save if all parts are there and it is this node's turn. Returns how it then stands."""
        commit = pending.commit
        # Another node's failure may be that of an earlier try, which it is about to repeat.
        overdue = requested and time.monotonic() > pending.since + _WAIT_FOR_OTHER_NODES
        status = commit.status(heed_failures=pending.first_try or overdue)
        if status is CommitStatus.READY:
            pending.ready_since = pending.ready_since or time.monotonic()
            # Rank 0's node may have left before the last part of a rescue came.
            delay = 0 if pending.may_be_last and not requested else _commit_delay(commit.seal)
            if time.monotonic() < pending.ready_since + delay:
                return status
            try:
                commit.publish(self._metadata, rescued=not requested and commit.seal.storage != pb.DISK)
            except (DamagedError, FileNotFoundError):  # a newer save may have swept the files away
                if commit.status(heed_failures=False) is not CommitStatus.OVERTAKEN:
                    raise
                return CommitStatus.OVERTAKEN
            pending.published = True
            return CommitStatus.COMMITTED
        if status is CommitStatus.COMMITTED:
            commit.folder.sync()  # its committer may not have yet
            if requested and commit.seal.storage != pb.DISK:
                commit.promote()
        return status

    def _clean_up(self, commit: Commit, policy: pb.Run, under_way: list[SaveId], *, may_prune: bool) -> None:
        """Prunes after a commit. The save is safe whatever happens here, and the next commit tries again."""
        try:
            if commit.folder.list():
                commit.remove_superseded(self._metadata)
            if may_prune:
                retention = RetentionPolicy.of(policy, commit.seal)
                is_chosen = commit.save in self._slots.ledger.chosen_by_script
                self._pruner.prune(retention, commit.seal, under_way, keeps_committed=is_chosen)
            self.prune_error = ""
            if may_prune and (steps := self._pruner.unseen):
                self.prune_error = (
                    f"Another job saved step {max(steps)} to {self.folder.location} after this one had "
                    "restored. "
                    "Its saves stay until this job has passed them, but a restart resumes this job's"
                )
        except (OSError, CheckpointError) as error:
            self.last_error = f"Old saves in {self.folder.location} were not removed: {error}"
            self.prune_error = self.last_error
            log.warning("%s", self.last_error)
            with self._slots.changed:
                self._counters.failures["prune"] += 1

    def _finish(self, save: Save, *, promoted_meanwhile: bool) -> None:
        """Records a commit, and stops waiting for newer rescues that the other nodes have passed over."""
        pending = self._pending.pop(save.id)
        self._counters.persists.add(pending.took + time.monotonic() - pending.since)
        self._slots.ledger.commit(save, promoted_meanwhile=promoted_meanwhile)
        for newer in self._pending.values():
            # Every node rescues from its newest save down. Only a replica's part may come later.
            may_come = newer.save.complete or newer.save.seal.replicas
            if not save.requested and newer.save.id > save.id and not may_come:
                newer.passed_over, newer.next_poll = True, 0.0
        if self.newest is None or save.id > self.newest.id:
            self.newest = save
        log.info("Committed step %d to %s", save.seal.step, self.folder.location)
        self._slots.publish()

    def _outdated(self, save: Save, waited: float) -> bool:
        """Returns whether a rescue has waited too long, or a newer save has been committed."""
        is_overtaken = self.newest is not None and self.newest.id > save.id and not save.needs_slots
        return waited > self._policy().timeout or is_overtaken


def _patience(pending: _PendingCommit, *, leaving: bool) -> float:
    """Returns the seconds after its write for which a rescue's missing parts are waited for."""
    may_stand_in = any(map(math.isfinite, pending.replica_write_at.values()))
    return _LATE_LISTING if leaving and not may_stand_in else max(_WAIT_FOR_OTHER_NODES, 3 * pending.took)


def _commit_delay(seal: pb.Seal) -> float:
    """Returns the seconds for which this node leaves the commit to rank 0's.

    A large job takes longer to commit, and its nodes must not all step in at once.
    """
    first = min(seal.node_ranks, default=1)
    return _LEADER_SECONDS * (1 + (seal.world_size + first) // _RANKS_PER_DELAY) if first else 0
