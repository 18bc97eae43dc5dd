"""`flashckpt rollback`, `rm`, `pin` and `unpin`.

Each leaves a mark in the run's folder, which all nodes heed.
"""

import socket
import time

from flashckpt.cli import output
from flashckpt.cli.listing import ListedFolder, Listing, read_catalog
from flashckpt_proto import catalog, slot_files
from flashckpt_proto.catalog import marks
from flashckpt_proto.catalog.removal import remove_committed_save, remove_files
from flashckpt_proto.errors import AbsentError, CheckpointError, DamagedError, UsageError
from flashckpt_proto.formats import journal
from flashckpt_proto.formats.folder import StepFolder, run_ids
from flashckpt_proto.formats.slot import State
from flashckpt_proto.runtime import shm_dir
from flashckpt_proto.saves import SaveId
from flashckpt_proto.slot_files import HeldRun
from flashckpt_proto.storage import Folder, open_folder
from flashckpt_proto.storage.local import is_link, remove_link

_TRAINING_SECONDS = 60.0  # since another node's last entry in the journal


def rollback(path: str, step: int) -> None:
    run, listing = _open(path)
    target = _sound_save(listing, step)
    assert target.manifest
    if any(held.is_live for held in _in_memory(run)):
        raise CheckpointError(
            f"A job on this node has {run.location} open. End it first. Nothing was changed."
        )
    for last in journal.read(run, 1)[-1:]:
        is_elsewhere = last.host != socket.gethostname() and not last.has_ended
        if is_elsewhere and (age := time.time() - last.last_saved) < _TRAINING_SECONDS:
            raise CheckpointError(
                f"A job on {last.host} saved to {run.location} {max(age, 0):.0f} s ago. End it first, and "
                "wait a minute if it was killed. Nothing was changed."
            )
    if target.manifest.run_id not in run_ids(run):
        raise UsageError(f"Another run wrote {target.folder.location}. Restore it with folder= instead.")
    marks.roll_back(run, run_ids(run)[0], target.save)
    caution = f" It has {target.manifest.finding.describe()}." if target.manifest.finding.health else ""
    output.show(
        output.line(f"The next restore of {run.location} gives step {step}. Nothing was deleted.{caution}")
    )


def remove(path: str, step: int) -> None:
    run, listing = _open(path)
    before = marks.read(run)
    if step in before.pinned:
        raise CheckpointError(f"Step {step} of {run.location} is pinned. Run `flashckpt unpin` first.")
    # Those without a manifest are the remains of an earlier `rm` that was cut short.
    folders = [
        each for each in listing.folders if each.step == step and (each.is_save or step in before.removed)
    ]
    headers = [file.header for held in _in_memory(run) for file in held.files]
    seals = [header.record.seal for header in headers if header.state is State.SEALED]
    saves = [*(SaveId.of(seal) for seal in seals if seal.step == step), *(each.save for each in folders)]
    if not saves and step not in before.removed:
        raise AbsentError(f"{run.location} has no step {step} on disk or in this node's memory.")
    copied_in = [each.save for each in folders if each.manifest and each.manifest.run_id not in run_ids(run)]
    if saves := [save for save in saves if save not in copied_in and not before.is_removed(save, step)]:
        marks.remove(run, step, max(saves))
    now = marks.read(run)
    for listed in folders:
        if is_link(listed.folder):
            remove_link(listed.folder)
        elif listed.is_save:
            remove_committed_save(listed.folder, listed.save)
        elif (files := StepFolder.list(listed.folder)).files:
            remove_files(files, {save for save in files.save_ids if now.is_removed(save, step)})
    output.show(output.line(f"Removed step {step} of {run.location}."))


def pin(path: str, step: int) -> None:
    run, listing = _open(path)
    save = _sound_save(listing, step)
    is_new = marks.pin(run, step)
    if not marks.escapes_pruning(save.folder):
        if is_new:
            marks.unpin(run, step)
        raise AbsentError(f"Step {step} of {run.location} has just been pruned.")
    output.show(output.line(f"Step {step} of {run.location} is pinned."))


def unpin(path: str, step: int) -> None:
    run, _ = _open(path)
    was_pinned = step in marks.read(run).pinned
    marks.unpin(run, step)
    output.show(
        output.line(f"Step {step} of {run.location} {'is no longer' if was_pinned else 'was not'} pinned.")
    )


def _open(path: str) -> tuple[Folder, Listing]:
    listing, run = read_catalog(path), open_folder(path)
    if not catalog.is_run(path):
        raise UsageError(f"{run.location} is not a run's folder. For one save, name the folder above it.")
    return run, listing


def _sound_save(listing: Listing, step: int) -> ListedFolder:
    newest = listing.saves(step)[-1]
    if "removed" in newest.marks:
        raise AbsentError(f"Step {step} of {listing.location} has been removed.")
    if newest.manifest is None:
        raise DamagedError(f"{newest.note}. `flashckpt ls` shows the other steps.")
    return newest


def _in_memory(run: Folder) -> list[HeldRun]:
    held, ids = slot_files.by_run(slot_files.scan(shm_dir())).values(), run_ids(run)
    return [each for each in held if each.policy.directory == run.location and each.policy.id in ids]
