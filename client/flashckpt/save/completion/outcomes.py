"""Opens and resolves the handles of one Checkpointer, and remembers the failures that it has to report."""

import threading
import time
from collections.abc import Callable
from functools import partial

from flashckpt import liveness
from flashckpt.options import DISK
from flashckpt.save.completion.callbacks import CallbackQueue
from flashckpt.save.completion.handle import SaveHandle
from flashckpt_proto.errors import CheckpointError, DeadlineError, NotReplicatedError
from flashckpt_proto.helper_threads import shielded
from flashckpt_proto.saves import SAME_SAVES

_HEARTBEAT_INTERVAL = 0.5
_FURTHER_FAILURES_SHOWN = 8


class Outcomes:
    """The handles of one Checkpointer. It sees to it that the script hears of each failure once.

    What the script's thread calls takes no lock on that thread, since it may be interrupted.
    """

    def __init__(self, timeout: float, directory: str) -> None:
        self.newest_complete: SaveHandle | None = None
        self._timeout, self._directory = timeout, directory
        self._changed = threading.Condition()
        self._pending: list[SaveHandle] = []
        self._complete: set[SaveHandle] = set()  # those of `_pending` that every rank has sealed
        self._unreported: dict[SaveHandle, CheckpointError] = {}
        self._callbacks = CallbackQueue(self._resolved_up_to)

    def add(self, handle: SaveHandle) -> None:
        """Counts a new handle as pending."""
        self._pending.append(handle)

    def pending(self) -> list[SaveHandle]:
        """Returns the handles that have no outcome yet."""
        return self._pending.copy()

    def mark_complete(self, handle: SaveHandle) -> None:
        """Records that every rank has sealed the save. It may still be on its way to disk or to peers."""
        with self._changed:
            if not handle.done():
                self._complete.add(handle)
            if self.newest_complete is None or self.newest_complete.sequence <= handle.sequence:
                self.newest_complete = handle
            self._changed.notify_all()

    def resolve(self, handle: SaveHandle, error: CheckpointError | None) -> None:
        """Gives the handle its outcome, unless it has one already."""
        with self._changed:
            if handle not in self._pending:
                return
            # The order matters, because the script's thread reads all this without the lock.
            if error and not isinstance(error, NotReplicatedError):  # the script gets a warning for that one
                self._unreported[handle] = error
            handle.error, handle.resolved = error, True
            if error is None:
                handle.set_result(None)
            else:
                handle.set_exception(error)
            self._pending.remove(handle)
            self._complete.discard(handle)
            self._changed.notify_all()
        self._callbacks.wake_if_due()

    def mark_reported(self, handle: SaveHandle) -> None:
        """Records that the handle's error has been raised, so that it is not raised a second time."""
        self._unreported.pop(handle, None)

    def raise_unreported(self, *, but: SaveHandle | None = None) -> None:
        """Raises one error for all failed saves that the script has not heard of, except for `but`."""
        if not self._unreported:
            return
        errors = self._unreported.copy()
        if failed := [
            handle for handle in errors if handle is not but and self._unreported.pop(handle, False)
        ]:
            error = errors[failed[0]]
            if len(failed) == 1:
                raise error
            steps = ", ".join(str(handle.step) for handle in failed[1 : 1 + _FURTHER_FAILURES_SHOWN])
            raise type(error)(f"{error} Also failed: step {steps}.")

    def wait(self, handles: list[SaveHandle], timeout: float | None = None, *, for_disk: bool = True) -> None:
        """Waits until each handle is resolved, or with `for_disk=False` at least complete.

        Each handle gets `timeout` seconds of its own. A failed save does not raise here.
        """
        if not all(handle.done() for handle in handles):
            shielded(partial(self._wait, handles, self._timeout if timeout is None else timeout, for_disk))

    def _wait(self, handles: list[SaveHandle], timeout: float, for_disk: bool) -> None:
        for handle in handles:
            deadline = time.monotonic() + timeout
            with self._changed:
                while not handle.done():
                    if handle in self._complete:
                        if not for_disk:
                            break
                        liveness.heartbeat()  # a slow disk is no hang, but a missing rank may be
                    left = deadline - time.monotonic()
                    notified = self._changed.wait(min(left, _HEARTBEAT_INTERVAL))
                    if not notified and left <= _HEARTBEAT_INTERVAL:
                        raise self._deadline_error(handle, timeout)

    def _deadline_error(self, handle: SaveHandle, timeout: float) -> DeadlineError:
        cause = f"lacks a rank. {SAME_SAVES}"
        if handle in self._complete:
            cause = f"is still being written to {self._directory if handle.storage is DISK else 'its peers'}."
        return DeadlineError(f"After {timeout:g} s, the save of step {handle.step} {cause}")

    def wait_for_all(self) -> None:
        """Waits until the saves that are pending now are resolved, and all callbacks have run."""
        self.wait(self.pending())
        shielded(partial(self._callbacks.wait_until_empty, self._timeout))

    def add_callback(self, handle: SaveHandle, function: Callable[[SaveHandle], object]) -> None:
        """Has `function(handle)` called once this save and all earlier ones are resolved."""
        shielded(partial(self._callbacks.add, handle, function))

    def close(self) -> None:
        """Lets the callback thread end once it has nothing left to call."""
        self._callbacks.close()

    def _resolved_up_to(self, sequence: int) -> bool:
        return all(handle.sequence > sequence for handle in self.pending())
