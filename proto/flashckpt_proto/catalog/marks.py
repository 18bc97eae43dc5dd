"""Reads and writes a run's `Marks`. Each is one empty file, so a crash leaves it made or not made."""

import re
import time

from flashckpt_proto.branches import Marks
from flashckpt_proto.catalog.attempts import claim_attempt
from flashckpt_proto.catalog.ownership import newest_owner
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder

_PRUNING_SECONDS = 2.0  # a pending file that stays longer is that of a pruner which has died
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
    return Marks(pinned, dict(with_saves(_REMOVED)), tuple(with_saves(_ROLLBACK)))


def pin(run: Folder, step: int) -> bool:
    """Returns False if the step was pinned already."""
    return run.child(names.RUN_FOLDER).claim(f"pin-{step}")


def escapes_pruning(folder: Folder) -> bool:
    """Returns whether a save that has just been pinned stays.

    A pruner makes its pending file and then reads the pins. So either it has seen the pin, or that file is
    here.
    """
    deadline = time.monotonic() + _PRUNING_SECONDS
    while (listing := StepFolder.list(folder)).has_pending and time.monotonic() < deadline:
        time.sleep(0.01)
    return listing.committed is not None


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
