"""The thread that finishes a Checkpointer's overlapped saves."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

import torch

from flashckpt import devices

log = logging.getLogger("flashckpt")


class CopyThread:
    """Runs jobs in order on one long-lived thread, so that a save does not pay for starting one.

    It is a daemon, so its owner must `wait` before the interpreter exits. A ThreadPoolExecutor would not do:
    it joins its thread at exit with no deadline, and a KeyboardInterrupt inside `submit` can leave one of its
    locks held. Here each step that the caller takes is one atomic call.
    """

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()  # a job stays in it until it has ended
        self._keep_running: SimpleQueue[bool] = SimpleQueue()  # each item wakes the thread
        self._device: torch.device | None = None
        self._thread = threading.Thread(target=self._run_jobs, name="flashckpt-overlap", daemon=True)
        try:
            self._thread.start()
            self._accepts_jobs = True
        except RuntimeError:  # Python is exiting
            self._accepts_jobs = False

    def submit(self, job: Callable[[], None], device: torch.device | None = None) -> None:
        """Runs the job after the earlier ones, on a thread that is bound to the device.

        Where there is no thread, as late in Python's exit, the job runs before this returns.
        """
        if not self._accepts_jobs:
            job()
            return
        if device is not None and device != self._device:
            self._jobs.append(lambda: devices.bind_thread(device))
            self._device = device
        self._jobs.append(job)
        self.wake()

    def wake(self) -> None:
        """Has the thread look for jobs. Call it after an interrupt, which may have cut `submit` short."""
        self._keep_running.put(True)

    def has(self, job: Callable[[], None]) -> bool:
        """Returns whether the job is queued or running."""
        return job in self._jobs.copy()

    def wait(self, timeout: float) -> bool:
        """Waits for the jobs submitted so far, and returns whether they have ended."""
        if not self._jobs:
            return True
        if not self._accepts_jobs:  # the thread ends after the jobs that it still has
            self._thread.join(timeout)
            return not self._jobs
        reached = threading.Lock()
        reached.acquire()
        self.submit(reached.release)
        return reached.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))

    def stop(self, timeout: float) -> None:
        """Ends the thread after the jobs that it has, and waits so long for that."""
        if self._accepts_jobs:
            self._accepts_jobs = False
            self._keep_running.put(False)
            self._thread.join(timeout)

    def _run_jobs(self) -> None:
        keep_running = True
        while keep_running:
            keep_running = self._keep_running.get()
            while self._jobs:
                try:
                    self._jobs[0]()
                except Exception:
                    log.exception("A job of the copy thread raised")
                self._jobs[0] = _nothing  # frees the job's tensors here, before anyone sees that it has ended
                self._jobs.popleft()


def _nothing() -> None:
    pass
