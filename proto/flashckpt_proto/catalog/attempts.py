"""Hands out a run's attempt numbers, which put the saves of a later job above those of an earlier one."""

from flashckpt_proto.catalog.listing import list_run
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import attempts
from flashckpt_proto.storage import Folder

MARKERS_KEPT = 8  # so that jobs which start together still collide on them


def claim_attempt(run: Folder, above: int) -> int:
    """Durably take a number that is higher than `above`, and than any that the run's folder has seen."""
    claimed = attempts(run)
    stored = [save.attempt for listing in list_run(run).folders.values() for save in listing.save_ids]
    attempt = max([above, *claimed, *stored]) + 1
    markers = run.child(names.RUN_FOLDER)
    while not markers.claim(f"attempt-{attempt}"):
        attempt += 1
    for old in claimed[:-MARKERS_KEPT]:
        markers.remove(f"attempt-{old}")
    return attempt
