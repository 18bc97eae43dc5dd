"""Reads and writes a run's `Marks`. Each is one empty file, so a crash leaves it made or not made."""

import re

from flashckpt_proto.branches import Marks
from flashckpt_proto.catalog.attempts import claim_attempt
from flashckpt_proto.catalog.ownership import newest_owner
from flashckpt_proto.formats import names
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder

_NUMBER = "([0-9]{1,19})"
_PIN = re.compile(f"pin-{_NUMBER}")
_REMOVED = re.compile(rf"removed-{_NUMBER}\.{_NUMBER}-{_NUMBER}")
_ROLLBACK = re.compile(rf"rollback-{_NUMBER}\.{_NUMBER}-{_NUMBER}")


def read(run: Folder) -> Marks:
    listed = run.child(names.RUN_FOLDER).list()

    def with_saves(pattern: re.Pattern[str]) -> list[tuple[int, SaveId]]:
        matches = filter(None, map(pattern.fullmatch, listed))
        return sorted((int(match[1]), SaveId(int(match[2]), int(match[3]))) for match in matches)

    pinned = frozenset(int(match[1]) for match in map(_PIN.fullmatch, listed) if match)
    return Marks(pinned, dict(with_saves(_REMOVED)), *max(with_saves(_ROLLBACK), default=(0, NO_SAVE)))


def pin(run: Folder, step: int) -> bool:
    """Returns False if the step was pinned already."""
    return run.child(names.RUN_FOLDER).claim(f"pin-{step}")


def unpin(run: Folder, step: int) -> None:
    markers = run.child(names.RUN_FOLDER)
    markers.remove(f"pin-{step}")
    markers.sync()


def remove(run: Folder, step: int, newest: SaveId) -> None:
    """Hides the saves of a step up to `newest`, wherever they are."""
    run.child(names.RUN_FOLDER).claim(f"removed-{step}.{newest}")


def roll_back(run: Folder, run_id: str, target: SaveId) -> None:
    """Abandons all saves after `target`. It takes the run over first, so that no job can add to those."""
    attempt = claim_attempt(run, 0)
    newest_owner(run, run_id, claimant=attempt)
    run.child(names.RUN_FOLDER).claim(f"rollback-{attempt}.{target}")
