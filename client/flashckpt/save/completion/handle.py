"""The outcome of a save, and the order in which outcomes are told."""

import logging
import threading
import time
from collections.abc import Callable

from flashckpt import liveness
from flashckpt.options import StorageType
from flashckpt_proto.errors import CheckpointError, DeadlineError, NotReplicatedError
from flashckpt_proto.saves import SAME_SAVES

log = logging.getLogger("flashckpt")

_BETWEEN_HEARTBEATS = 0.5


class SaveHandle:
    """A save under way. It succeeds when it is committed (DISK), or complete and on its peers (MEMORY)."""

    def __init__(self, outcomes: "Outcomes", sequence: int, step: int, storage: StorageType) -> None:
        self.step = step
        self.storage = storage
        self.error: CheckpointError | None = None  # once done
        self._outcomes = outcomes
        self._sequence = sequence
        self._done = False
        self._complete = False
        self._wait_captured: Callable[[], None] = lambda: None

    def __repr__(self) -> str:
        state = "failed" if self.error else "done" if self._done else "pending"
        return f"<SaveHandle step={self.step} {self.storage.name} {state}>"

    def done(self) -> bool:
        return self._done

    def wait(self, timeout: float | None = None) -> None:
        """Raises if the save failed, or after `timeout` seconds, by default the Checkpointer's."""
        self._outcomes.wait([self], timeout)
        if self.error:
            self._outcomes.mark_reported(self)
            raise self.error

    def wait_captured(self) -> None:
        """Returns once the state may change again, which without `overlap` is at once."""
        self._wait_captured()

    def add_done_callback(self, fn: Callable[["SaveHandle"], object]) -> None:
        """Calls `fn(handle)` once, on a library thread, after the callbacks of all earlier saves."""
        self._outcomes.add_callback(self, fn)


class Outcomes:
    """The handles of one Checkpointer."""

    def __init__(self, timeout: float) -> None:
        self.newest_complete: SaveHandle | None = None
        self._timeout = timeout
        self._changed = threading.Condition()
        self._pending: list[SaveHandle] = []
        self._unreported: list[SaveHandle] = []
        self._callbacks: list[tuple[SaveHandle, Callable[[SaveHandle], object]]] = []
        self._caller: threading.Thread | None = None

    def open(self, sequence: int, step: int, storage: StorageType) -> SaveHandle:
        with self._changed:
            self._pending.append(SaveHandle(self, sequence, step, storage))
            return self._pending[-1]

    def pending(self) -> list[SaveHandle]:
        with self._changed:
            return list(self._pending)

    def mark_complete(self, handle: SaveHandle) -> None:
        with self._changed:
            handle._complete = True
            if self.newest_complete is None or self.newest_complete._sequence <= handle._sequence:
                self.newest_complete = handle
            self._changed.notify_all()

    def resolve(self, handle: SaveHandle, error: CheckpointError | None) -> None:
        with self._changed:
            if handle._done:
                return
            handle.error, handle._done = error, True
            self._pending.remove(handle)
            if error and not isinstance(error, NotReplicatedError):  # that one is told in a warning
                self._unreported.append(handle)
            self._changed.notify_all()

    def mark_reported(self, handle: SaveHandle) -> None:
        with self._changed:
            self._unreported = [other for other in self._unreported if other is not handle]

    def raise_unreported(self, *, but: SaveHandle | None = None) -> None:
        with self._changed:
            failed = [handle for handle in self._unreported if handle is not but]
            self._unreported = [handle for handle in self._unreported if handle is but]
        if failed and (error := failed[0].error):
            steps = ", ".join(str(handle.step) for handle in failed[1:9])
            raise type(error)(f"{error} Also failed: step {steps}.") if steps else error

    def wait(self, handles: list[SaveHandle], timeout: float | None = None, *, for_disk: bool = True) -> None:
        timeout = self._timeout if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        for handle in handles:
            deadline = time.monotonic() + timeout
            with self._changed:
                while not (handle._done or (handle._complete and not for_disk)):
                    if handle._complete:  # a slow disk is no hang, but a missing rank may be
                        liveness.heartbeat()
                    left = deadline - time.monotonic()
                    if not self._changed.wait(min(left, _BETWEEN_HEARTBEATS)) and left <= _BETWEEN_HEARTBEATS:
                        cause = (
                            "is still being written." if handle._complete else f"lacks a rank. {SAME_SAVES}"
                        )
                        raise DeadlineError(f"After {timeout:g} s, the save of step {handle.step} {cause}")

    def wait_for_callbacks(self) -> None:
        with self._changed:
            if self._caller is not threading.current_thread():
                self._changed.wait_for(lambda: self._caller is None, self._timeout)

    def add_callback(self, handle: SaveHandle, fn: Callable[[SaveHandle], object]) -> None:
        with self._changed:
            self._callbacks.append((handle, fn))
            self._callbacks.sort(key=lambda entry: entry[0]._sequence)
            if self._caller is None:
                self._caller = threading.Thread(
                    target=self._call_back, name="flashckpt-callbacks", daemon=True
                )
                self._caller.start()
            self._changed.notify_all()

    def _call_back(self) -> None:
        while True:
            with self._changed:
                if not self._callbacks:
                    self._caller = None
                    self._changed.notify_all()
                    return
                self._changed.wait_for(
                    lambda: all(h._sequence > self._callbacks[0][0]._sequence for h in self._pending)
                )
                handle, fn = self._callbacks.pop(0)
            try:
                fn(handle)
            except BaseException:
                log.exception("A callback of the save of step %d raised", handle.step)
