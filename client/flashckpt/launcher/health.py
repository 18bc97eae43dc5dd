"""Runs the user's `--health-check`."""

import signal
import subprocess
import time

from flashckpt.launcher.guard import signal_group
from flashckpt.launcher.workers import Stopping, Workers


def find_problem(command: str, seconds: float, workers: Workers) -> str | None:
    """Returns how the check has failed, or None if it has passed. It leaves none of its processes behind."""
    check = subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL, start_new_session=True)
    deadline = time.monotonic() + seconds
    workers.guard.watch(check.pid)
    try:
        while check.poll() is None:
            if time.monotonic() > deadline:
                return f"it did not end within {seconds:g} s"
            if workers.stopping.wait(0.01):
                raise Stopping
    finally:
        signal_group(check.pid, signal.SIGKILL)
        workers.guard.forget(check.pid)
    return f"it exited with code {check.returncode}" if check.returncode else None
