"""One run on this node: its trainers, its slots, and its way to disk. Called with the lock held."""

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from flashckpt_agent.counters import Counters
from flashckpt_agent.disk.persister import Persister
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.records import Disk, Peers, Slot
from flashckpt_proto.catalog import newest_manifest
from flashckpt_proto.errors import CheckpointError, DeadlineError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SaveId, claims
from flashckpt_proto.storage import Folder

if TYPE_CHECKING:
    from flashckpt_agent.peers.replication_service import ReplicationService


class Durable(NamedTuple):
    save: SaveId
    step: int
    time: float


class Run:
    def __init__(
        self, policy: pb.Run, folder: Folder, store: Segments, lock: threading.Lock, counters: Counters
    ) -> None:
        self.policy = policy  # of the last trainer that saved
        self.trainers: dict[str, pb.Trainer] = {}
        self.slots = Slots(store, lock)
        self.ledger = self.slots.ledger
        self.persister = Persister(self.slots, folder, lambda: self.policy, counters)
        self.station: ReplicationService | None = None
        self.jobs = {policy.job}
        self.idle_since = time.monotonic()
        self.known_since = time.time()
        self._crashed_attempt = 0
        self._counters = counters
        self._found: Durable | None = None
        self._last_failed = NO_SAVE

    def survey(self) -> None:
        """Finds the newest save that was on disk before, for the reports alone. Called without the lock."""
        with suppress(OSError, CheckpointError):
            if manifest := newest_manifest(self.persister.folder):
                self._found = Durable(manifest.id, manifest.step, manifest.time)

    @property
    def durable(self) -> Durable | None:
        """The newest save on disk."""
        newest = self.persister.newest
        written = Durable(newest.id, newest.seal.step, newest.seal.time) if newest else None
        return max(filter(None, (written, self._found)), default=None)

    def note_failure(self, save: SaveId, error: str) -> None:
        """Counts a save that failed before the disk: once, however many ranks hear of it."""
        if error and save > self._last_failed:
            self._last_failed, self.persister.last_error = save, error
            self._counters.failures["save"] += 1

    def publish(self) -> None:
        self.slots.publish()
        self.wake()

    def wake(self) -> None:
        self.persister.wake()
        if self.station:
            self.station.wake()

    def pair(self, trainer: pb.Trainer) -> str:
        """Takes a trainer's terms for the peers. Gives the address of the peer port, if it asks for one."""
        if not trainer.HasField("peering"):
            return ""
        from flashckpt_agent.peers.replication_service import (
            ReplicationService,  # most agents are spared its start-up time
        )

        self.trainers[trainer.token] = trainer
        self.station = self.station or ReplicationService(self.slots, self.trainers)
        return self.station.listen(trainer.peering)

    def join(self, trainer: pb.Trainer) -> None:
        self.trainers[trainer.token] = trainer
        self.jobs.add(trainer.run.job)
        self.ledger.arrive(trainer.attempt, trainer.rank)

    def leave(self, token: str, *, clean: bool) -> bool:
        """True if the job has ended well, so that its memory may go."""
        trainer = self.trainers.pop(token)
        self.ledger.depart(trainer.attempt, trainer.rank)
        self.slots.release(token)
        self.idle_since = time.monotonic()
        if not clean:
            self._crashed_attempt = trainer.attempt
        if not self.trainers or (not clean and trainer.attempt == self.ledger.attempt):
            self.rescue()
        self.publish()
        return not self.trainers and trainer.attempt > self._crashed_attempt

    def rescue(self) -> None:
        if self.policy.rescue:
            self.ledger.rescue()
            self.publish()

    def flush(self, deadline: float) -> None:
        """Waits until the disk is up to date, and raises if the newest write failed."""
        while self.persister.behind():
            if time.monotonic() > deadline:
                raise DeadlineError(f"The agent is still writing to {self.policy.directory}.")
            self.slots.changed.wait(0.25)
        ended = (Disk.COMMITTED, Disk.FAILED)
        tried = [save for save in self.ledger.saves.values() if save.disk in ended and not save.error]
        if tried and (newest := max(tried, key=lambda save: save.id)).disk is Disk.FAILED:
            raise CheckpointError(newest.disk_error)

    @property
    def on_disk(self) -> bool:
        """Whether this node's part of every save that may be the newest is written."""
        return all(save.disk is Disk.WRITTEN for save in self.ledger.at_risk())

    def free(self) -> None:
        """Gives the memory back, unless someone is using it."""
        busy = any(slot.growing for slot in self.ledger.slots)
        if not (self.trainers or busy or any(save.needs_slots for save in self.ledger.saves.values())):
            # Oldest first, so that a kill on the way never leaves an old save to pass for the newest.
            for slot in sorted(self.ledger.slots, key=lambda slot: slot.save or NO_SAVE):
                self.slots.discard(slot)

    def progress(self, save_id: SaveId) -> pb.Progress:
        save = self.ledger.saves.get(save_id)
        if save is None or (save.replicas and not (save.seals or save.error)):
            newer = self.ledger.newest_replicated()
            return pb.Progress(
                save=save_id.message(),
                complete=self.ledger.newest_complete > save_id,
                replicated=newer is not None and newer.id > save_id,
            )
        reply = pb.Progress(
            save=save_id.message(),
            known=True,
            node_sealed=save.node_sealed,
            complete=save.complete,
            committed=save.disk is Disk.COMMITTED and save.requested,
            error=save.error,
            disk_error=save.disk_error,
            delivered=save.delivered,
            peer_error=save.peer_error,
            replicated=save.peers is Peers.REPLICATED,
        )
        if save.peers is Peers.GIVEN_UP:
            reply.unreplicated = save.peer_error or "It was given up before the agent started again."
            if fallback := self.ledger.newest_replicated():
                reply.replicated_step = fallback.step
        if save.node_sealed and not save.complete:
            for seal in save.seals.values():
                reply.claims.update(claims(seal))
        return reply

    def status(self) -> pb.RunStatus:
        saves = [save for _, save in sorted(self.ledger.saves.items()) if save.seals]
        held = [save for save in saves if save.complete and self.ledger.in_memory(save)]
        pending = (Disk.WANTED, Disk.WRITING, Disk.WRITTEN)
        replicated = self.ledger.newest_replicated()
        return pb.RunStatus(
            directory=self.policy.directory,
            trainers=len(self.trainers),
            slots=[
                self._slot_status(slot) for slot in sorted(self.slots.segments, key=lambda slot: slot.rank)
            ],
            memory_step=held[-1].seal.step if held else None,
            disk_step=self.durable.step if self.durable else None,
            pending_steps=[save.seal.step for save in saves if save.disk in pending],
            last_error=self.persister.last_error,
            peer_step=replicated.step if replicated else None,
            peer_problems=self.station.problems() if self.station else [],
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
