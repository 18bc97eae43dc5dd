"""Ends an agent that a signal has stopped, so that the calls which wait for it start another."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from flashckpt_proto import file_locks, runtime

_LOOK_SECONDS = 0.25
# Looks are counted and not seconds, because a scheduler that suspends the job stops this thread too.
_LOOKS_BEFORE_KILL = 10
_IDLE_LOOKS = 40


class StoppedAgentWatch:
    """Looks at the agent's process while calls wait for it. A kill loses nothing: the next adopts all."""

    def __init__(self, runtime_dir: Path) -> None:
        self._runtime_dir = runtime_dir
        self._calls = 0
        self._watching = False
        self._lock = threading.Lock()

    @contextmanager
    def during_call(self) -> Iterator[None]:
        with self._lock:
            self._calls += 1
            if not self._watching:
                with suppress(RuntimeError):  # Python is exiting
                    threading.Thread(target=self._watch, name="flashckpt-agent-watch", daemon=True).start()
                    self._watching = True
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1

    def _watch(self) -> None:
        idle_looks = stopped_looks = 0
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                idle_looks = 0 if self._calls else idle_looks + 1
                if idle_looks > _IDLE_LOOKS:
                    self._watching = False
                    return
            agent = None if idle_looks else stopped_agent(self._runtime_dir)
            stopped_looks = stopped_looks + 1 if agent else 0
            if agent and stopped_looks >= _LOOKS_BEFORE_KILL:
                stopped_looks = 0
                with suppress(psutil.Error):
                    agent.kill()


def stopped_agent(runtime_dir: Path, status: str = psutil.STATUS_STOPPED) -> psutil.Process | None:
    """Returns the agent if it has this status, and is in sight of this pid namespace."""
    with suppress(OSError, psutil.Error), open(runtime_dir / runtime.LOCK, "rb") as lock:
        pid = file_locks.holder(lock.fileno(), 0)
        if pid and pid > 0 and (agent := psutil.Process(pid)).status() == status:
            return agent
    return None
