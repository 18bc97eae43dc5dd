"""`flashckpt.load`: the reader with no agent and no collective."""

import os
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from flashckpt.call_guard import keeping_modes
from flashckpt.options import LOCAL, copy_threads, switch, whole_number
from flashckpt.restore.restorer import Request, Restorer
from flashckpt.session import foreign, restorable
from flashckpt.session.group import Group, initialized
from flashckpt_proto.catalog import step_in
from flashckpt_proto.errors import AbsentError, UsageError, some_of
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, run_ids
from flashckpt_proto.helper_threads import within
from flashckpt_proto.storage import Folder, open_folder
from flashckpt_proto.storage.objects import ObjectFolder

_TIMEOUT = 600.0


def load(
    path: str | os.PathLike[str],
    state: Any = None,
    *,
    step: int | None = None,
    strict: bool = True,
    allow_pickle: bool = False,
) -> Any:
    """Reads the newest committed save of a run's folder, one step folder, or a foreign checkpoint.

    A foreign one is a folder that `torch.distributed.checkpoint` wrote, or a file from `torch.save`.

    With `state`, fills it in place and gives a `Restored`. Without, gives the saved tree as CPU tensors, with
    the keys of all ranks. Raises if there is no checkpoint at `path`.
    """
    folder = within(_TIMEOUT, str(path), lambda: open_folder(path))
    step = None if step is None else whole_number("step", step, 0)
    strict, allow_pickle = switch("strict", strict), switch("allow_pickle", allow_pickle)
    request = Request(state, state is not None, step, strict, allow_pickle, union=state is None)
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if initialized() else (0, 1)
    run, stored = within(_TIMEOUT, folder.location, lambda: _locate(folder))
    restorer = Restorer(
        request, run, Group(LOCAL, _TIMEOUT), rank, world_size, copy_threads(1), fixed_saves=stored
    )
    outcome = keeping_modes(restorer.restore)
    if outcome is None:
        advice = within(_TIMEOUT, folder.location, lambda: _advice(folder))
        raise AbsentError(f"There is no committed checkpoint at {folder.location}.{advice}")
    return outcome.restored if request.template else outcome.plan.tree


def _advice(folder: Folder) -> str:
    with suppress(OSError):
        if run_ids(folder):
            return " A MEMORY save is read by a Checkpointer, until a rescue or close() puts it on disk."
    if found := restorable.children_where(
        folder, lambda child: run_ids(child) or StepFolder.list(child).committed
    ):
        return f" Name one of these folders in it: {some_of(found)}."
    return "" if folder.list() else " It is empty or does not exist."


def _locate(folder: Folder) -> tuple[Folder, list[restorable.Candidate] | None]:
    """Returns the folder to read from and, unless that is a run's, its one save. A file is one too."""
    above, _, name = folder.location.rpartition("/")
    if not _is_file(folder):
        return folder, _stored(folder)
    if name == names.METADATA or name.endswith(f".{names.DATA}") or names.parse_file(name):
        raise UsageError(f"{folder.location} is one file of a checkpoint. Name its folder.")
    file = restorable.Candidate(restorable.NOT_OURS, step_in(name) or 0, folder=name, foreign=foreign.TORCH)
    return open_folder(above or "/"), [file]


def _is_file(folder: Folder) -> bool:
    if not isinstance(folder, ObjectFolder) or folder.location.count("/") < 3:
        return os.path.isfile(folder.location)
    try:
        return not folder.list() and folder.store.size(folder.location) > 0
    except FileNotFoundError:
        return False
    except OSError as error:
        raise UsageError(f"Cannot read {folder.location}: {error.strerror}.") from error


def _stored(folder: Folder) -> list[restorable.Candidate] | None:
    """Returns the one save that the folder is, or None if it is to be read as a run's."""
    try:
        listed = StepFolder.list(folder)
    except OSError as error:
        raise UsageError(f"Cannot read {folder.location}: {error.strerror or error}.") from error
    if not listed.files and not names.dcp_metadata_files(listed.others):
        in_parts = _in_parts(folder, listed)
        return in_parts if in_parts and not restorable.on_disk(folder) else None
    return restorable.in_save_folder(listed)


def _in_parts(folder: Folder, listed: StepFolder) -> list[restorable.Candidate]:
    """ByteCheckpoint's step has a folder for the model, and others beside it."""
    if "model" not in listed.others or names.METADATA not in folder.child("model").list():
        return []
    step = step_in(folder.location.rpartition("/")[2]) or 0
    return [restorable.Candidate(restorable.NOT_OURS, step, folder="", foreign=foreign.BYTECHECKPOINT)]
