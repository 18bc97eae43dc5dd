"""Removes the files that were made from a save's attachments, so that none stands beside a newer save.

An agent makes a draft, looks whether the save is still the folder's, and renames the draft. Whoever replaces
or prunes the save says so in the folder first, and then removes the drafts before the files. So a late rename
either fails or is undone.
"""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder

TRAINER_STATE = "trainer_state.json"
_MAX_LIST_BYTES = 1 << 20
# What else a checkpoint of the stock Trainer has that a loader would take for a later save's.
_STOCK_FILE = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+|_fsdp)?\.(safetensors|bin)(\.index\.json)?|(adapter_)?config\.json"
    r"|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
)


def is_allowed(path: str) -> bool:
    """Returns whether an attachment's path lies inside the folder, and is none of flashckpt's own."""
    return not (names.name_problem(path) or names.is_save_file(path) or path == names.METADATA)


def remove_made(listing: StepFolder, saves: Collection[SaveId]) -> None:
    """Removes what has been made for these saves, the weights first, and then the lists that name it."""
    folder = listing.folder
    own = [name for name in listing.save_names if f".{names.FILE_LIST}" in name]
    own = [name for name in own if listing.files[name].save in saves]
    folder.remove_all([name for name in own if listing.files[name].kind == names.TEMPORARY])
    for name in own:
        if listing.files[name].kind == names.FILE_LIST:
            with suppress(FileNotFoundError, DamagedError), parsing(folder.path(name)):
                _remove(folder, reversed(json.loads(folder.read(name, _MAX_LIST_BYTES))))
            folder.remove(name)


def remove_stock_checkpoint(listing: StepFolder) -> None:
    """Removes what the stock Trainer would overwrite, or leave stale, of a checkpoint that it has written."""
    if TRAINER_STATE in listing.others:
        _remove(listing.folder, [*filter(_STOCK_FILE.fullmatch, listing.others), TRAINER_STATE])


def _remove(folder: Folder, paths: Iterable[str]) -> None:
    for path in filter(is_allowed, paths):
        with suppress(IsADirectoryError, NotADirectoryError):
            folder.remove(path)
        if parent := path.rpartition("/")[0]:
            folder.child(parent).remove_if_empty()
    folder.sync()
