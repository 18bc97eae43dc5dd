"""The node holds all runs of this agent, from their adoption or first trainer to the freeing of their memory.

One lock guards them all. Nothing that can take long, such as touching the storage, happens under it.
"""

import logging
import os
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from flashckpt_agent import leases
from flashckpt_agent.counters import Counters
from flashckpt_agent.disk.commit import FolderGoneError, check_run
from flashckpt_agent.ledger import Slot, slot_choice
from flashckpt_agent.memory.segments import Segment, Segments
from flashckpt_agent.object_store_worker.registry import WorkerRegistry
from flashckpt_agent.run import Run
from flashckpt_agent.scheduling import lower_priority
from flashckpt_proto import slot_tickets
from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import run_key

log = logging.getLogger(__name__)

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
        self._checksum_pool = ThreadPoolExecutor(
            max(1, min(8, len(os.sched_getaffinity(0)) // 2)), "checksum", lower_priority
        )

    def adopt(self) -> None:
        """Takes over what an earlier agent left: slots, pending writes, and living trainers."""
        with self.lock:
            headers = {}
            for segment in self.store.left_behind():
                if found := _adoptable_header(segment):
                    headers[segment] = found
                else:
                    segment.remove()
            for segment in sorted(headers, key=lambda segment: headers[segment].record.seal.attempt):
                policy = headers[segment].record.run
                run = self._run(policy)
                run.jobs.add(policy.job)
                self.checksum(run, run.slots.adopt(segment, headers[segment]))
            for trainer in leases.living(self._runtime):
                with suppress(CheckpointError):  # it has ended this instant
                    self.join(trainer)
            for run in self.runs.values():
                run.finish_adoption()

    def join(self, trainer: pb.Trainer) -> str:
        """Registers a trainer, and returns the address of its peer port, if any. The lock is held."""
        run = self._run(trainer.run)
        if trainer.token not in run.trainers:
            leases.watch(self._runtime, trainer.token, lambda: self._on_lease_end(run, trainer.token))
            run.join(trainer)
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
            with self.lock, suppress(DamagedError):  # whoever reads the slot reports the damage
                run.slots.finish_index(slot, save, urgent=False)

        self._checksum_pool.submit(work)

    def retire(self, run: Run) -> CheckpointError | None:
        """Rescues and frees a run that has no trainers. Returns the error that made it keep the memory."""
        with self.lock:
            failure = None
            run.rescue()
            try:
                run.flush(time.monotonic() + run.policy.timeout)
            except CheckpointError as error:
                failure = error
            run.idle_since = time.monotonic()
            if run.ledger.all_written() or not run.policy.rescue:
                run.free()
                return None
        if not _folder_is_gone(run):
            return failure
        with self.lock:
            run.free()
        return None

    def reclaim(self) -> bool:
        """Frees the idle runs that can spare their memory. Returns whether any memory came free."""
        before = self.store.budget.used
        with self.lock:
            idle = [run for run in self.runs.values() if not run.trainers and run.ledger.slots]
        for run in idle:
            if run.policy.rescue or _folder_is_gone(run):
                self.retire(run)
        return self.store.budget.used < before

    def expire(self, idle_timeout: float) -> None:
        """Forgets the runs that have ended, and retires those that have been idle for too long."""
        with self.lock:
            for key, run in list(self.runs.items()):
                if run.replication:
                    run.replication.maintain()
                if run.trainers or run.persister.running:
                    continue
                if not run.ledger.slots:
                    del self.runs[key]
                elif time.monotonic() - run.idle_since > idle_timeout:
                    run.idle_since = time.monotonic()
                    threading.Thread(target=self.retire, args=(run,), name="retire", daemon=True).start()
            self.object_stores.keep_only(self.runs)

    def drain(self) -> bool:
        """Rescues every run before the agent ends, and returns whether all writes succeeded.

        Memory that is still needed stays for the next agent.
        """
        with self.lock:
            runs, started, succeeded = list(self.runs.values()), time.monotonic(), True
            for run in runs:
                run.rescue()
            for run in runs:
                try:
                    run.flush(started + run.policy.timeout)
                except CheckpointError as error:
                    log.error("%s", error)
                    succeeded = False
                if run.ledger.all_written():
                    run.free()
        for run in runs:
            if run.ledger.slots and _folder_is_gone(run):
                with self.lock:
                    run.free()
        with self.lock:
            self.object_stores.keep_only([key for key, run in self.runs.items() if run.ledger.slots])
        return succeeded

    def relink(self) -> None:
        """Copies the needed slots whose files were deleted, or their saves would end with this process."""
        with self.lock:
            for run in self.runs.values():
                for slot in list(run.slots.segments):
                    if slot.sealed and slot_choice.needed(run.ledger, slot):
                        with suppress(CheckpointError):
                            run.slots.relink(slot)

    def _run(self, policy: pb.Run) -> Run:
        """Returns the run that `policy` names, which is made if it is new."""
        key = run_key(policy)
        if key not in self.runs:
            self.runs[key] = Run(
                policy, self.object_stores.folder(policy), self.store, self.lock, self.counters
            )
            threading.Thread(
                target=self.runs[key].find_newest_on_disk, name="find-newest", daemon=True
            ).start()
        return self.runs[key]

    def _on_lease_end(self, run: Run, token: str) -> None:
        """Handles the end of a trainer's lease, which is a crash unless the trainer has closed the run."""
        with self.lock:
            if token in run.trainers:
                log.info("Rank %d of %s has died", run.trainers[token].rank, run.policy.directory)
                self.counters.failures["trainer"] += 1
                run.leave(token, clean=False)


def _adoptable_header(segment: Segment) -> header.Header | None:
    """Returns the header of a segment that an earlier agent left, or None if the segment is of no use."""
    with suppress(OSError):  # a file system without such locks has had no tickets
        if slot_tickets.claim_is_under_way(segment.fd):
            return None  # its save is obsolete, and its trainer may yet write the header
    try:
        found = segment.read_header()
    except DamagedError as error:
        if segment.capacity:
            log.error("%s. It is dropped.", error)
        return None
    return None if found.state is header.State.EMPTY else found


def _folder_is_gone(run: Run) -> bool:
    """Returns whether a run's folder was deleted or replaced, and is not just out of this agent's sight."""
    try:
        check_run(run.persister.folder, run.policy.id)
    except FolderGoneError:
        return not run.policy.device or _device(Path(run.policy.directory)) == run.policy.device
    except OSError:
        pass
    return False


def _device(path: Path) -> int | None:
    """Returns the device of the nearest folder that exists. It differs where a share is not mounted."""
    for folder in (path, *path.parents):
        try:
            return folder.stat().st_dev
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            break
    return None
