"""Rank 0's writes to a run's folder as a job joins: the run's id, and the attempt."""

import errno
from contextlib import suppress
from typing import NamedTuple

from flashckpt_proto.catalog import claim_attempt, newest_attempt
from flashckpt_proto.errors import CheckpointError, NoSpaceError, UsageError
from flashckpt_proto.formats import folder as formats
from flashckpt_proto.formats import names
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder
from flashckpt_proto.storage.mounts import rename_problem

_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class Claim(NamedTuple):
    """What a job may do in a run's folder."""

    attempt: int  # 0 if it may not save
    read_only: str = ""  # why not
    is_claimed: bool = False  # the folder has a marker of the attempt
    warning: str = ""


def run_id(folder: Folder) -> str:
    """Returns the folder's run id, and makes one if it has none. It is empty if that cannot be written."""
    try:
        if formats.StepFolder.list(folder).files:
            raise UsageError(
                f"{folder.location} is one step of a run. Give Checkpointer the folder above it, "
                "or read it with flashckpt.load."
            )
        folder.make(parents=True)
        return next(iter(formats.run_ids(folder)), None) or formats.create_run_id(folder)
    except OSError as error:
        with suppress(OSError):
            if error.errno in (*_READ_ONLY, *_FULL) and folder.list():
                return ""
        raise UsageError(
            f"Cannot use {folder.location} for checkpoints: {error.strerror or error}."
        ) from error


def claim_run(folder: Folder, run_id: str, above: int) -> Claim:
    """Claims an attempt that is higher than `above`, which is the highest that the job's agents know."""
    if not run_id:
        return Claim(0, "it cannot be written")
    try:
        attempt = claim_attempt(folder, above)
        problem = rename_problem(folder.path(names.RUN_FOLDER)) if isinstance(folder, LocalFolder) else None
        return Claim(attempt, is_claimed=True, warning=problem or "")
    except OSError as error:
        if error.errno in _READ_ONLY:
            return Claim(0, str(error.strerror))
        if error.errno not in _FULL:
            raise UsageError(f"Cannot write to {folder.location}: {error}.") from error
    return Claim(max(above, newest_attempt(folder)) + 1)  # a full disk may have room by the first save


def claim_late(folder: Folder, attempt: int) -> None:
    """Claims the attempt of a job that joined on a full disk, or raises. No save may be made before that."""
    try:
        if newest_attempt(folder) < attempt and folder.child(names.RUN_FOLDER).claim(f"attempt-{attempt}"):
            return
    except OSError as error:
        kind = NoSpaceError if error.errno in _FULL else CheckpointError
        raise kind(f"Cannot save to {folder.location}: {error.strerror}.") from error
    raise CheckpointError(
        f"Cannot save to {folder.location}: its disk was full when this job started, and another job has "
        "opened the run since. Make a new Checkpointer."
    )
