"""`SaveHandle`, the future of one save."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from flashckpt.options import StorageType
from flashckpt_proto.errors import CheckpointError

if TYPE_CHECKING:
    from flashckpt.save.completion.outcomes import Outcomes


class SaveHandle(Future[None]):
    """The future of one save. It cannot be cancelled.

    A DISK save succeeds when it is committed. A MEMORY save succeeds when it is complete and, with replicas,
    on its peers. Unlike a plain `Future`, a handle never waits without a deadline.
    """

    def __init__(
        self,
        outcomes: "Outcomes",
        sequence: int,
        step: int,
        storage: StorageType,
        wait_captured: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.step = step
        self.storage = storage
        self.error: CheckpointError | None = None  # set when the save fails
        self.sequence = sequence  # its number within this attempt; 0 for a save of an earlier attempt
        self.resolved = False
        self._outcomes = outcomes
        self._wait_captured = wait_captured

    def __repr__(self) -> str:
        state = "failed" if self.error else "done" if self.done() else "pending"
        return f"<SaveHandle step={self.step} {self.storage.name} {state}>"

    def done(self) -> bool:
        """Returns whether it has its outcome. A plain `Future` takes a lock here, which Ctrl-C could leak."""
        return self.resolved

    def running(self) -> bool:
        return not self.resolved

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the outcome, and raises the save's error if it failed.

        Raises `DeadlineError` after `timeout` seconds, by default the Checkpointer's `timeout`.
        """
        self._outcomes.wait([self], timeout)
        if self.error:
            self._outcomes.mark_reported(self)
            raise self.error

    def result(self, timeout: float | None = None) -> None:
        """The same as `wait`."""
        self.wait(timeout)

    def exception(self, timeout: float | None = None) -> CheckpointError | None:
        """Waits as `wait` does, and returns `error`. The Checkpointer's next call still raises it."""
        self._outcomes.wait([self], timeout)
        return self.error

    def wait_captured(self) -> None:
        """Returns once the state may change again, which without `overlap` is at once."""
        if self._wait_captured:
            self._wait_captured()

    def add_done_callback(self, fn: Callable[["SaveHandle"], object]) -> None:
        """Calls `fn(handle)` once, on a library thread, after the callbacks of all earlier saves.

        A plain `Future` would call it on the caller's thread or the tracker's, and in any order.
        """
        self._outcomes.add_callback(self, fn)
