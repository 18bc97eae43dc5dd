"""Sets the priority and the CPUs of the agent's threads. All of it is advice, which a sandbox may refuse."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

_LOWEST_IO_LEVEL = 7


def lower_priority() -> None:
    """Makes this thread, and those that it starts, yield the CPU to a trainer and the disk to a loader.

    It is not niced: a thread that is starved while it holds the GIL would stall every trainer's call.
    """
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(OSError, psutil.Error):
        psutil.Process(threading.get_native_id()).ionice(psutil.IOPRIO_CLASS_BE, _LOWEST_IO_LEVEL)


@contextmanager
def running_on(cpus: Sequence[int]) -> Iterator[None]:
    """Runs the block on these CPUs, so that the pages it allocates lie on their NUMA node.

    Containers forbid `mbind`, but not this.
    """
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)
