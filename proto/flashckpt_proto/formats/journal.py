"""A run's journal: one small file for each of its last attempts, which sums up its training."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.storage import Folder

ATTEMPTS_KEPT = 1000
STRETCHES_KEPT = 100  # of one attempt
_MAX_BYTES = 1 << 20
_NAME = re.compile(r"([0-9]{1,18})\.json")
_READERS = 16


class Stretch(NamedTuple):
    """The training from one restore to the last save before the next. Times are seconds since the epoch."""

    attempt: int = 0
    host: str = ""  # of rank 0
    cause: str = ""  # of the restart, if a launcher has told it
    noticed: float = 0.0  # when that launcher noticed the cause
    restore_began: float = 0.0
    began: float = 0.0
    first_step: int = 0  # that it went on from
    source: str = ""
    passed_over: str = ""  # the reason for the newest step that the restore passed over
    last_step: int = 0
    last_saved: float = 0.0
    stall: float = 0.0  # seconds in `save_checkpoint`
    has_ended: bool = False
    is_finished: bool = False  # by `close`
    newest_step: int = 0  # that the restore passed over


def write(run: Folder, stretches: list[Stretch], *, is_first: bool) -> None:
    """Replaces an attempt's file. With its first, the oldest attempts' go."""
    folder = _folder(run)
    if is_first:
        folder.make()
        drafts = [name for name in folder.list() if ".json.tmp-" in name]  # of writers that were killed
        folder.remove_all([*_files(folder)[:-ATTEMPTS_KEPT], *drafts])
    document = [stretch._asdict() for stretch in stretches[-STRETCHES_KEPT:]]
    folder.publish(f"{stretches[0].attempt}.json", [json.dumps(document).encode()])


def read(run: Folder, attempts: int = ATTEMPTS_KEPT) -> list[Stretch]:
    """Returns the stretches of the last attempts, oldest first. A file that cannot be read is left out."""
    folder = _folder(run)

    def read_one(name: str) -> list[Stretch]:
        with suppress(OSError, DamagedError), parsing(name):
            return list(map(_stretch, json.loads(folder.read(name, _MAX_BYTES))))
        return []

    return [each for found in in_parallel(read_one, _files(folder)[-attempts:], _READERS) for each in found]


def _stretch(fields: dict[str, object]) -> Stretch:
    for name, default in Stretch._field_defaults.items():
        value = fields[name]
        if type(value) is not type(default) or (isinstance(value, float) and not 0 <= value < 1e11):
            raise ValueError(f"its {name} is malformed")
    return Stretch._make(fields[name] for name in Stretch._fields)


def _folder(run: Folder) -> Folder:
    return run.child(names.RUN_FOLDER).child("journal")


def _files(folder: Folder) -> list[str]:
    return sorted(filter(_NAME.fullmatch, folder.list()), key=lambda name: (len(name), name))
