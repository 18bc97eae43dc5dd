"""Runs contenders in processes of their own, so that none disturbs another's memory and a hang ends only one.

Nothing here imports flashckpt: a forked process must still be free to import the baseline's source.
"""

import ctypes
import multiprocessing
import os
import shutil
import signal
import socket
import struct
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")  # a child shares the parent's state until it writes to it
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_IDLE_WINDOW = 0.02  # seconds

T = TypeVar("T")


class Failed(Exception):
    """A measurement raised, hung, died, or restored wrong bytes."""


class _Reply(NamedTuple):
    result: Any = None
    error: str | None = None


class Worker:
    """A forked process that builds an object with `make()`, and then calls its methods on request.

    The constructor does not wait, so that the ranks of a job can start side by side. The first `receive`
    reports how `make()` went.
    """

    def __init__(self, make: Callable[[], Any], *, log: Path | None = None, timeout: float = 600) -> None:
        self._pipe, theirs = _FORK.Pipe()
        self._timeout = timeout
        self._process = _FORK.Process(target=_serve, args=(make, theirs, log))
        self._process.start()
        theirs.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` reports the death
            self._pipe.send((method, arguments))

    def receive(self) -> Any:
        if not self._pipe.poll(self._timeout):
            raise Failed(f"no answer in {self._timeout:g} s")
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise Failed("its process died") from None
        if reply.error is not None:
            raise Failed(reply.error)
        return reply.result

    def kill(self) -> None:
        """Ends the process, and those that it started in its group."""
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


class Job:
    """One Worker for each rank. A call goes to all ranks at once, and returns their results in rank order."""

    def __init__(self, make: Callable[[int], Any], ranks: int, *, log: Path, timeout: float) -> None:
        self._workers = [
            Worker(lambda rank=rank: make(rank), log=log, timeout=timeout) for rank in range(ranks)
        ]
        try:
            for worker in self._workers:
                worker.receive()
        except BaseException:
            self.kill()
            raise

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def call(self, method: str, *arguments: Any) -> list[Any]:
        for worker in self._workers:
            worker.send(method, *arguments)
        return [worker.receive() for worker in self._workers]

    def kill(self) -> None:
        while self._workers:
            self._workers.pop().kill()


def run_in_child(function: Callable[[], T], timeout: float = 3600) -> T:
    """Returns `function()` from a forked process, which ends with it."""
    with Worker(lambda: function, timeout=timeout) as worker:
        worker.receive()
        worker.send("__call__")
        result: T = worker.receive()
        return result


apart = run_in_child


def _serve(make: Callable[[], Any], pipe: Connection, log: Path | None) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, lambda *_: os.killpg(0, signal.SIGKILL))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGHUP)  # so an interrupted run leaves no process
    if log:
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    try:
        made = make()
        pipe.send(_Reply())
        while True:
            method, arguments = pipe.recv()
            pipe.send(_Reply(getattr(made, method)(*arguments)))
    except BaseException as error:  # DCP's errors are no Exceptions
        traceback.print_exc()
        pipe.send(_Reply(error=f"{type(error).__name__}: {str(error).strip()[:200]}"))


@contextmanager
def private_node(parent: Path) -> Iterator[Path]:
    """Yields a new folder to write to. Checkpointers that start meanwhile get their own agent and memory.

    On leaving, this ends every agent whose runtime folder lies in that folder, and removes both.
    """
    slots = tempfile.mkdtemp(prefix="bench-", dir=os.environ.get("FLASHCKPT_SHM_DIR", "/dev/shm"))
    parent.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="bench-", dir=parent)).resolve()
    before = dict(os.environ)
    os.environ.update(FLASHCKPT_RUNTIME_DIR=str(root / "runtime"), FLASHCKPT_SHM_DIR=slots)
    try:
        yield root
    finally:
        for runtime in list(root.rglob("runtime*")):
            if pid := agent_pid(runtime):
                os.kill(pid, signal.SIGKILL)
        for segment in Path("/dev/shm").glob(f"{root.name}-*"):  # DLRover's
            segment.unlink()
        shutil.rmtree(slots, ignore_errors=True)
        shutil.rmtree(root, ignore_errors=True)
        os.environ.clear()
        os.environ.update(before)


def agent_pid(runtime: Path | None = None) -> int | None:
    """Returns the pid of the agent in a runtime folder, by default this process's, or None if none listens.

    It asks the kernel who owns the socket, which works for an agent of any commit.
    """
    runtime = runtime or Path(os.environ["FLASHCKPT_RUNTIME_DIR"])
    for path in runtime.glob("agent-*.sock"):
        folder = os.open(runtime, os.O_RDONLY)  # a socket's path ends at 107 bytes
        try:
            with socket.socket(socket.AF_UNIX) as probe, suppress(ConnectionError, FileNotFoundError):
                probe.connect(f"/proc/self/fd/{folder}/{path.name}")
                credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                return int(_CREDENTIALS.unpack(credentials)[0])
        finally:
            os.close(folder)
    return None


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time of all threads of a process, to the nanosecond, where /proc counts in ticks."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def wait_until_idle(pid: int) -> None:
    """Waits until a process uses less than a tenth of a core."""
    while True:
        before = cpu_seconds(pid)
        time.sleep(_IDLE_WINDOW)
        if cpu_seconds(pid) - before < _IDLE_WINDOW / 10:
            return


def memory(pid: int, *fields: str) -> int:
    """Returns the sum of these lines of the process's /proc status, in bytes."""
    lines = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(lines[field].split()[0]) << 10 for field in fields)


def timed(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started
