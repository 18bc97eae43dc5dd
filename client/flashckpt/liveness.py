"""What a worker tells `flashckpt run`: that it is alive, and where it resumed.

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

# The file holds the last heartbeat, the time of the first restore, and that restore's step and source.
_TIME = struct.Struct("=d")
_RESUME = struct.Struct("=32s16s")
_RESUMED_AT = _TIME.size
_RESUME_AT = 2 * _TIME.size
_SIZE = _RESUME_AT + _RESUME.size


def heartbeat() -> None:
    """Tell `flashckpt run --hang-timeout` that this worker is making progress.

    Every save and restore counts as a heartbeat already. Outside `flashckpt run` this does nothing.
    """
    if (page := _map(os.environ.get(FILE_VARIABLE))) is not None:
        page[:_RESUMED_AT] = _TIME.pack(time.monotonic())


def report_resume(step: int | None, source: str | None) -> None:
    """Tell the launcher what a restore found; `None` means that nothing was saved.

    Of several restores in one worker, the first that found a save is the one reported.
    """
    page = _map(os.environ.get(FILE_VARIABLE))
    if page is None or page[_RESUME_AT]:
        return
    if step is not None:
        page[_RESUME_AT:] = _RESUME.pack(str(step).encode(), (source or "").encode())
    page[_RESUMED_AT:_RESUME_AT] = _TIME.pack(time.monotonic())  # last: it marks the report as whole
    heartbeat()


@functools.cache
def _map(path: str | None) -> mmap.mmap | None:
    if not path:
        return None
    try:
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), _SIZE)
    except (OSError, ValueError):  # this process has outlived its launcher
        return None


@dataclass(frozen=True)
class Resume:
    time: float
    step: str  # empty if nothing was saved
    source: str


class LivenessFile:
    """The launcher's end of one worker's file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "x+b", buffering=0) as file:
            file.write(_TIME.pack(time.monotonic()).ljust(_SIZE, b"\0"))
            self._page = mmap.mmap(file.fileno(), _SIZE)

    def last_heartbeat(self) -> float:
        """When the worker last showed life; its start counts."""
        return float(_TIME.unpack_from(self._page)[0])

    def resume(self) -> Resume | None:
        (resumed,) = _TIME.unpack_from(self._page, _RESUMED_AT)
        if not resumed:
            return None
        fields = _RESUME.unpack_from(self._page, _RESUME_AT)
        return Resume(resumed, *(field.rstrip(b"\0").decode(errors="replace") for field in fields))
