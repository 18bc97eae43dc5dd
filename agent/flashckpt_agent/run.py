"""A run joins the ledger, the slots, the persister and the replication of one folder on this node."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from flashckpt_agent.counters import Counters
from flashckpt_agent.disk.persister import Persister
from flashckpt_agent.ledger import Disk, Ledger, Peers, Save, Slot, slot_choice
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.memory.slots import Slots
from flashckpt_proto import slot_files
from flashckpt_proto.catalog import newest_manifest
from flashckpt_proto.errors import CheckpointError, DeadlineError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SaveId, compared_fields
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder

if TYPE_CHECKING:
    from flashckpt_agent.peers.replication_service import ReplicationService


class DurableSave(NamedTuple):
    """A save on disk, as the status and the metrics show it."""

    save: SaveId
    step: int
    time: float


class Run:
    """One run on this node. Its methods are called with the lock held, unless they say otherwise."""

    def __init__(
        self, policy: pb.Run, folder: Folder, store: Segments, lock: threading.Lock, counters: Counters
    ) -> None:
        self.ledger = Ledger(policy)
        self.slots = Slots(self.ledger, store, lock)
        if isinstance(folder, LocalFolder):
            folder = replace(
                folder, umask=lambda: self.policy.umask if self.policy.HasField("umask") else None
            )
        self.persister = Persister(self.slots, folder, lambda: self.policy, counters)
        self.slots.on_verdict = self.persister.wake
        self.is_promised = False  # to another process that has asked for its slots
        self.was_opened = False
        self.may_be_of_another_container = False  # then its path may mean another folder here
        self._newest_attempt = 0  # that has opened it
        self.replication: ReplicationService | None = None
        self.jobs = {policy.job}  # the launchers that may flush it
        self.idle_since = time.monotonic()
        self.known_since = time.time()
        self._counters = counters
        self._found_on_disk: DurableSave | None = None
        self._last_failed = NO_SAVE

    @property
    def policy(self) -> pb.Run:
        return self.ledger.policy

    @property
    def trainers(self) -> Mapping[str, pb.Trainer]:
        return self.ledger.trainers

    def find_newest_on_disk(self) -> None:
        """Finds the newest save that was on disk before, for the reports alone. Called without the lock."""
        with suppress(OSError, CheckpointError):
            if manifest := newest_manifest(self.persister.folder):
                self._found_on_disk = DurableSave(manifest.id, manifest.step, manifest.time)

    @property
    def durable(self) -> DurableSave | None:
        """The newest save on disk."""
        newest = self.persister.newest
        written = DurableSave(newest.id, newest.seal.step, newest.seal.time) if newest else None
        return max(filter(None, (written, self._found_on_disk)), default=None)

    @property
    def has_unwritten_save(self) -> bool:
        """Whether freeing the memory would lose a save that can still be written."""
        return not self.ledger.all_written() and not self._is_beyond_rescue(self.ledger.failed_newest_write())

    def note_failure(self, save: SaveId, error: str) -> None:
        """Counts a save that failed before the disk: once, however many ranks hear of it."""
        if error and save > self._last_failed:
            self._last_failed, self.persister.last_error = save, error
            self._counters.failures["save"] += 1

    def publish(self) -> None:
        """Acts on a change of the ledger: updates the slots, and starts any write or delivery."""
        self.slots.publish()
        self.wake()

    def wake(self) -> None:
        """Starts the scanner, the persister and the sender if they have work."""
        self.slots.scanner.wake()
        self.persister.wake()
        if self.replication:
            self.replication.wake()

    def start_replication(self, trainer: pb.Trainer) -> str:
        """Opens the peer port if the trainer asks for replicas, and returns its address, or else ""."""
        if not trainer.HasField("peering"):
            return ""
        # It is imported here so that an agent without replicas starts sooner.
        from flashckpt_agent.peers.replication_service import ReplicationService

        self.ledger.update_trainer(trainer)
        self.replication = self.replication or ReplicationService(self.slots, self.trainers)
        return self.replication.listen(trainer.peering)

    def join(self, trainer: pb.Trainer) -> None:
        self.ledger.join(trainer)
        self.jobs.add(trainer.run.job)
        if trainer.attempt and not trainer.rank:
            self.persister.assembler.wake()
        self.was_opened, self._newest_attempt = True, max(self._newest_attempt, trainer.attempt)

    def leave(self, token: str, *, clean: bool) -> bool:
        """Removes a trainer that has closed or died. Returns whether its job has ended well."""
        self.slots.tickets.revoke_all()
        ended_well = self.ledger.leave(token, clean=clean)
        self.idle_since = time.monotonic()
        self.publish()
        return ended_well

    def persist(self, trainer: pb.Trainer, save: SaveId) -> bool:
        """Queues a save for the disk as its trainer closes. Returns False if it is no longer in memory."""
        self.slots.tickets.revoke_all()
        self.ledger.depart(trainer.attempt, trainer.rank)  # so that no other rank waits for its next save
        in_memory = self.ledger.request(save)
        self.publish()
        return in_memory

    def promote(self, save: SaveId) -> bool:
        """Queues a save for the disk. Returns False if it is no longer in memory."""
        self.slots.tickets.revoke_all()
        in_memory = self.ledger.choose(save)
        self.publish()
        return in_memory

    def news(self, trainer: pb.Trainer, *, until_written: bool, until_assembled: bool) -> pb.News:
        """Returns the news once this node's saves are scanned, and the request's conditions hold."""
        for slot in self.ledger.slots_to_scan():
            self.slots.scanner.scan(slot)

        def are_written() -> bool:
            return not any(save.promoted and save.needs_slots for save in self.ledger.saves.values())

        if until_written and not self.slots.changed.wait_for(are_written, trainer.run.timeout):
            raise DeadlineError(f"The agent is still writing to {self.policy.directory}.")
        news = self.ledger.news(trainer)
        if until_assembled:
            news.files_error = self.persister.assembler.wait(trainer.run.timeout)
        return news

    def finish_adoption(self) -> None:
        """Does what the deaths of trainers would have caused, had an agent been running at the time."""
        for slot in slot_choice.orphaned_slots(self.ledger):
            self.slots.discard(slot)
        self.ledger.finish_adoption()
        if not self.may_be_of_another_container:
            self.persister.assembler.wake()
        self.publish()

    def rescue(self) -> None:
        """Queues the saves that a restarted job might need for the disk, unless the policy forbids it."""
        self.slots.tickets.revoke_all()
        self.ledger.rescue()
        self.publish()

    def flush(self, deadline: float, *, leaving: bool = False) -> None:
        """Waits until the disk is up to date, and raises if the newest write failed.

        A launcher is `leaving`, and does not wait for the other nodes' parts of a rescue.
        """
        while self.persister.behind(leaving=leaving) or self.slots.scanner.is_running:
            if time.monotonic() > deadline:
                raise DeadlineError(f"The agent is still writing to {self.policy.directory}.")
            self.slots.changed.wait(0.25)
        if (failed := self.ledger.failed_newest_write()) and not self._is_beyond_rescue(failed):
            raise CheckpointError(failed.disk_error)

    def free(self) -> None:
        """Gives the memory back, unless someone is using it."""
        for slot in slot_choice.slots_to_free(self.ledger):
            self.slots.discard(slot)

    def promise(self, promised: bool) -> None:
        """Tells whoever asks for the slots whether it is worth waiting for them."""
        self.is_promised = promised
        for segment in self.slots.segments.values():
            slot_files.promise(segment.fd, promised)

    def let_go(self) -> bool:
        """Leaves the slots' files to another process. Returns False while they are still in use here."""
        for slot in slot_choice.slots_to_free(self.ledger):
            if slot.sealed:
                self.ledger.remove(slot)
                self.slots.segments.pop(slot).close()
            else:
                self.slots.discard(slot)
        if self.replication:
            self.replication.maintain()
        return not self.ledger.slots

    def progress(self, save_id: SaveId) -> pb.Progress:
        """Tells a trainer how far a save has come. Of an unknown save, it says whether a newer one has."""
        save = self.ledger.saves.get(save_id)
        if save is None or (save.replicas and not (save.seals or save.error or save.is_accepted_for_disk)):
            newer = self.ledger.newest_replicated()
            return pb.Progress(
                save=save_id.message(),
                complete=self.ledger.newest_complete > save_id,
                replicated=newer is not None and newer.id > save_id,
            )
        reply = pb.Progress(
            save=save_id.message(),
            known=True,
            node_sealed=save.node_sealed or save.is_accepted_for_disk,
            complete=save.complete,
            committed=save.disk is Disk.COMMITTED and save.requested,
            error=save.error,
            disk_error=save.disk_error,
            prune_error=self.persister.prune_error if save.disk is Disk.COMMITTED else "",
            delivered=save.delivered,
            peer_error=save.peer_error,
            replicated=save.peers is Peers.REPLICATED,
            awaits_verdict=save.awaits_verdict,
            to_disk=save.is_chosen_for_disk,
        )
        if finding := save.verdict or save.node_finding:
            reply.finding.CopyFrom(finding._replace(tolerated=None).message())
        if save.peers is Peers.GIVEN_UP:
            reply.unreplicated = save.peer_error or "It was given up before the agent started again."
            if fallback := self.ledger.newest_replicated():
                reply.replicated_step = fallback.step
        if save.node_sealed and not save.complete:
            for seal in save.seals.values():
                reply.claims.update(compared_fields(seal))
        return reply

    def status(self) -> pb.RunStatus:
        """Describes the run for `flashckpt status` and the metrics."""
        self.slots.tickets.notice_claims()
        saves = [save for _, save in sorted(self.ledger.saves.items()) if save.seals]
        held = [save for save in saves if save.complete and self.ledger.in_memory(save)]
        pending = (Disk.WANTED, Disk.WRITING, Disk.WRITTEN)
        replicated = self.ledger.newest_replicated()
        return pb.RunStatus(
            directory=self.policy.directory,
            policy=self.policy,
            trainers=len(self.trainers),
            slots=[
                self._slot_status(slot) for slot in sorted(self.slots.segments, key=lambda slot: slot.rank)
            ],
            memory_step=held[-1].seal.step if held else None,
            disk_step=self.durable.step if self.durable else None,
            pending_steps=[save.seal.step for save in saves if save.disk in pending],
            last_error=self.persister.last_error,
            peer_step=replicated.step if replicated else None,
            peer_problems=self.replication.problems() if self.replication else [],
        )

    def _is_beyond_rescue(self, save: Save | None) -> bool:
        """Returns whether a save's slots are damaged, and a later job has had the chance to hear of that."""
        return (
            save is not None and save.id in self.persister.rotten and save.id.attempt < self._newest_attempt
        )

    def _slot_status(self, slot: Slot) -> pb.SlotStatus:
        status = pb.SlotStatus(rank=slot.rank, capacity=self.slots.segments[slot].capacity)
        if slot.save and slot.sealed:
            status.state = "complete" if self.ledger.saves[slot.save].complete else "sealed"
            status.step = self.slots.seal_of(slot).step
        else:
            status.state = "reserved" if slot.save else "free"
        if slot.replica:
            status.state = "replica"
        return status
