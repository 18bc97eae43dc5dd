"""The names in a run's folder. What does not match them is not ours, and is never touched."""

import re
from typing import NamedTuple

from flashckpt_proto.saves import SaveId

RUN_FOLDER = "_flashckpt"  # not hidden, so that `rm -r folder/*` starts afresh too
METADATA = ".metadata"
MANIFEST, PENDING, DATA, INDEX, FAILED = "manifest.json", "pending", "distcp", "index", "failed"
TEMPORARY = "temporary"

_NUMBER = r"(0|[1-9][0-9]{0,18})"
_STEP = re.compile(rf"step-{_NUMBER}")
_FILE = re.compile(
    rf"save-{_NUMBER}-{_NUMBER}\.(?:rank-{_NUMBER}\.)?(manifest\.json|pending|distcp|index|failed)(\.tmp-\w+)?"
)
_METADATA_DRAFT = re.compile(r"\.metadata\.tmp-\w+")


class SaveFile(NamedTuple):
    save: SaveId
    rank: int | None
    kind: str


def step_folder(step: int) -> str:
    return f"step-{step}"


def parse_step(name: str) -> int | None:
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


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
