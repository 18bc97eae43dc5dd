"""Runs work on helper threads, so that its caller can be interrupted, or give up at a deadline.

Python raises a signal handler's exception on the main thread, between any two instructions. That can leave a
lock of gRPC or of `threading` held for good. And a call into a share that hangs never returns at all. So such
work runs on a helper, where it always runs to its end, and the caller only waits.

A ThreadPoolExecutor would not do: it joins its threads at exit with no deadline, and its `submit` takes locks
in Python code. Here each step that the caller takes is one atomic call.
"""

import _thread
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from flashckpt_proto.errors import DeadlineError

Item = TypeVar("Item")
Result = TypeVar("Result")
LEAST_PATIENCE = 2.0  # seconds that any storage gets, however short the `timeout`
_IDLE_SECONDS = 10.0  # after which a helper ends
_SIGNAL_POLL = 0.1  # a signal that another thread has caught does not end the main thread's wait

_tasks: "SimpleQueue[Task[Any]]" = SimpleQueue()
_idle: list[None] = []  # one item for each helper that no task is counting on


class Latch:
    """A `threading.Event` that is set once, and that an interrupt of a waiting thread cannot leave locked."""

    def __init__(self) -> None:
        self.is_set = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        self.is_set = True
        self._wakeups.put(None)

    def wait(self, timeout: float = math.inf) -> bool:
        """Returns whether it was set within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            with suppress(Empty):
                self._wakeups.get(timeout=min(left, _SIGNAL_POLL))
                self._wakeups.put(None)  # for the next thread that waits
        return self.is_set


class Task(Generic[Result]):
    """One call of `work` on a helper."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.ended = Latch()
        self._work: Callable[[], Result] | None = work
        self._error: BaseException | None = None
        self._decision: dict[str, bool] = {}  # whether it runs: the first `setdefault` decides

    def start(self) -> "Task[Result]":
        """Hands it to a helper. If no thread can be started, as when Python exits, it runs here and now."""
        if _find_helper():
            _tasks.put(self)
        else:
            self.run()
            self.ended.set()
        return self

    def cancel(self) -> bool:
        """Keeps it from running unless it has begun. Returns whether it will never run."""
        return not self._decision.setdefault("runs", False)

    def result(self) -> Result:
        """Waits for the work, and returns or raises what it did."""
        self.ended.wait()
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # or the error and this frame would keep each other, and tensors, alive

    def run(self) -> None:
        try:
            if self._work and self._decision.setdefault("runs", True):
                self._result = self._work()
        except BaseException as error:
            self._error = error
        self._work = None


def shielded(work: Callable[[], Result]) -> Result:
    """Returns `work()`, which runs to its end even if this call is interrupted. It must end by itself."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    return Task(work).start().result()


def within(timeout: float, what: str, work: Callable[[], Result]) -> Result:
    """Returns `work()`, which uses the storage that `what` names, or raises DeadlineError if that hangs."""
    task, timeout = Task(work).start(), max(timeout, LEAST_PATIENCE)
    if not task.ended.wait(timeout):
        raise storage_hangs(timeout, what)
    return task.result()


def storage_hangs(timeout: float, what: str) -> DeadlineError:
    return DeadlineError(
        f"The storage of {what} did not answer in {timeout:g} s. See whether the share hangs, or raise "
        "`timeout`."
    )


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """Returns `function(item)` for each item, in order, from at most so many threads including this one.

    After an error no further item starts. It is raised once those under way have ended.
    """
    numbered = list(enumerate(items))
    remaining, results, failed = iter(numbered), dict[int, Result](), list[None]()

    def work() -> None:
        try:
            for number, item in remaining:
                if failed:
                    break
                results[number] = function(item)
        except BaseException:
            failed.append(None)
            raise

    helpers = [Task(work).start() for _ in range(min(threads, len(numbered)) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            helper.ended.wait()
    for helper in helpers:
        helper.result()
    return [results[number] for number, _ in numbered]


def _find_helper() -> bool:
    """Makes sure that a helper will take the next task. Returns False if none can be started."""
    try:
        _idle.pop()
    except IndexError:
        try:
            _thread.start_new_thread(_serve, ())
        except RuntimeError:
            return False
    return True


def _serve() -> None:
    while True:
        try:
            task = _tasks.get(timeout=_IDLE_SECONDS)
        except Empty:
            with suppress(IndexError):  # a task is on its way
                return _idle.pop()
        else:
            task.run()
            _idle.append(None)  # first, so that a caller's next task starts no thread
            task.ended.set()
            del task


def _forget_helpers() -> None:
    global _tasks
    _tasks = SimpleQueue()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_helpers)
