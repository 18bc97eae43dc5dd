"""Runs work on helper threads, so that its caller can be interrupted, or give up at a deadline.

Python raises a signal handler's exception on the main thread, between any two instructions. That can leave a
lock of gRPC or of `threading` held for good. And a call into a share that hangs never returns at all. So such
work runs on a helper, where it always runs to its end, and the caller only waits.

A ThreadPoolExecutor would not do: it joins its threads at exit with no deadline, and its `submit` takes locks
in Python code. Here each step that the caller takes is one atomic call.
"""

import _thread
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
_IDLE_SECONDS = 10.0  # after which a helper ends
_SIGNAL_POLL = 0.1  # a signal that another thread has caught does not end the main thread's wait

_tasks: "SimpleQueue[Task[Any]]" = SimpleQueue()
_idle: list[None] = []  # one item for each helper that no task is counting on


class Task(Generic[Result]):
    """A call of `work`, which starts at once. Where Python is exiting and starts no thread, it runs here."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.done = False
        self._work: Callable[[], Result] | None = work
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        if _find_helper():
            _tasks.put(self)
        else:
            self.run()
            self.finish()

    def wait(self, timeout: float = threading.TIMEOUT_MAX) -> bool:
        """Returns whether the work has ended within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not self.done and (left := deadline - time.monotonic()) > 0:
            self._running.acquire(timeout=min(left, _SIGNAL_POLL))
        return self.done

    def result(self) -> Result:
        """Waits for the work, and returns or raises what it did."""
        self.wait()
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            del self  # or the error and this frame would keep each other, and the caller's tensors, alive

    def run(self) -> None:
        assert self._work is not None
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        self._work = None
        del self

    def finish(self) -> None:
        self.done = True
        self._running.release()


def shielded(work: Callable[[], Result]) -> Result:
    """Returns `work()`, which runs to its end even if this call is interrupted. It must end by itself."""
    return Task(work).result()


def within(timeout: float, what: str, work: Callable[[], Result]) -> Result:
    """Returns `work()`, which uses the storage that `what` names, or raises DeadlineError if that hangs."""
    if not (tasks := [Task(work)])[0].wait(timeout):
        raise storage_hangs(timeout, what)
    return tasks.pop().result()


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

    helpers = [Task(work) for _ in range(min(threads, len(numbered)) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            helper.wait()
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
            task.finish()
            del task


def _forget_helpers() -> None:
    global _tasks
    _tasks = SimpleQueue()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_helpers)
