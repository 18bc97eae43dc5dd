"""All runs on this node, from their adoption or first trainer to the freeing of their memory.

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
from flashckpt_agent.memory.segments import Segment, Segments
from flashckpt_agent.object_store_worker.keyring import Keyring
from flashckpt_agent.records import Slot
from flashckpt_agent.run import Run
from flashckpt_agent.scheduling import lower_priority
from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import run_key

log = logging.getLogger(__name__)

_HEAD_START = 0.002  # seconds for the seal's reply to leave before checksums want the GIL


class Node:
    def __init__(self, runtime: Path, store: Segments) -> None:
        self.token = secrets.token_hex(8)
        self.lock = threading.Lock()
        self.runs: dict[str, Run] = {}
        self.store = store
        self.counters = Counters()
        self.keyring = Keyring(runtime)
        self._runtime = runtime
        self._hashers = ThreadPoolExecutor(
            max(1, min(8, len(os.sched_getaffinity(0)) // 2)), "checksum", lower_priority
        )

    def adopt(self) -> None:
        """Takes over what an earlier agent left: slots, pending writes, and living trainers."""
        with self.lock:
            found = [entry for segment in self.store.left_behind() if (entry := _examine(segment))]
            for segment, head in sorted(found, key=lambda entry: entry[1].record.seal.attempt):
                run = self._run(head.record.run)
                run.policy = head.record.run
                run.jobs.add(run.policy.job)
                self.checksum(run, run.slots.adopt(segment, head))
            for trainer in leases.living(self._runtime):
                with suppress(CheckpointError):  # it has ended this instant
                    self.join(trainer)
            for run in self.runs.values():
                _settle(run)

    def join(self, trainer: pb.Trainer) -> str:
        """Gives the address of its peer port. Called with the lock held."""
        run = self._run(trainer.run)
        if trainer.token not in run.trainers:
            leases.watch(self._runtime, trainer.token, lambda: self._ended(run, trainer.token))
            run.join(trainer)
        if trainer.access and trainer.attempt >= run.ledger.attempt:
            self.keyring.remember(trainer.run, trainer.access)
        return run.pair(trainer)

    def checksum(self, run: Run, slot: Slot) -> None:
        """Starts on a sealed slot's checksums. Called with the lock held."""
        save = slot.save
        if (next_to_send := run.ledger.oldest_pending()) and next_to_send.id == save:
            return  # they are taken on its way to the peers

        def work() -> None:
            time.sleep(_HEAD_START)
            with self.lock, suppress(DamagedError):  # whoever needs the slot finds that again
                run.slots.finish_index(slot, save, urgent=False)

        self._hashers.submit(work)

    def retire(self, run: Run) -> CheckpointError | None:
        """Frees a run that has no trainers once the disk has what it should, or gives the reason why not."""
        with self.lock:
            failure = None
            run.rescue()
            try:
                run.flush(time.monotonic() + run.policy.timeout)
            except CheckpointError as error:
                failure = error
            run.idle_since = time.monotonic()
            if run.on_disk or not run.policy.rescue:
                run.free()
                return None
        if not _gone(run):
            return failure
        with self.lock:
            run.free()
        return None

    def reclaim(self) -> bool:
        """Frees the idle runs that can spare their memory. True if there were any."""
        before = self.store.budget.used
        with self.lock:
            idle = [run for run in self.runs.values() if not run.trainers and run.ledger.slots]
        for run in idle:
            if run.policy.rescue or _gone(run):
                self.retire(run)
        return self.store.budget.used < before

    def expire(self, idle_timeout: float) -> None:
        with self.lock:
            for key, run in list(self.runs.items()):
                if run.station:
                    run.station.tend()
                if run.trainers or run.persister.running:
                    continue
                if not run.ledger.slots:
                    del self.runs[key]
                elif time.monotonic() - run.idle_since > idle_timeout:
                    run.idle_since = time.monotonic()
                    threading.Thread(target=self.retire, args=(run,), name="retire", daemon=True).start()
            self.keyring.keep_only(self.runs)

    def drain(self) -> bool:
        """Rescues every run before the agent ends. Memory that is still needed stays for the next agent."""
        with self.lock:
            runs, started, sound = list(self.runs.values()), time.monotonic(), True
            for run in runs:
                run.rescue()
            for run in runs:
                try:
                    run.flush(started + run.policy.timeout)
                except CheckpointError as error:
                    log.error("%s", error)
                    sound = False
                if run.on_disk:
                    run.free()
        for run in runs:
            if run.ledger.slots and _gone(run):
                with self.lock:
                    run.free()
        with self.lock:
            self.keyring.keep_only([key for key, run in self.runs.items() if run.ledger.slots])
        return sound

    def relink(self) -> None:
        """Gives names back to the saves that have lost theirs, or they would end with this process."""
        with self.lock:
            for run in self.runs.values():
                for slot in list(run.slots.segments):
                    if slot.sealed and not run.ledger.reusable(slot):
                        with suppress(CheckpointError):
                            run.slots.relink(slot)

    def _run(self, policy: pb.Run) -> Run:
        key = run_key(policy)
        if key not in self.runs:
            self.runs[key] = Run(policy, self.keyring.folder(policy), self.store, self.lock, self.counters)
            threading.Thread(target=self.runs[key].survey, name="survey", daemon=True).start()
        return self.runs[key]

    def _ended(self, run: Run, token: str) -> None:
        with self.lock:
            if token in run.trainers:
                log.info("Rank %d of %s has died", run.trainers[token].rank, run.policy.directory)
                self.counters.failures["trainer"] += 1
                run.leave(token, clean=False)


def _examine(segment: Segment) -> tuple[Segment, header.Header] | None:
    try:
        found = header.read(str(segment.path), segment.view)
        if found.state is not header.State.EMPTY:
            return segment, found
    except DamagedError as error:
        if segment.capacity:
            log.error("%s. It is dropped.", error)
    segment.remove()
    return None


def _settle(run: Run) -> None:
    """Does for an adopted run what its trainers' deaths would have done."""
    present = {(trainer.attempt, trainer.rank) for trainer in run.trainers.values()}
    for slot in list(run.ledger.slots):
        if slot.save and not slot.sealed and (slot.save.attempt, slot.rank) not in present:
            run.slots.discard(slot)  # not reused: its trainer may have lost only its lease
    saves = [
        save for save in run.ledger.saves.values() if save.id.attempt == run.ledger.attempt and save.seals
    ]
    ranks = {rank for save in saves for rank in save.seal.node_ranks}
    absent = [rank for rank in ranks if (run.ledger.attempt, rank) not in present]
    for rank in absent:
        run.ledger.depart(run.ledger.attempt, rank)
    if absent or not present:
        run.rescue()
    run.publish()


def _gone(run: Run) -> bool:
    """Whether its folder has been deleted or replaced, and is not merely out of this agent's sight."""
    try:
        check_run(run.persister.folder, run.policy.id)
    except FolderGoneError:
        return not run.policy.device or _device(Path(run.policy.directory)) == run.policy.device
    except OSError:
        pass
    return False


def _device(path: Path) -> int | None:
    """Of the nearest folder that exists. It is another where a share is not mounted."""
    for folder in (path, *path.parents):
        try:
            return folder.stat().st_dev
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            break
    return None
