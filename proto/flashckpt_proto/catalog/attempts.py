"""Hands out a run's attempt numbers, which put the saves of a later job above those of an earlier one."""

from flashckpt_proto.catalog.listing import RunFolders
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import attempts, owners
from flashckpt_proto.storage import Folder

MARKERS_KEPT = 8  # so that jobs which start together still collide on them


def newest_attempt(run: Folder) -> int:
    """Returns the highest attempt that the run's folder has seen, or that a save copied into it has."""
    folders = RunFolders.of(run)
    unrecorded = folders.list(folders.names.difference(folders.records)).folders.values()
    saves = [*folders.newest_records.values(), *(save for listing in unrecorded for save in listing.save_ids)]
    return max([0, *attempts(run), *owners(run), *(save.attempt for save in saves)])


def claim_attempt(run: Folder, above: int) -> int:
    """Durably takes a number that is higher than `above`, and than any that the run's folder has seen."""
    attempt, markers = max(above, newest_attempt(run)) + 1, run.child(names.RUN_FOLDER)
    while not markers.claim(f"attempt-{attempt}"):
        attempt += 1
    for old in attempts(run)[: -MARKERS_KEPT - 1]:
        markers.remove(f"attempt-{old}")
    return attempt
