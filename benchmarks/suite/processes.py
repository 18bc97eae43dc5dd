"""Contenders in processes of their own, so that none disturbs another's memory, and a hang ends only one."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")  # they share the parent's state until they write to it


class Failed(Exception):
    pass


class Worker:
    """`make()` in a new process. `worker(name, ...)` calls a method of what it made."""

    def __init__(self, make: Callable[[], Any], *, log: Path | None = None, timeout: float = 600) -> None:
        self._pipe, theirs = _FORK.Pipe()
        self._timeout = timeout
        self.process = _FORK.Process(target=_serve, args=(make, theirs, log))
        self.process.start()
        theirs.close()
        try:
            self.made = self._receive()
        except BaseException:
            self.kill()
            raise

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def __call__(self, name: str, *arguments: Any) -> Any:
        self._pipe.send((name, arguments))
        return self._receive()

    def kill(self) -> None:
        assert self.process.pid
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def _receive(self) -> Any:
        if not self._pipe.poll(self._timeout):
            raise Failed(f"no answer in {self._timeout:g} s")
        try:
            error, result = self._pipe.recv()
        except EOFError:
            raise Failed("its process died") from None
        if error:
            raise Failed(error)
        return result


def apart(function: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Its result, from a process that ends with it."""
    with Worker(function, timeout=3600) as worker:
        result: dict[str, Any] = worker.made
        return result


def _serve(make: Callable[[], Any], pipe: Connection, log: Path | None) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, lambda *_: os.killpg(0, signal.SIGKILL))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGHUP)  # so an interrupted run leaves no process
    if log:
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    try:
        made = make()
        pipe.send(("", made if isinstance(made, dict) else None))
        while True:
            name, arguments = pipe.recv()
            pipe.send(("", getattr(made, name)(*arguments)))
    except BaseException as error:  # DCP's errors are no Exceptions
        traceback.print_exc()
        pipe.send((f"{type(error).__name__}: {str(error).strip()[:200]}", None))


@contextmanager
def private_node(parent: Path) -> Iterator[Path]:
    """A folder to write to. Checkpointers that start meanwhile get their own agent, which ends with it."""
    slots = tempfile.mkdtemp(prefix="bench-", dir=os.environ.get("FLASHCKPT_SHM_DIR", "/dev/shm"))
    parent.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="bench-", dir=parent)).resolve()
    before = dict(os.environ)
    os.environ.update(FLASHCKPT_RUNTIME_DIR=str(root / "runtime"), FLASHCKPT_SHM_DIR=slots)
    try:
        yield root
    finally:
        if pid := apart(agent_pid)["pid"]:
            os.kill(pid, signal.SIGKILL)
        shutil.rmtree(slots, ignore_errors=True)
        shutil.rmtree(root, ignore_errors=True)
        os.environ.clear()
        os.environ.update(before)


def agent_pid() -> dict[str, Any]:
    from flashckpt.session.agent_client import AgentClient

    status = AgentClient().status()
    return {"pid": status.pid if status else 0}


def memory(pid: int, *fields: str) -> int:
    """The sum of these lines of the process's status, in bytes."""
    lines = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(lines[field].split()[0]) << 10 for field in fields)
