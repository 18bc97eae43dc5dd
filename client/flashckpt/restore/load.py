"""`flashckpt.load`: the reader with no agent and no collective."""

import os
from contextlib import suppress
from typing import Any

from flashckpt.call_guard import keeping_modes
from flashckpt.options import DEFAULT_TIMEOUT, LOCAL, copy_threads, switch, whole_number
from flashckpt.restore.match.warm_start import Rename, Skip, WarmStart
from flashckpt.restore.records import Request
from flashckpt.restore.restorer import Restorer
from flashckpt.session import foreign, restorable
from flashckpt.session.group import Group, rank_and_world_size
from flashckpt_proto.catalog import step_in
from flashckpt_proto.errors import AbsentError, UsageError, some_of
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, run_ids
from flashckpt_proto.formats.safetensors import INDEX_SUFFIX, SUFFIX
from flashckpt_proto.helper_threads import within
from flashckpt_proto.storage import Folder, open_folder
from flashckpt_proto.storage.objects import ObjectFolder


def load(
    path: str | os.PathLike[str],
    state: Any = None,
    *,
    step: int | None = None,
    strict: bool = True,
    allow_pickle: bool = False,
    rename: Rename = None,
    skip: Skip = None,
    cast: bool = False,
) -> Any:
    """Reads the newest committed save of a run's folder, one step folder, or a foreign checkpoint.

    A foreign one is a folder that `torch.distributed.checkpoint` wrote, a file from `torch.save`, a
    safetensors file, or a Hugging Face folder of those.

    With `state`, fills it in place and gives a `Restored`. Without, gives the saved tree as CPU tensors, with
    the keys of all ranks. Raises if there is no checkpoint at `path`. `rename`, `skip` and `cast` are as in
    `restore`.
    """
    folder = within(DEFAULT_TIMEOUT, str(path), lambda: open_folder(path))
    step = None if step is None else whole_number("step", step, 0)
    strict, allow_pickle = switch("strict", strict), switch("allow_pickle", allow_pickle)
    warm_start = WarmStart.of(rename, skip, cast, has_state=state is not None)
    request = Request(
        state, state is not None, step, strict, allow_pickle, union=state is None, warm_start=warm_start
    )
    rank, world_size = rank_and_world_size()
    run, stored = within(DEFAULT_TIMEOUT, folder.location, lambda: _locate(folder, os.fspath(path)))
    restorer = Restorer(
        request, run, Group(LOCAL, DEFAULT_TIMEOUT), rank, world_size, copy_threads(1), fixed_saves=stored
    )
    outcome = keeping_modes(restorer.restore)
    if outcome is None:
        advice = within(DEFAULT_TIMEOUT, folder.location, lambda: _advice(folder))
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


def _locate(folder: Folder, as_given: str) -> tuple[Folder, list[restorable.Candidate] | None]:
    """Returns the folder to read from and, unless that is a run's, its one save. A file is one too."""
    above, _, name = folder.location.rpartition("/")
    if not _is_file(folder):
        return folder, _stored(folder)
    if name == names.METADATA or name.endswith(f".{names.DATA}") or names.parse_file(name):
        raise UsageError(f"{folder.location} is one file of a checkpoint. Name its folder.")
    if as_given.rstrip().endswith(INDEX_SUFFIX):
        raise UsageError(f"{as_given} is the index of a checkpoint. Name its folder.")
    # In Hugging Face's cache it is a link to a file that has no suffix.
    if name.endswith(SUFFIX) or as_given.rstrip().endswith(SUFFIX):
        file = restorable.Candidate(restorable.NOT_OURS, 0, folder=name, foreign=foreign.SAFETENSORS)
    else:
        file = restorable.Candidate(
            restorable.NOT_OURS, step_in(name) or 0, folder=name, foreign=foreign.TORCH
        )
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
        in_parts = _in_parts(folder, listed) or _weights(folder, listed)
        return in_parts if in_parts and not restorable.on_disk(folder) else None
    return restorable.in_save_folder(listed)


def _weights(folder: Folder, listed: StepFolder) -> list[restorable.Candidate]:
    """Returns the weights of a Hugging Face folder. As in `from_pretrained`, one file beats an index."""
    found = [name for name in listed.others if name.endswith(INDEX_SUFFIX)]
    found = found or [name for name in listed.others if name.endswith(SUFFIX)]
    found = [name for name in (f"model{SUFFIX}", f"model{INDEX_SUFFIX}") if name in listed.others][
        :1
    ] or found
    if not found or run_ids(folder) or restorable.on_disk(folder):
        return []
    if len(found) > 1:
        raise UsageError(
            f"{folder.location} has several sets of weights, or lacks their index: {some_of(found)}."
        )
    return [restorable.Candidate(restorable.NOT_OURS, 0, folder=found[0], foreign=foreign.SAFETENSORS)]


def _in_parts(folder: Folder, listed: StepFolder) -> list[restorable.Candidate]:
    """ByteCheckpoint's step has a folder for the model, and others beside it."""
    if "model" not in listed.others or names.METADATA not in folder.child("model").list():
        return []
    step = step_in(folder.location.rpartition("/")[2]) or 0
    return [restorable.Candidate(restorable.NOT_OURS, step, folder="", foreign=foreign.BYTECHECKPOINT)]
