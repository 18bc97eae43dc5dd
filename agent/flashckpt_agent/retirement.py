"""Frees the memory of runs that have no trainer, once their saves are on disk or nobody can want them."""

import shlex
import time
from collections.abc import Collection
from functools import partial
from pathlib import Path

from flashckpt_agent.disk.commit import FolderGoneError, check_run
from flashckpt_agent.run import Run
from flashckpt_proto import slot_files
from flashckpt_proto.errors import CheckpointError, DeadlineError, some_of
from flashckpt_proto.helper_threads import Task, within
from flashckpt_proto.sizes import show_size

_PROBE_SECONDS = 3.0  # after which a share counts as hung, and other runs stop waiting for it
_POLL = 0.01


def retire(run: Run) -> CheckpointError | None:
    """Rescues and frees a run that has no trainers. Returns the error that made it keep the memory."""
    with run.slots.changed:
        failure = None
        run.rescue()
        try:
            run.flush(time.monotonic() + run.policy.timeout)
        except CheckpointError as error:
            failure = error
        run.idle_since = time.monotonic()
        if not run.has_unwritten_save or not run.policy.rescue:
            run.free()
            return None
    if not folder_is_gone(run):
        return failure
    with run.slots.changed:
        run.free()
    return None


def retire_any(idle: list[Run], timeout: float) -> bool:
    """Retires side by side those that can spare their memory. Returns True as soon as one has given it up."""
    tasks, deadline = (
        [Task(partial(_retire_if_spare, run)).start() for run in idle],
        time.monotonic() + timeout,
    )
    while True:
        is_over = all(task.ended.is_set for task in tasks) or time.monotonic() > deadline
        if (freed := any(not run.ledger.slots for run in idle)) or is_over:
            return freed
        time.sleep(_POLL)


def folder_is_gone(run: Run) -> bool:
    """Returns whether a run's folder was deleted or replaced, and is not just out of this agent's sight."""
    try:
        return _probe(run)
    except OSError:
        return False


def dead_runs(shm: Path, live_keys: Collection[str]) -> str:
    """Returns the sentences that name the dead runs in a full tmpfs, or "" if it has none."""
    held = slot_files.by_run(slot_files.scan(shm))
    dead = [run for key, run in held.items() if not run.is_live and key not in live_keys]
    if not dead:
        return ""
    dead.sort(key=lambda run: run.nbytes, reverse=True)
    named = some_of([f"{run.policy.directory} ({show_size(run.nbytes)})" for run in dead])
    return (
        f" Runs whose jobs have ended hold {show_size(sum(run.nbytes for run in dead))}. Drop each as in "
        f"`flashckpt free {shlex.quote(dead[0].policy.directory)}`. They are: {named}."
    )


def _retire_if_spare(run: Run) -> None:
    with run.slots.changed:
        holds_saves = run.ledger.saves_in_own_slots() or any(slot.replica for slot in run.ledger.slots)
        if not (run.has_unwritten_save if run.policy.rescue else holds_saves):
            run.free()
            return
    try:
        is_gone = _probe(run)
    except DeadlineError:
        return
    except OSError:
        is_gone = False
    if is_gone or run.policy.rescue:
        retire(run)


def _probe(run: Run) -> bool:
    def is_gone() -> bool:
        try:
            check_run(run.persister.folder, run.policy.id)
        except FolderGoneError:
            if run.may_be_of_another_container and not run.was_opened:
                return False
            return not run.policy.device or _device(Path(run.policy.directory)) == run.policy.device
        return False

    return within(_PROBE_SECONDS, run.policy.directory, is_gone)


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
