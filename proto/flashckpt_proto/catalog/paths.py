"""Tells which run a path belongs to, for the tools whose calls give only one path for each save.

What is stored decides first, so a save is always found in the run that wrote it. Names decide only for a path
that no run has used. A caller that knows the run, as from Accelerate's `project_dir`, has no need of this.
"""

import os
from typing import NamedTuple

from flashckpt_proto.catalog.step_names import is_numbered, is_part_of_save, names_whole_save
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, named_folders, run_ids
from flashckpt_proto.storage import Folder, open_folder

Path = str | os.PathLike[str]


class SavePath(NamedTuple):
    """The path of one save, split into its run's folder and its name below that."""

    run: str
    name: str


def is_run(path: Path) -> bool:
    """Returns whether a Checkpointer has made this folder a run. Asking does not make it one."""
    return bool(run_ids(open_folder(path)))


def split_by_name(path: Path) -> SavePath:
    """Splits a save's path without a look at what is stored.

    The run is the folder above, or the next one up in `run/step_5/actor`, so that all steps share its slots.
    """
    near, far = _splits(path)
    return far if far and is_part_of_save(*far.name.split("/")) else near


def split(path: Path) -> SavePath:
    """Splits a save's path. A run that has saved there keeps it; next comes a run directly above it."""
    near, far = _splits(path)
    # Only a folder with a number has ever been taken for a step. Other paths cost no listing.
    if far is None or not any(map(str.isdigit, far.name.partition("/")[0])):
        return near
    if _belongs_to_run(far):
        return far
    by_name = split_by_name(path)
    return near if by_name == near or is_run(near.run) else by_name


def locate(path: Path) -> tuple[str, str | None]:
    """Returns the run and the save's name, for a path that may be a save or a run. A run has the name None.

    A path that holds nothing yet is a save if its name is numbered, and otherwise a run.
    """
    folder = open_folder(path)
    listing = StepFolder.list(folder)
    if listing.files:
        return split(path)
    if names.RUN_FOLDER in listing.others and run_ids(folder):
        return folder.location, None
    save = split(path)
    return save if is_numbered(save.name) else (folder.location, None)


def name_in_run(run: Folder, folder: Path, step: int | None = None) -> str:
    """Returns the name below `run` of a save's folder, which is given relative to `run` or in full.

    Raises UsageError if a save, or with `step` the save of that step, cannot have this folder.
    """
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
    if not isinstance(text, str):
        raise UsageError(f"folder must be a path, not {folder!r}.")
    if os.path.isabs(os.path.expanduser(text)) or "://" in text:
        name = open_folder(text).location.removeprefix(run.location.rstrip("/") + "/")
    else:
        name = os.path.normpath(text)
    problem = names.name_problem(name)
    if step is not None and names.parse_step(name) not in (None, step):
        problem = f"that name belongs to another step than {step}"
    if problem:
        raise UsageError(f"{text!r} cannot be the folder of a save of {run.location}: {problem}.")
    return name


def _splits(path: Path) -> tuple[SavePath, SavePath | None]:
    """Returns the path split at the folder above, and at the next one up unless that is the root."""
    run, _, name = open_folder(path).location.rpartition("/")
    above, _, parent = run.rpartition("/")
    is_root = not above or above.endswith(":/")  # or the parent is a bucket
    return SavePath(run or "/", name), None if is_root else SavePath(above, f"{parent}/{name}")


def _belongs_to_run(save: SavePath) -> bool:
    """Returns whether the run has saved to `parent/leaf`, or to a series of folders that this continues."""
    try:
        saved = named_folders(open_folder(save.run))
    except PermissionError:  # a job may be allowed to list only its own folder
        return False
    parent, leaf = save.name.split("/")
    is_job = parent.isdigit() and names_whole_save(leaf)  # `1002/last` does not continue `1001/last`
    if is_job or not is_numbered(parent):
        return save.name in saved
    return any(name.partition("/")[2] == leaf for name in saved)
