"""A small process that ends the workers when the launcher is gone, however it went.

It reads `+PID`, `-PID` and `=FOLDER` lines from a pipe that only the launcher holds. When the pipe closes it
kills those process groups and removes the last folder named. Unlike a parent-death signal, this reaches the
workers' own children too. The file runs as a script, and imports only the standard library.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path


class Guard:
    """The launcher's end of the pipe."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", __file__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def watch(self, group: int) -> None:
        self._send(f"+{group}\n")

    def forget(self, group: int) -> None:
        self._send(f"-{group}\n")

    def remove_at_end(self, scratch: Path) -> None:
        self._send(f"={bytes(scratch).hex()}\n")  # a path may hold any byte

    def close(self) -> None:
        """Kills the groups that are still watched, and removes the scratch folder."""
        self._process.communicate()

    def _send(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the job is worth more than its guard
            self._process.stdin.write(line.encode())


def signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _stand_guard() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a scheduler may signal every process of the job
    groups: set[int] = set()
    scratch = ""
    for line in sys.stdin:
        if line[0] == "=":
            scratch = os.fsdecode(bytes.fromhex(line[1:]))
        else:
            (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        signal_group(group, signal.SIGKILL)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _stand_guard()
