"""Admits one call at a time into a Checkpointer, and none after it has closed or from a forked child."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TypeVar

import torch

from flashckpt import liveness
from flashckpt_proto.errors import UsageError
from flashckpt_proto.helper_threads import Task

Result = TypeVar("Result")


class CallGuard:
    """The lock of one Checkpointer. `directory` names that Checkpointer in errors.

    An interrupt may land anywhere, even in a `finally`. So the lock is released twice over, and it is
    reentrant, so that a thread which has leaked it all the same gets in again.
    """

    def __init__(self, directory: str) -> None:
        self.closed = False
        self._directory = directory
        self._pid = os.getpid()
        self._lock = threading.RLock()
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
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is CallGuard._locked.__code__ and frame.f_locals["self"] is self:
                raise UsageError(
                    "A Checkpointer was called from inside its own call. In a signal handler, set a flag."
                )
            frame = frame.f_back

    def exclusive(self, work: Callable[[], Result]) -> Result:
        """Returns `work()`. It keeps other threads out meanwhile, and sends a heartbeat at each end."""
        self.check_process()
        self.check_not_nested()
        try:
            return self._locked(work)
        except BaseException:
            self._release()
            raise

    def when_idle(self, cleanup: Callable[[], None]) -> None:
        """Runs `cleanup` now, or leaves it to the thread that is inside a call, for when that call ends.

        That way a Checkpointer can leave at once, and yet no slot is unmapped while a save copies into it.
        """
        self._cleanup = cleanup
        self._try_cleanup()

    def _locked(self, work: Callable[[], Result]) -> Result:
        self._lock.acquire()
        if self.closed:
            raise UsageError(f"The Checkpointer of {self._directory} is closed.")
        liveness.heartbeat()
        result = keeping_modes(work)
        self._release()
        return result

    def _release(self) -> None:
        """Lets go of the lock, if this thread has it."""
        liveness.heartbeat()
        with suppress(RuntimeError):
            while True:
                self._lock.release()
        if self._cleanup:
            Task(self._try_cleanup).start().result()

    def _try_cleanup(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                cleanup, self._cleanup = self._cleanup, None
                if cleanup:
                    cleanup()
            finally:
                self._lock.release()


def keeping_modes(work: Callable[[], Result]) -> Result:
    """Returns `work()`, and puts back the mode of a `with` block that is interrupted as it begins or ends."""
    collects, grad, inference = gc.isenabled(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    try:
        return work()
    except BaseException as error:
        if torch.is_inference_mode_enabled() != inference:
            traceback.clear_frames(error.__traceback__)  # the mode ends with the object that a frame holds
        torch.set_grad_enabled(grad)
        if collects:
            gc.enable()
        raise
