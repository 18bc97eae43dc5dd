"""What DLRover's `path`, `resume_path` and tracker file stand for."""

import os
import re

from flashckpt_proto import catalog
from flashckpt_proto.errors import DamagedError, MismatchError, UsageError
from flashckpt_proto.storage import Folder, open_folder

Path = str | os.PathLike[str]
TRACKER = "dlrover_latest.txt"
_RANK_FILE = re.compile(r"rank_[0-9]+\.pt")


def folder_for(path: Path, run: Folder) -> str:
    """Returns the save's folder for DLRover's `path`. All ranks share one, so `7/rank_1.pt` means `7`."""
    location = open_folder(path).location
    above, _, name = location.rpartition("/")
    if not _RANK_FILE.fullmatch(name):
        return location
    return run.path("rank_0.pt") if above == run.location else above


def name_in(run: Folder, location: str) -> str | None:
    prefix = run.location.rstrip("/") + "/"
    return location.removeprefix(prefix) if location.startswith(prefix) else None


def default_step(name: str) -> int | None:
    """Returns the step of a folder that DLRover would have named, which it does by the step alone."""
    step = catalog.step_in(name)
    return step if step is not None and name == str(step) else None


def check_free(location: str) -> None:
    if os.path.isfile(location):
        raise UsageError(f"{location} is a file, and a save there would be a folder. Move the file away.")


def last_by_dlrover(run: Folder, rank: int, world_size: int, *, sharded: bool) -> str | None:
    """Returns the file that DLRover itself would resume this rank from, or None if it never saved here."""
    if TRACKER not in run.list():
        return None
    try:
        step = run.read(TRACKER, 100).decode(errors="replace").strip()
    except OSError as error:
        raise DamagedError(f"Cannot read {run.path(TRACKER)}: {error.strerror or error}") from error
    if default_step(step) is None:
        raise DamagedError(f"{run.path(TRACKER)} holds {step!r}, which is not a step.")
    files = [name for name in run.child(step).list() if _RANK_FILE.fullmatch(name)]
    if not files:
        raise DamagedError(
            f"{run.path(TRACKER)} tells step {step}, but {run.path(step)} has no rank_0.pt. If that step was "
            "saved to a path of its own, pass it as resume_path. What DLRover's FsdpShardCheckpointer wrote "
            "cannot be read. To start afresh, remove the tracker file."
        )
    if sharded and len(files) != world_size:
        raise MismatchError(
            f"DLRover saved {run.path(step)} in {len(files)} shards, and this job has {world_size} ranks."
        )
    return run.child(step).path(f"rank_{rank if sharded else 0}.pt")
