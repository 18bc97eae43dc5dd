"""Checks that the folders in which a start of the workers makes files can take them.

Workers that start without that room fail at once, and would spend all restarts within seconds.
"""

import contextlib
import os
import tempfile
import threading
import time

from flashckpt.launcher.report import say
from flashckpt_proto import runtime
from flashckpt_proto.errors import CheckpointError

# Each worker has a log folder with three files, a liveness file and a lease, and perhaps a spare with two.
_FILES_FOR_A_WORKER = 8
_FILES_FOR_THE_LAUNCHER = 8  # its own folders and torchelastic's, and the agent's lock, log and socket
_MOST_FILES = 256  # well under the usual limit of 1,024 open files
_RETRY = 0.25


def check(workers: int, log_dir: str | None) -> None:
    """Raises CheckpointError, with the folder and the remedy, if the workers' files cannot be made."""
    os.close(runtime.open_private(runtime.runtime_dir()))
    try:
        temporary = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise CheckpointError(f"{error.strerror}. Free some space and inodes there, or set TMPDIR.") from None
    settings = {temporary: "TMPDIR", str(runtime.runtime_dir()): "FLASHCKPT_RUNTIME_DIR"}
    if log_dir and log_dir != os.devnull:
        settings[log_dir] = "--log-dir"
    count = min(_FILES_FOR_THE_LAUNCHER + workers * _FILES_FOR_A_WORKER, _MOST_FILES)
    for folder, setting in settings.items():
        try:
            _make_files(folder, count)
        except OSError as error:
            raise CheckpointError(
                f"Cannot make files in {folder}: {error.strerror}. Free some space and inodes there "
                f"(see `df` and `df -i`), or name another folder with {setting}."
            ) from error


def wait(workers: int, log_dir: str | None, seconds: float, stopping: threading.Event) -> None:
    """Waits until `check` passes or the launcher is `stopping`. After `seconds` it raises as `check` does."""
    deadline, complaint = time.monotonic() + seconds, ""
    while not stopping.is_set():
        try:
            return check(workers, log_dir)
        except CheckpointError as error:
            if time.monotonic() > deadline:
                raise
            if complaint != (complaint := str(error)):
                say(f"the restart waits for up to {seconds:g} s. {error}")
        stopping.wait(_RETRY)


def _make_files(folder: str, count: int) -> None:
    """Holds `count` files at once. They have no names, so a kill leaves none behind."""
    os.makedirs(folder, exist_ok=True)
    with contextlib.ExitStack() as files:
        for _ in range(count):
            file = files.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
        file.write(b"\0")
