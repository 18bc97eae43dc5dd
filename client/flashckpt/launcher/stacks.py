"""Printing the stacks of hung workers.

Workers run with Python's fault handler on, which prints every thread's stack on SIGABRT. It needs neither
the GIL nor an import of flashckpt, so it works wherever a worker is stuck.
"""

import contextlib
import os
import signal
import time
from collections.abc import Sequence

import psutil

from flashckpt.launcher.report import say
from flashckpt.launcher.workers import Worker

ENVIRONMENT = {"PYTHONFAULTHANDLER": "1"}

_TIME_TO_PRINT = 2.0


def abort_with_stacks(frozen: Sequence[Worker]) -> None:
    """Aborts stopped workers and their children one by one, so that stacks neither move nor interleave."""
    for worker in frozen:
        for process in _family(worker.process.pid):
            whose = "rank" if process.pid == worker.process.pid else "a child of rank"
            where = f" is in {worker.error_log}" if worker.error_log else ":"
            say(f"stack of {whose} {worker.rank} (pid {process.pid}){where}")
            with contextlib.suppress(psutil.Error):
                _abort(process)


def _family(leader: int) -> list[psutil.Process]:
    """Returns the worker and its descendants, without those that have left its group, as an agent does."""
    family = []
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(leader)
        for process in [worker, *worker.children(recursive=True)]:
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(process.pid) == leader:
                    family.append(process)
    return family


def _abort(process: psutil.Process) -> None:
    # A limit of one byte is the kernel's way to refuse a core dump even to a collector's pipe.
    hard = process.rlimit(psutil.RLIMIT_CORE)[1]
    process.rlimit(psutil.RLIMIT_CORE, (1 if hard else 0, hard))
    process.send_signal(signal.SIGABRT)
    process.resume()
    deadline = time.monotonic() + _TIME_TO_PRINT
    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        time.sleep(0.01)
