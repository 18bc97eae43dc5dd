"""Spells and parses the names that flashckpt gives to files and folders. Any other name is never touched."""

import re
from collections.abc import Collection
from typing import NamedTuple

from flashckpt_proto.saves import SaveId

RUN_FOLDER = "_flashckpt"  # It is not hidden, so that `rm -r folder/*` starts afresh too.
FOLDER_RECORDS, UNASSEMBLED_RECORDS = "folders", "unassembled"  # in RUN_FOLDER
METADATA = ".metadata"
# A save with this key is Megatron's, which reads a folder only if it has this file too. Its own has no
# newline.
MEGATRON_COMMON_KEY = "common_state/shard_0_1"
MEGATRON_FILE, MEGATRON_CONFIG = (
    "metadata.json",
    b'{"sharded_backend": "torch_dist", "sharded_backend_version": 1}\n',
)
# The kinds of a save's files. A temporary file is one of the others before it is renamed into place.
MANIFEST, PENDING, DATA, INDEX, FAILED = "manifest.json", "pending", "distcp", "index", "failed"
FROZEN, FINDING, FILE_LIST, TEMPORARY = "frozen.distcp", "finding", "files", "temporary"

_NUMBER = r"(0|[1-9][0-9]{0,18})"
_STEP = re.compile(rf"step-{_NUMBER}")
_FILE = re.compile(
    rf"save-{_NUMBER}-{_NUMBER}\.(?:rank-{_NUMBER}\.)?"
    r"(manifest\.json|pending|distcp|frozen\.distcp|index|failed|finding|files)(\.tmp-\w+)?"
)
is_save_file = _FILE.fullmatch
_TEMPORARY_METADATA = re.compile(r"\.metadata\.tmp-\w+")
_RANK_METADATA = re.compile(r"__\d+\.metadata")
_FOLDER_RECORD = re.compile(rf"{_NUMBER}-{_NUMBER}\.(.+)")
_MAX_NAME_BYTES = 200  # so that the name of a folder's record fits any file system


class SaveFile(NamedTuple):
    """What the name of a save's file says."""

    save: SaveId
    rank: int | None  # None for a file of the whole save
    kind: str


def step_folder(step: int) -> str:
    return f"step-{step}"


def parse_step(name: str) -> int | None:
    """Returns N if `name` is exactly `step_folder(N)`. `catalog.step_in` reads any other name."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def name_problem(folder: str) -> str | None:
    """Returns why a save cannot have this folder, which is relative to the run's, or None if it can."""
    parts = folder.split("/")
    if not folder.isprintable() or len(_escape(folder).encode()) > _MAX_NAME_BYTES:
        return f"its name must be printable and have at most {_MAX_NAME_BYTES} bytes"
    if not {"", ".", ".."}.isdisjoint(parts):
        return "it must lie inside the run's folder"
    return f"{RUN_FOLDER} is the run's own" if RUN_FOLDER in parts else None


def folder_record(save: SaveId, folder: str) -> str:
    """Returns the name of the empty file which records that `save` has named `folder`."""
    return f"{save}.{_escape(folder)}"


def parse_folder_record(name: str) -> tuple[SaveId, str] | None:
    """Returns the save and the folder of a record. One that points outside the run's folder is no record."""
    match = _FOLDER_RECORD.fullmatch(name)
    if not match or name_problem(folder := match[3].replace("%2F", "/").replace("%25", "%")):
        return None
    return SaveId(int(match[1]), int(match[2])), folder


def save_file(save: SaveId, kind: str, rank: int | None = None) -> str:
    return f"save-{save}.{kind}" if rank is None else f"save-{save}.rank-{rank}.{kind}"


def parse_file(name: str) -> SaveFile | None:
    match = _FILE.fullmatch(name)
    if not match:
        return None
    attempt, sequence, rank, kind, temporary_suffix = match.groups()
    save = SaveId(int(attempt), int(sequence))
    return SaveFile(save, None if rank is None else int(rank), TEMPORARY if temporary_suffix else kind)


def is_temporary_metadata(name: str) -> bool:
    return bool(_TEMPORARY_METADATA.fullmatch(name))


def dcp_metadata_files(names: Collection[str]) -> list[str]:
    """Returns DCP's metadata files among `names`. With `use_collectives=False` there is one for each rank."""
    if METADATA in names:
        return [METADATA]
    return sorted(filter(_RANK_METADATA.fullmatch, names), key=lambda name: (len(name), name))


def _escape(folder: str) -> str:
    return folder.replace("%", "%25").replace("/", "%2F")
