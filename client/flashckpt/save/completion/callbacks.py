"""Calls the callbacks of saves on one background thread, in the order of the saves."""

import bisect
import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from flashckpt.save.completion.handle import SaveHandle

log = logging.getLogger("flashckpt")


class _Callback(NamedTuple):
    """A function that waits to be called with its handle."""

    handle: SaveHandle
    function: Callable[[SaveHandle], object]


class CallbackQueue:
    """The callbacks that have not run yet. `is_due(sequence)` says whether those of a save may run.

    The thread starts with the first callback and stays until `close`, and it is woken only for a callback
    that is due. A script that adds one to every save thus pays for no thread start and no needless wake-up.
    """

    def __init__(self, is_due: Callable[[int], bool]) -> None:
        self._is_due = is_due
        lock = threading.RLock()
        self._has_work = threading.Condition(lock)
        self._emptied = threading.Condition(lock)
        self._queued: list[_Callback] = []  # in the order of their saves
        self._unfinished = 0  # those that are queued, and the one that is running
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, handle: SaveHandle, function: Callable[[SaveHandle], object]) -> None:
        with self._has_work:
            bisect.insort(self._queued, _Callback(handle, function), key=lambda other: other.handle.sequence)
            self._unfinished += 1
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="flashckpt-callbacks", daemon=True)
                self._thread.start()
            self.wake_if_due()

    def wake_if_due(self) -> None:
        """Wakes the thread if a callback can run. Call it whenever a save has been resolved."""
        with self._has_work:
            if self._first_is_due():
                self._has_work.notify()

    def wait_until_empty(self, timeout: float) -> None:
        """Waits until all callbacks have run, or time is up. Inside a callback it returns at once."""
        with self._emptied:
            if self._thread is not threading.current_thread():
                self._emptied.wait_for(lambda: not self._unfinished, timeout)

    def close(self) -> None:
        """Lets the thread end when the queue is empty. A callback that is added later still runs."""
        with self._has_work:
            self._closed = True
            self._has_work.notify()

    def _first_is_due(self) -> bool:
        return bool(self._queued) and self._is_due(self._queued[0].handle.sequence)

    def _run(self) -> None:
        while self._call_next():
            with self._emptied:
                self._unfinished -= 1
                self._emptied.notify_all()

    def _call_next(self) -> bool:
        """Waits for a callback that is due, and calls it. Returns False when the thread should end."""
        with self._has_work:
            self._has_work.wait_for(lambda: self._first_is_due() or (self._closed and not self._queued))
            if not self._queued:
                self._thread = None
                return False
            handle, function = self._queued.pop(0)
        try:
            function(handle)
        except BaseException:
            log.exception("A callback of the save of step %d raised", handle.step)
        return True
