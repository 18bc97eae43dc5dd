"""Rank 0's writes to a run's folder as a job joins: the run's id, and the attempt."""

import errno
import secrets
from contextlib import suppress
from typing import NamedTuple

from flashckpt_proto.catalog import claim_attempt, newest_attempt
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import folder as formats
from flashckpt_proto.storage import Folder

_FULL = (errno.ENOSPC, errno.EDQUOT)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_UNCLAIMED_SPREAD = 1 << 24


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
        return Claim(claim_attempt(folder, above), is_claimed=True)
    except OSError as error:
        if error.errno in _READ_ONLY:
            return Claim(0, str(error.strerror))
        if error.errno not in _FULL:
            raise UsageError(f"Cannot write to {folder.location}: {error}.") from error
    # A full disk may have room by the next save. Until then, only chance keeps two jobs' numbers apart.
    return Claim(max(above, newest_attempt(folder)) + 1 + secrets.randbelow(_UNCLAIMED_SPREAD))
