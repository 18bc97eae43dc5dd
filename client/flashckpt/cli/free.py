"""`flashckpt free`: lists and drops the memory of runs whose jobs have ended.

It goes by the files in shared memory, so it also finds those of other runtime folders, and needs no agent.
"""

import os
import time
from contextlib import ExitStack, suppress

from rich.text import Text

from flashckpt.cli import output
from flashckpt.cli.output import Exit, counted
from flashckpt_proto import slot_files
from flashckpt_proto.catalog import NewestSaves
from flashckpt_proto.errors import AbsentError, CheckpointError
from flashckpt_proto.formats.folder import run_ids
from flashckpt_proto.formats.slot import State
from flashckpt_proto.helper_threads import within
from flashckpt_proto.runtime import shm_dir
from flashckpt_proto.saves import SaveId, run_key
from flashckpt_proto.sizes import show_size
from flashckpt_proto.slot_files import HeldRun
from flashckpt_proto.storage import open_folder

_STORAGE_SECONDS = 20.0
_RESCUE_SECONDS, _POLL = 3.0, 0.05  # that the rescue of a job which has just ended gets to appear
_WRITE_SECONDS = 60.0  # that an agent gets to finish its other writes


def hint() -> list[Text]:
    """Returns the lines by which `flashckpt status` tells of dead runs."""
    if not (dead := _dead_runs()):
        return []
    held = (
        f"{show_size(sum(run.nbytes for run in dead))} of {shm_dir()} belongs to {counted(len(dead), 'run')}"
    )
    return [output.line(), output.line(f"{held} whose job has ended. See `flashckpt free`.")]


def list_dead(as_json: bool) -> Exit:
    dead = _dead_runs()
    if as_json:
        output.show_json({"runs": list(map(_document, dead))})
    elif dead:
        rows = [[run.policy.directory, _step(run), show_size(run.nbytes)] for run in dead]
        output.show(*output.table(["RUN", ">IN MEMORY", ">SIZE"], rows))
    else:
        output.show(output.line(f"No dead run holds memory in {shm_dir()}."))
    return Exit.OK


def drop(path: str, force: bool, as_json: bool) -> Exit:
    """Drops the slots of every run that has had this path."""
    held = slot_files.by_run(slot_files.scan(shm_dir())).values()
    directory = path  # as a message spelled it, which needs no answer from a share that hangs
    if all(run.policy.directory != path for run in held):
        directory = within(_STORAGE_SECONDS, path, lambda: open_folder(path)).location
    if not (runs := [run for run in held if run.policy.directory == directory]):
        raise AbsentError(f"{shm_dir()} holds nothing of {directory}. `flashckpt free` lists the dead runs.")
    if not (dead := [run for run in runs if not run.is_live]):
        raise _in_use(directory)
    for run in dead:
        _drop_run(run, force)
    _drop_unused_slots()
    if as_json:
        output.show_json({"runs": list(map(_document, dead))})
    else:
        output.show(output.line(f"Freed {show_size(sum(run.nbytes for run in dead))} of {directory}."))
    return Exit.OK


def _drop_run(run: HeldRun, force: bool) -> None:
    if not force:  # first, so that a refusal leaves the slots with their agent, which may yet write them
        deadline = time.monotonic() + (_RESCUE_SECONDS if run.policy.rescue else 0)
        while time.monotonic() < deadline:
            with suppress(CheckpointError):
                _check_on_disk(run)
                break
            time.sleep(_POLL)
        _check_on_disk(run)
    with ExitStack() as stack:
        fds = []
        for file in run.files:
            with suppress(FileNotFoundError):
                fds.append(slot_files.open_slot(file.path))
                stack.callback(os.close, fds[-1])
        if len(slot_files.ask_for(fds, _WRITE_SECONDS)) < len(fds):
            raise _in_use(run.policy.directory)
        # Only now can nothing change them any more.
        paths = {file.path for file in run.files}
        files = [file for file in slot_files.scan(shm_dir()) if file.path in paths]
        if now := slot_files.by_run(files).get(run_key(run.policy)):
            if now.is_live:
                raise _in_use(run.policy.directory)
            if not force:
                _check_on_disk(now)
            for file in reversed(now.files):  # the oldest first, so that it never passes for the newest
                file.path.unlink(missing_ok=True)


def _check_on_disk(run: HeldRun) -> None:
    """Raises unless the run's folder has its newest save in memory, or a newer one."""
    if (seal := run.newest) is None:
        return

    def is_on_disk() -> bool:
        folder = open_folder(run.policy.directory)
        newest = NewestSaves(folder).manifest if run.policy.id in run_ids(folder) else None
        return newest is not None and newest.id >= SaveId.of(seal)

    try:
        if within(_STORAGE_SECONDS, run.policy.directory, is_on_disk):
            return
        problem = "is not on disk, so this memory is its only copy."
    except (OSError, CheckpointError) as error:
        problem = f"may have no other copy. {str(error).rstrip('.')}."
    raise CheckpointError(
        f"Step {seal.step} of {run.policy.directory} {problem} Resume the run, or pass --force to drop it."
    )


def _drop_unused_slots() -> None:
    """Removes the empty slots of dead agents, which name no run."""
    for file in slot_files.scan(shm_dir()):
        if file.header.state is State.EMPTY and not file.is_mapped:
            with suppress(OSError), open(slot_files.open_slot(file.path), "rb") as opened:
                if slot_files.try_to_hold(opened.fileno()):
                    file.path.unlink()


def _in_use(directory: str) -> CheckpointError:
    return CheckpointError(
        f"{directory} is in use: a job has it open, or its agent is still writing or does not answer. "
        "Nothing was freed."
    )


def _dead_runs() -> list[HeldRun]:
    runs = slot_files.by_run(slot_files.scan(shm_dir())).values()
    return sorted((run for run in runs if not run.is_live), key=lambda run: run.policy.directory)


def _step(run: HeldRun) -> int | None:
    return seal.step if (seal := run.newest) else None


def _document(run: HeldRun) -> dict[str, object]:
    return {"directory": run.policy.directory, "memory_step": _step(run), "bytes": run.nbytes}
