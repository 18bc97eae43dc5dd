"""This node's worker processes. Each leads a process group, and signals go to the whole group."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flashckpt.launcher.guard import Guard, signal_group
from flashckpt.launcher.standby import Standby
from flashckpt.liveness import CAUSE_VARIABLE, FILE_VARIABLE, LivenessFile

_POLL = 0.01
_TIME_TO_DIE = 5.0  # after SIGKILL; a process stuck in a driver may never go


class Stopping(Exception):
    """The launcher got a signal, so no worker may start."""


@dataclass(frozen=True)
class Worker:
    """One worker process."""

    rank: int
    process: subprocess.Popen[bytes]
    liveness: LivenessFile
    error_log: str | None  # the file that takes its stderr

    def describe_exit(self) -> str:
        code = self.process.returncode
        if code >= 0:
            return f"rank {self.rank} exited with code {code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"rank {self.rank} was killed by {names.get(-code, f'signal {-code}')}"


class Workers:
    """The workers of the current generation. The supervisor's thread and the main thread both use it."""

    def __init__(self, env: Mapping[str, str], preload: Sequence[str] | None) -> None:
        """Sets up. `env` is added to each worker's environment. With a `preload` list, spares are kept."""
        self.current: list[Worker] = []
        self.stopping = threading.Event()
        self.restart_cause: Callable[[], str | None] = lambda: None  # for the workers that start next
        self._env = env
        self._scratch: Path | None = None  # holds the liveness files of the current generation
        self.guard = Guard()
        self._standby = None if preload is None else Standby(preload, self.guard)
        self._groups: set[int] = set()
        self._lock = threading.RLock()

    def start(
        self, command: Sequence[str], env: Mapping[str, str], stdout: IO[str] | None, stderr: IO[str] | None
    ) -> subprocess.Popen[bytes]:
        """Starts the next local rank, in its spare interpreter if it has one."""
        cause = self.restart_cause()
        with self._lock:
            if self.stopping.is_set():
                raise Stopping
            local_rank = len(self.current)
            liveness = LivenessFile(self._scratch_folder() / str(local_rank))
            env = {**env, **self._env, FILE_VARIABLE: str(liveness.path)}
            env |= {CAUSE_VARIABLE: cause} if cause else {}
            process = self._standby and self._standby.activate(local_rank, command, env, stdout, stderr)
            if not process:
                process = subprocess.Popen(
                    command, env=env, stdout=stdout, stderr=stderr, start_new_session=True
                )
                self.guard.watch(process.pid)
            self._groups.add(process.pid)
            self.current.append(Worker(int(env["RANK"]), process, liveness, stderr.name if stderr else None))
            if self._standby:
                self._standby.refill(local_rank, command, env)
            return process

    def warm_up(self, commands: Sequence[Sequence[str]]) -> None:
        """Has a spare interpreter wait for each local rank of a node that is not a member yet."""
        with self._lock:
            if self._standby and not self.stopping.is_set():
                for rank, command in enumerate(commands):
                    self._standby.warm_up(rank, command, {**os.environ, **self._env, "LOCAL_RANK": str(rank)})

    def running(self) -> list[Worker]:
        return [worker for worker in self.current if worker.process.poll() is None]

    def wait_for_failure(self, timeout: float) -> Worker | None:
        """Returns a worker as soon as one has failed, or None after `timeout` or a signal."""
        deadline = time.monotonic() + timeout
        while True:
            failed = []
            for worker in self.current:
                if code := worker.process.poll():
                    failed.append(worker)
                elif code == 0 and not self.stopping.is_set():
                    self._release(worker.process.pid)  # its id may be reused while the others run on
            if failed:  # one that a signal killed is likelier the cause than one that then lost its peer
                return min(failed, key=lambda worker: worker.process.returncode > 0)
            if time.monotonic() >= deadline or self.stopping.wait(_POLL):
                return None

    def send(self, number: int) -> None:
        with self._lock:
            for group in self._groups:
                signal_group(group, number)

    def kill(self) -> None:
        """Kills what is left of the workers and of their children, such as data loaders."""
        with self._lock:
            self.send(signal.SIGKILL)
            for group in list(self._groups):
                self._release(group)

    def clear(self) -> None:
        """Makes room for the next generation."""
        self.kill()
        deadline = time.monotonic() + _TIME_TO_DIE
        while self.running() and time.monotonic() < deadline:
            time.sleep(_POLL)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self.current, self._scratch = [], None

    def stop_starting(self) -> None:
        with self._lock:
            self.stopping.set()
            if self._standby:
                self._standby.close()

    def close(self) -> None:
        self.stop_starting()
        self.kill()
        self.guard.close()

    def _scratch_folder(self) -> Path:
        """Returns this generation's folder. Each has a new one, since a cleaner of /tmp removes old ones."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="flashckpt-run-"))
            self.guard.remove_at_end(self._scratch)
        return self._scratch

    def _release(self, group: int) -> None:
        with self._lock:
            if group in self._groups:
                self._groups.remove(group)
                self.guard.forget(group)
