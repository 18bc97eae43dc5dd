"""Admits one call at a time into a Checkpointer, and none after it has closed or from a forked child."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flashckpt import liveness
from flashckpt_proto.errors import UsageError


class CallGuard:
    """The lock of one Checkpointer. `directory` names that Checkpointer in errors."""

    def __init__(self, directory: str) -> None:
        self.closed = False
        self._directory = directory
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._owner_thread: int | None = None
        self._cleanup: Callable[[], None] | None = None  # waits for the call in progress to end

    @property
    def in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        """Raises in a forked child, which has none of the Checkpointer's threads."""
        if self.in_forked_child:
            raise UsageError(
                "A Checkpointer cannot be used in a forked child. Make a new one in a spawned process."
            )

    def check_not_nested(self) -> None:
        """Raises if this thread is inside a call already. A signal handler there would wait for itself."""
        if self._owner_thread == threading.get_ident():
            raise UsageError(
                "A Checkpointer was called from inside its own call. In a signal handler, set a flag."
            )

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other threads out for the block, and sends the launcher a heartbeat at each end of it."""
        self.check_process()
        self.check_not_nested()
        try:
            with self._lock:
                if self.closed:
                    raise UsageError(f"The Checkpointer of {self._directory} is closed.")
                self._owner_thread = threading.get_ident()
                liveness.heartbeat()
                try:
                    yield
                finally:
                    self._owner_thread = None
                    liveness.heartbeat()
        finally:
            if self._cleanup:
                self._try_cleanup()

    def when_idle(self, cleanup: Callable[[], None]) -> None:
        """Runs `cleanup` now, or leaves it to the thread that is inside a call, for when that call ends.

        That way a Checkpointer can leave at once, and yet no slot is unmapped while a save copies into it.
        """
        self._cleanup = cleanup
        self._try_cleanup()

    def _try_cleanup(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                cleanup, self._cleanup = self._cleanup, None
                if cleanup:
                    cleanup()
            finally:
                self._lock.release()
