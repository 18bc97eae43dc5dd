"""The node holds all runs of this agent, from their adoption or first trainer to the freeing of their memory.

One lock guards them all. Nothing that can take long, such as touching the storage, happens under it.
"""

import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from flashckpt_agent import leases
from flashckpt_agent.adoption import Adoption
from flashckpt_agent.counters import Counters
from flashckpt_agent.ledger import Slot, slot_choice
from flashckpt_agent.memory.budget import Room
from flashckpt_agent.memory.job_limit import job_room
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.object_store_worker.registry import WorkerRegistry
from flashckpt_agent.retirement import folder_is_gone, retire, retire_any
from flashckpt_agent.run import Run
from flashckpt_agent.scheduling import lower_priority, running_on
from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import run_key

log = logging.getLogger(__name__)

_LEFTOVER_SECONDS = 5.0
_HEAD_START = 0.002  # seconds for the seal's reply to leave before checksums want the GIL


class Node:
    """Adopts, finds and frees the runs. Its methods take the lock themselves, unless they say otherwise."""

    def __init__(self, runtime: Path, store: Segments) -> None:
        self.token = secrets.token_hex(8)
        self.lock = threading.Lock()
        self.runs: dict[str, Run] = {}
        self.store = store
        self.counters = Counters()
        self.object_stores = WorkerRegistry(runtime)
        self._runtime = runtime
        self._adoption = Adoption(self, self._run)
        self._checksum_pool = ThreadPoolExecutor(
            max(1, min(8, len(os.sched_getaffinity(0)) // 2)), "checksum", lower_priority
        )

    def adopt(self) -> None:
        """Takes over what an earlier agent left: slots, pending writes, and living trainers."""
        living = list(leases.living(self._runtime))
        with self.lock:
            self._adoption.take(self.store.left_behind())
        for key in {run_key(trainer.run) for trainer in living}:
            segments = self._adoption.fetch(key)
            with self.lock:
                self._adoption.take(segments)
        with self.lock:
            for trainer in living:
                with suppress(CheckpointError):  # it has ended this instant
                    self.join(trainer)
            for run in self.runs.values():
                run.finish_adoption()

    @contextmanager
    def holding(self, key: str, *, for_open: bool = False) -> Iterator[None]:
        """Takes the lock for a trainer's call, after fetching the run's slots if another agent has them."""
        with self._adoption.turn(key):
            segments = self._adoption.fetch(key)
            self.lock.acquire()
        try:
            if segments and (old := self.runs.get(key)) and not old.trainers:
                del self.runs[key]
            adopted = self._adoption.take(segments)
            self._adoption.note_interest(key)
            if for_open:
                yield  # first, so that a trainer which has outlived its agent keeps its reservation
            for run in adopted:
                run.finish_adoption()
            if not for_open:
                yield
        finally:
            self.lock.release()

    def withheld(self, key: str) -> pb.Seal | None:
        """Returns a save of the run that another agent did not hand over. The lock is held."""
        return self._adoption.withheld.get(key)

    def join(self, trainer: pb.Trainer) -> str:
        """Registers a trainer, and returns the address of its peer port, if any. The lock is held."""
        run = self._run(trainer.run)
        if trainer.token not in run.trainers:
            leases.watch(self._runtime, trainer.token, lambda: self._on_lease_end(run, trainer.token))
            run.join(trainer)
            if self.store.on_demand:  # a service keeps the CPUs that its operator gave it
                run.slots.job_cpus = sorted({cpu for other in run.trainers.values() for cpu in other.cpus})
        if trainer.access and trainer.attempt >= run.ledger.attempt:
            self.object_stores.remember(trainer.run, trainer.access)
        return run.start_replication(trainer)

    def checksum(self, run: Run, slot: Slot) -> None:
        """Has a sealed slot checksummed in the background. The lock is held."""
        save = slot.save
        if (next_to_send := run.ledger.oldest_pending()) and next_to_send.id == save:
            return  # the sender computes them as it streams the slot to the peers

        def work() -> None:
            time.sleep(_HEAD_START)
            # Whoever reads the slot reports any damage.
            with running_on(run.slots.job_cpus), self.lock, suppress(DamagedError):
                run.slots.checksummer.finish_index(slot, save, urgent=False)

        self._checksum_pool.submit(work)

    def reclaim(self, timeout: float) -> bool:
        """Frees the idle runs that can spare their memory. Returns whether any memory came free."""
        self._adoption.take_abandoned()
        with self.lock:
            idle = [run for run in self.runs.values() if not run.trainers and run.ledger.slots]
        return retire_any(idle, timeout)

    def free_leftovers(self) -> None:
        """Frees the rescued runs of earlier jobs, if Slurm will kill this agent before they could expire."""
        if "SLURM_STEP_ID" in os.environ:
            with self.lock:
                left = [run for run in self.runs.values() if not run.was_opened and run.policy.rescue]
            for run in left:
                retire_any([run], _LEFTOVER_SECONDS)

    def expire(self, idle_timeout: float) -> None:
        """Forgets the runs that have ended, and retires those that have been idle for too long."""
        with self.lock:
            self._adoption.hand_over()
            for key, run in list(self.runs.items()):
                if run.replication:
                    run.replication.maintain()
                if run.trainers:
                    run.persister.wake()  # so that an ousted job hears of it at its next save
                if run.trainers or run.persister.running:
                    continue
                if not run.ledger.slots:
                    del self.runs[key]
                elif time.monotonic() - run.idle_since > idle_timeout:
                    run.idle_since = time.monotonic()
                    threading.Thread(target=retire, args=(run,), name="retire", daemon=True).start()
            self.object_stores.keep_only(self.runs)

    def drain(self) -> bool:
        """Rescues every run before the agent ends, and returns whether all writes succeeded.

        Memory that is still needed stays for the next agent.
        """
        with self.lock:
            runs, started, succeeded = list(self.runs.values()), time.monotonic(), True
            for run in runs:
                run.promise(True)
                run.rescue()
            for run in runs:
                try:
                    run.flush(started + run.policy.timeout)
                except CheckpointError as error:
                    log.error("%s", error)
                    succeeded = False
                if not run.has_unwritten_save:
                    run.free()
        for run in runs:
            if run.ledger.slots and folder_is_gone(run):
                with self.lock:
                    run.free()
        with self.lock:
            self.object_stores.keep_only([key for key, run in self.runs.items() if run.ledger.slots])
        return succeeded

    def promise_all(self) -> None:
        """Tells a successor that this agent is ending, so that it waits for the slots."""
        with self.lock:
            for run in self.runs.values():
                run.promise(True)

    def relink(self) -> None:
        """Copies the needed slots whose files were deleted, or their saves would end with this process."""
        with self.lock:
            for run in list(self.runs.values()):
                for slot in list(run.slots.segments):
                    if slot.sealed and slot in run.slots.segments and slot_choice.needed(run.ledger, slot):
                        with suppress(CheckpointError):
                            run.slots.relink(slot)

    def _run(self, policy: pb.Run) -> Run:
        """Returns the run that `policy` names, which is made if it is new. The lock is held."""
        key = run_key(policy)
        if key not in self.runs:
            run = Run(policy, self.object_stores.folder(policy), self.store, self.lock, self.counters)
            self.runs[key], run.slots.job_room = run, partial(self._job_room, run)
            threading.Thread(target=run.find_newest_on_disk, name="find-newest", daemon=True).start()
        return self.runs[key]

    def _job_room(self, run: Run) -> Room | None:
        return job_room(
            run.slots, (other.slots for other in self.runs.values()), self.store.default_job_limit
        )

    def _on_lease_end(self, run: Run, token: str) -> None:
        """Handles the end of a trainer's lease, which is a crash unless the trainer has closed the run."""
        with self.lock:
            if token in run.trainers:
                log.info("Rank %d of %s has died", run.trainers[token].rank, run.policy.directory)
                self.counters.failures["trainer"] += 1
                run.leave(token, clean=False)
