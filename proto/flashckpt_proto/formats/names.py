"""The names in a run's folder. What does not match them is not ours, and is never touched."""

import re
from typing import NamedTuple

from flashckpt_proto.saves import SaveId

RUN_FOLDER = "_flashckpt"  # not hidden, so that `rm -r folder/*` starts afresh too
NAMED = "folders"  # in RUN_FOLDER: an empty file for each save that named its own folder
METADATA = ".metadata"
MANIFEST, PENDING, DATA, INDEX, FAILED = "manifest.json", "pending", "distcp", "index", "failed"
TEMPORARY = "temporary"

_NUMBER = r"(0|[1-9][0-9]{0,18})"
_STEP = re.compile(rf"step-{_NUMBER}")
_FILE = re.compile(
    rf"save-{_NUMBER}-{_NUMBER}\.(?:rank-{_NUMBER}\.)?(manifest\.json|pending|distcp|index|failed)(\.tmp-\w+)?"
)
_METADATA_DRAFT = re.compile(r"\.metadata\.tmp-\w+")
_ENTRY = re.compile(rf"{_NUMBER}-{_NUMBER}\.(.+)")
_NAME_BYTES = 200  # so that an entry's name fits any file system


class SaveFile(NamedTuple):
    save: SaveId
    rank: int | None
    kind: str


def step_folder(step: int) -> str:
    return f"step-{step}"


def parse_step(name: str) -> int | None:
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def name_problem(folder: str) -> str:
    """Why a save cannot have this folder, which is relative to the run's. Empty if it can."""
    parts = folder.split("/")
    if not folder.isprintable() or len(_escape(folder).encode()) > _NAME_BYTES:
        return f"its name must be printable and have at most {_NAME_BYTES} bytes"
    if not {"", ".", ".."}.isdisjoint(parts):
        return "it must lie inside the run's folder"
    return f"{RUN_FOLDER} is the run's own" if RUN_FOLDER in parts else ""


def entry(save: SaveId, folder: str) -> str:
    return f"{save}.{_escape(folder)}"


def parse_entry(name: str) -> tuple[SaveId, str] | None:
    match = _ENTRY.fullmatch(name)
    if not match or name_problem(folder := match[3].replace("%2F", "/").replace("%25", "%")):
        return None
    return SaveId(int(match[1]), int(match[2])), folder


def _escape(folder: str) -> str:
    return folder.replace("%", "%25").replace("/", "%2F")


def save_file(save: SaveId, kind: str, rank: int | None = None) -> str:
    return f"save-{save}.{kind}" if rank is None else f"save-{save}.rank-{rank}.{kind}"


def parse_file(name: str) -> SaveFile | None:
    match = _FILE.fullmatch(name)
    if not match:
        return None
    rank = None if match[3] is None else int(match[3])
    return SaveFile(SaveId(int(match[1]), int(match[2])), rank, TEMPORARY if match[5] else match[4])


def is_metadata_draft(name: str) -> bool:
    return bool(_METADATA_DRAFT.fullmatch(name))
