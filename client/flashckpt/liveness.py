"""Lets a worker tell `flashckpt run` that it is alive, and from which step it resumed.

The launcher gives each worker a small file and names it in the environment. The worker maps it, so that a
heartbeat is a store to memory, and the launcher reads it when it likes. Times are `time.monotonic()`, which
all processes of a node share.
"""

import functools
import mmap
import os
import struct
import time
from dataclasses import dataclass
from pathlib import Path

FILE_VARIABLE = "FLASHCKPT_LIVENESS_FILE"
CAUSE_VARIABLE = "FLASHCKPT_RESTART_CAUSE"  # when the launcher noticed it, a space, and the cause

# The file holds the last heartbeat, the time of the first restore, and that restore's step and source.
_TIME = struct.Struct("=d")
_STEP_AND_SOURCE = struct.Struct("=32s16s")
_RESUME_TIME_OFFSET = _TIME.size
_STEP_OFFSET = 2 * _TIME.size
_FILE_SIZE = _STEP_OFFSET + _STEP_AND_SOURCE.size


def heartbeat() -> None:
    """Tells `flashckpt run --hang-timeout` that this worker is making progress.

    Every save and restore counts as a heartbeat already. Outside `flashckpt run` this does nothing.
    """
    if (page := _map(os.environ.get(FILE_VARIABLE))) is not None:
        page[:_RESUME_TIME_OFFSET] = _TIME.pack(time.monotonic())


def report_resume(step: int, source: str) -> None:
    """Tells the launcher what a restore found. Of several restores, the first that found a save counts."""
    _report(_STEP_AND_SOURCE.pack(str(step).encode(), source.encode()))


def report_fresh_start() -> None:
    """Tells the launcher that a restore found no save, unless an earlier one did."""
    _report(_STEP_AND_SOURCE.pack(b"", b""))


def restart_cause() -> tuple[str, float]:
    """Returns why the launcher has started this worker again, and the time at which it noticed that."""
    noticed, _, cause = os.environ.get(CAUSE_VARIABLE, "0 ").partition(" ")
    return cause, float(noticed)


def _report(step_and_source: bytes) -> None:
    page = _map(os.environ.get(FILE_VARIABLE))
    if page is None or page[_STEP_OFFSET]:
        return
    page[_STEP_OFFSET:] = step_and_source
    # The time comes last, because the launcher takes it as the sign that the report is whole.
    page[_RESUME_TIME_OFFSET:_STEP_OFFSET] = _TIME.pack(time.monotonic())
    heartbeat()


@functools.cache
def _map(path: str | None) -> mmap.mmap | None:
    """Maps the worker's file, once for each process. Returns None if there is no launcher."""
    if not path:
        return None
    try:
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), _FILE_SIZE)
    except (OSError, ValueError):  # this process has outlived its launcher
        return None


@dataclass(frozen=True)
class Resume:
    """A worker's report of its restore."""

    time: float
    step: str  # empty if nothing was saved
    source: str


class LivenessFile:
    """Creates one worker's file for the launcher, and reads what the worker writes there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "x+b", buffering=0) as file:
            file.write(_TIME.pack(time.monotonic()).ljust(_FILE_SIZE, b"\0"))
            self._page = mmap.mmap(file.fileno(), _FILE_SIZE)

    def last_heartbeat(self) -> float:
        """Returns the time of the worker's last heartbeat. Its start counts as one."""
        return float(_TIME.unpack_from(self._page)[0])

    def resume(self) -> Resume | None:
        """Returns what the worker's restore found, or None if it has not restored yet."""
        (resumed_at,) = _TIME.unpack_from(self._page, _RESUME_TIME_OFFSET)
        if not resumed_at:
            return None
        fields = _STEP_AND_SOURCE.unpack_from(self._page, _STEP_OFFSET)
        step, source = (field.rstrip(b"\0").decode(errors="replace") for field in fields)
        return Resume(resumed_at, step, source)
