"""The connection to this node's agent, which it starts when none runs. No torch."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flashckpt_proto import runtime
from flashckpt_proto.errors import CheckpointError, DeadlineError, UsageError, rebuild
from flashckpt_proto.rpc import agent_pb2 as pb

# gRPC reads this as it is imported. Its fork handlers log noise into every loader worker, or hang it.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from flashckpt_proto.rpc.agent_pb2_grpc import AgentStub

_START_TIMEOUT = 60.0
_GRACE = 10.0  # beyond a call's own timeout, so that the agent's explanation arrives first
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)
_users: set[int] = set()  # the processes that have started gRPC's threads, which a fork leaves behind


class AgentClient:
    """Safe to use from several threads, but not in a forked child."""

    def __init__(self, reopen: Callable[[], object] | None = None) -> None:
        """`reopen` introduces the trainer to an agent that does not know it."""
        if _users - {os.getpid()}:  # its calls would hang, deadline or not
            raise UsageError(
                "This process was forked from one that had made a Checkpointer, and so cannot reach the "
                'agent. Start it with "spawn", or fork before the first Checkpointer.'
            )
        self.runtime = runtime.runtime_dir()
        self._environment = {
            **os.environ,
            "FLASHCKPT_RUNTIME_DIR": str(self.runtime),
            "FLASHCKPT_SHM_DIR": str(runtime.shm_dir()),
        }
        self._reopen = reopen
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._agent: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._closed = False

    def call(self, method: str, request: Any, timeout: float) -> Any:
        """Calls are idempotent, so one that loses its agent is repeated on the next."""
        deadline = time.monotonic() + timeout + _GRACE
        while True:
            connection = self._connect()
            try:
                return getattr(connection.stub, method)(request, timeout=max(deadline - time.monotonic(), 0))
            except ValueError:  # another thread has closed this channel
                continue
            except grpc.RpcError as error:
                if error.code() in _LOST and time.monotonic() < deadline:
                    self._drop(connection)
                    self._start()
                elif error.code() is grpc.StatusCode.NOT_FOUND and self._reopen:
                    self._reopen()
                else:
                    raise self._explain(error, method, timeout) from None

    def ensure(self) -> int:
        """Starts an agent if none runs. Gives its pid."""
        return int(self.call("Status", pb.StatusRequest(), _START_TIMEOUT).pid)

    def status(self) -> pb.StatusReply | None:
        """None if no agent runs. Starts none."""
        if not (self.runtime / runtime.SOCKET).exists():
            return None
        connection = self._connect()
        try:
            reply: pb.StatusReply = connection.stub.Status(pb.StatusRequest(), timeout=_GRACE)
        except grpc.RpcError as error:
            if error.code() not in _LOST:
                raise self._explain(error, "Status", _GRACE) from None
            self._drop(connection)
            return None
        return reply

    def flush(self, job: str, timeout: float) -> None:
        """Rescues the runs of a launcher's job, and waits until the disk is up to date."""
        self.call("Flush", pb.FlushRequest(job=job, timeout=timeout), timeout)

    def close(self) -> None:
        self._closed = True
        self._drop(self._connection)

    def _connect(self) -> "_Connection":
        with self._lock:
            if self._closed:
                raise CheckpointError("The connection to the agent is closed.")
            self._connection = self._connection or _Connection(self.runtime)
            return self._connection

    def _drop(self, connection: "_Connection | None") -> None:
        """A new channel connects at once, where the old one would back off."""
        with self._lock:
            if connection and connection is self._connection:
                self._connection = None
                connection.close()

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                return
            code = self._agent.poll() if self._agent else 0
            if code is not None and code > 0 and code != runtime.EXIT_UNFINISHED:
                self._agent = None
                raise CheckpointError(f"The agent did not start: {self._log_tail()}")
            if code is not None and not self._agent_holds_lock():
                self._spawn()
        time.sleep(0.01)

    def _agent_holds_lock(self) -> bool:
        os.close(runtime.open_private(self.runtime))
        with open(self.runtime / runtime.LOCK, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(lock, fcntl.LOCK_UN)  # now: a fork by another thread would keep it past the close
        return False

    def _spawn(self) -> None:
        # The packages need not be installed: a script may have found them through `sys.path`.
        homes = {
            str(Path(runtime.__file__).parents[1]),
            *(p for p in sys.path if os.path.isdir(Path(p, "flashckpt_agent"))),
        }
        homes = {
            os.path.abspath(home)
            for home in homes
            if Path(home).name not in ("site-packages", "dist-packages")
        }
        inherited = filter(None, self._environment.get("PYTHONPATH", "").split(os.pathsep))
        path = os.pathsep.join([*map(os.path.abspath, inherited), *sorted(homes)])
        with open(self.runtime / runtime.LOG, "ab") as log:
            self._log_start = log.tell()
            self._agent = agent = subprocess.Popen(
                [sys.executable, "-m", "flashckpt_agent", "--on-demand"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**self._environment, "PYTHONPATH": path},
                start_new_session=True,  # it must outlive whatever ends the trainer's group
            )
        threading.Thread(target=agent.wait, name="flashckpt-reaper", daemon=True).start()

    def _log_tail(self) -> str:
        try:
            text = (self.runtime / runtime.LOG).read_bytes()[self._log_start :].decode(errors="replace")
        except OSError:
            return ""
        return text.strip().rpartition("\n")[2]

    def _explain(self, error: grpc.RpcError, method: str, timeout: float) -> CheckpointError:
        log = self.runtime / runtime.LOG
        if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
            trailers: Any = error.trailing_metadata() or ()
            return rebuild(dict(trailers).get(runtime.ERROR_KIND, ""), error.details() or "")
        if error.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, *_LOST):
            return DeadlineError(
                f"The agent did not answer {method} in {timeout:g} s. If a job started it, its log is {log}."
            )
        return CheckpointError(
            f"The agent failed in {method}: {error.details()}. If a job started it, its log is {log}."
        )


class _Connection:
    def __init__(self, folder: Path) -> None:
        self._fd = runtime.open_private(folder)
        _users.add(os.getpid())
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(runtime.socket_address(self._fd), options)
        self.stub = AgentStub(self._channel)

    def close(self) -> None:
        self._channel.close()
        os.close(self._fd)
