"""The client of this node's agent, with one typed method for each RPC. It does not import torch."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from flashckpt.session.agent_starter import AgentStarter
from flashckpt.session.stopped_agent import StoppedAgentWatch, stopped_agent
from flashckpt_proto import runtime
from flashckpt_proto.errors import (
    CheckpointError,
    DeadlineError,
    OutdatedAgentError,
    UsageError,
    rebuild,
)
from flashckpt_proto.helper_threads import shielded
from flashckpt_proto.rpc import agent_pb2 as pb

# gRPC reads this as it is imported. Its fork handlers log noise into every loader worker, or hang it.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from flashckpt_proto.rpc.agent_pb2_grpc import AgentStub

_START_TIMEOUT = 60.0
_GRACE = 10.0  # seconds beyond a call's own timeout, so that the agent's explanation arrives first
_RETRY_PAUSE = 0.01
_AGENT_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)
_grpc_pids: set[int] = set()  # the processes that have started gRPC's threads, which a fork leaves behind

_Reply = TypeVar("_Reply")


class _Rpc(Generic[_Reply]):
    """One RPC of agent.proto, with the type of its reply, which the generated stub does not declare."""

    def __init__(self, name: str, reply_type: type[_Reply]) -> None:
        self.name = name
        self.reply_type = reply_type


_STATUS = _Rpc("Status", pb.StatusReply)
_OPEN = _Rpc("Open", pb.OpenReply)
_WARM = _Rpc("Warm", pb.WarmReply)
_RESERVE = _Rpc("Reserve", pb.SlotFile)
_SEAL = _Rpc("Seal", pb.Progress)
_CONFIRM = _Rpc("Confirm", pb.Empty)
_PERSIST = _Rpc("Persist", pb.Empty)
_PROMOTE = _Rpc("Promote", pb.Empty)
_JUDGE = _Rpc("Judge", pb.Empty)
_GET_NEWS = _Rpc("GetNews", pb.News)
_WATCH = _Rpc("Watch", pb.WatchReply)
_OFFER = _Rpc("Offer", pb.OfferReply)
_RELEASE = _Rpc("Release", pb.Empty)
_RESTORED = _Rpc("Restored", pb.Empty)
_FLUSH = _Rpc("Flush", pb.Empty)
_CLOSE = _Rpc("Close", pb.Empty)


class AgentClient:
    """Calls this node's agent, and starts one when none is running.

    Every RPC is idempotent, so a call that loses its agent is repeated on the next one. A client is safe to
    use from several threads, but not in a forked child. The main thread never enters gRPC, where an interrupt
    would leave the channel locked.

    Args:
        timeout: the seconds that a call may take.
        reopen: registers the trainer again. It is called when an agent does not know the trainer.
    """

    def __init__(self, timeout: float = _START_TIMEOUT, reopen: Callable[[], object] | None = None) -> None:
        if _grpc_pids - {os.getpid()}:  # its calls would hang, deadline or not
            raise UsageError(
                "This process was forked from one that had made a Checkpointer, and so cannot reach the "
                'agent. Start it with "spawn", or fork before the first Checkpointer.'
            )
        self.runtime_dir = runtime.runtime_dir()
        self._timeout = timeout
        self._reopen = reopen
        self._starter = AgentStarter(self.runtime_dir)
        self._watch = StoppedAgentWatch(self.runtime_dir)
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._closed = False

    def ensure(self) -> int:
        """Starts an agent if none is running, and returns the agent's pid."""
        return self._call(_STATUS, pb.StatusRequest(), _START_TIMEOUT).pid

    def status(self) -> pb.StatusReply | None:
        """Returns what the agent holds, or None if no agent is running. It never starts one."""
        return shielded(self._status) if (self.runtime_dir / runtime.SOCKET).exists() else None

    def _status(self) -> pb.StatusReply | None:
        connection = self._connect()
        try:
            return connection.invoke(_STATUS, pb.StatusRequest(), _GRACE)
        except grpc.RpcError as error:
            if error.code() not in _AGENT_LOST:
                raise self._translate(error, _STATUS.name, _GRACE) from None
            self._disconnect(connection)
            return None

    def open_trainer(self, trainer: pb.Trainer) -> pb.OpenReply:
        """Registers a trainer, or replaces what the agent knows of it."""
        return self._call(_OPEN, trainer)

    def warm(self, request: pb.WarmRequest) -> pb.WarmReply:
        """Allocates a rank's two slots ahead of need, without touching their contents."""
        return self._call(_WARM, request)

    def reserve(self, request: pb.ReserveRequest) -> pb.SlotFile:
        """Blocks until the rank has a slot to write to, and returns it."""
        return self._call(_RESERVE, request)

    def seal(self, request: pb.SealRequest) -> pb.Progress:
        """Declares that a slot holds the rank's part of a save, and returns how that save stands."""
        return self._call(_SEAL, request)

    def confirm(self, request: pb.ConfirmRequest, *, timeout: float | None = None) -> None:
        """Gives the agent a verdict that it cannot reach alone: a save is complete everywhere, or failed."""
        self._call(_CONFIRM, request, timeout)

    def persist(self, request: pb.PersistRequest) -> None:
        """Turns a save that is in memory into a DISK save. Its trainer must make no more saves."""
        self._call(_PERSIST, request)

    def promote(self, request: pb.PersistRequest) -> None:
        """Turns a save that is in memory into a DISK save, for a trainer that goes on saving."""
        self._call(_PROMOTE, request)

    def judge(self, request: pb.JudgeRequest) -> None:
        """Gives the agent the nodes' verdict on a save's health."""
        self._call(_JUDGE, request)

    def news(self, request: pb.NewsRequest) -> pb.News:
        """Blocks until the node's saves are scanned, and returns what came of their reviews."""
        return self._call(_GET_NEWS, request)

    def watch(self, request: pb.WatchRequest) -> pb.WatchReply:
        """Blocks until the run has changed, and returns how the requested saves stand."""
        return self._call(_WATCH, request)

    def offer(self, request: pb.OfferRequest) -> pb.OfferReply:
        """Lists a run's sealed slots. If the request names a reader, they stay pinned until `release`."""
        return self._call(_OFFER, request)

    def release(self, trainer: pb.TrainerRef, *, timeout: float | None = None) -> None:
        """Unpins the slots that `offer` pinned for this trainer."""
        self._call(_RELEASE, trainer, timeout)

    def restored(self, request: pb.RestoredRequest) -> None:
        """Counts a restore in the agent's metrics."""
        self._call(_RESTORED, request)

    def flush(self, job: str, timeout: float) -> None:
        """Rescues all runs of a launcher's job, and waits until the disk is up to date."""
        self._call(_FLUSH, pb.FlushRequest(job=job, timeout=timeout), timeout)

    def flush_run(self, run_key: str, timeout: float) -> None:
        """Rescues one run, and waits until the disk is up to date."""
        self._call(_FLUSH, pb.FlushRequest(run_key=run_key, timeout=timeout), max(timeout, self._timeout))

    def close_trainer(self, trainer: pb.TrainerRef) -> None:
        """Ends a trainer cleanly. The end of a run's last trainer frees the run's memory."""
        self._call(_CLOSE, trainer)

    def close(self) -> None:
        """Closes the connection for good. The agent keeps running."""
        self._closed = True
        shielded(lambda: self._disconnect(self._connection))

    def _call(self, rpc: _Rpc[_Reply], request: object, timeout: float | None = None) -> _Reply:
        """Makes one RPC, and repeats it until the deadline if the agent is lost or has forgotten us."""
        return shielded(partial(self._repeat, rpc, request, self._timeout if timeout is None else timeout))

    def _repeat(self, rpc: _Rpc[_Reply], request: object, timeout: float) -> _Reply:
        deadline = time.monotonic() + timeout + _GRACE
        while True:
            connection = self._connect()
            try:
                with self._watch.during_call():
                    return connection.invoke(rpc, request, max(deadline - time.monotonic(), 0))
            except ValueError:  # another thread has closed this channel
                continue
            except grpc.RpcError as error:
                if error.code() in _AGENT_LOST and time.monotonic() < deadline:
                    self._disconnect(connection)
                    self._start_agent()
                elif error.code() is grpc.StatusCode.NOT_FOUND and self._reopen:
                    self._reopen()
                else:
                    raise self._translate(error, rpc.name, timeout) from None

    def _connect(self) -> "_Connection":
        with self._lock:
            if self._closed:
                raise CheckpointError("The connection to the agent is closed.")
            self._connection = self._connection or _Connection(self.runtime_dir)
            return self._connection

    def _disconnect(self, connection: "_Connection | None") -> None:
        """Discards a channel, because a new one connects at once where the old one would back off."""
        with self._lock:
            if connection and connection is self._connection:
                self._connection = None
                connection.close()

    def _start_agent(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._starter.start_if_absent()
        time.sleep(_RETRY_PAUSE)

    def _translate(self, error: grpc.RpcError, rpc_name: str, timeout: float) -> CheckpointError:
        """Returns the flashckpt error that stands for a failed RPC."""
        if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
            trailers: Any = error.trailing_metadata() or ()
            return rebuild(dict(trailers).get(runtime.ERROR_KIND, ""), error.details() or "")
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return outdated_agent(f"the one running in {self.runtime_dir} has no {rpc_name} call")
        log_hint = f"If a job started it, its log is {self.runtime_dir / runtime.LOG}."
        if error.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, *_AGENT_LOST):
            if agent := stopped_agent(self.runtime_dir):
                log_hint = f"Its process, {agent.pid}, is stopped. Send it SIGCONT or SIGKILL."
            elif agent := stopped_agent(self.runtime_dir, "zombie"):
                log_hint = (
                    f"Its process, {agent.pid}, was killed and cannot end, as when it is writing to a "
                    "share that hangs. Unmount that by force, or set another FLASHCKPT_RUNTIME_DIR."
                )
            return DeadlineError(f"The agent did not answer {rpc_name} in {timeout:g} s. {log_hint}")
        return CheckpointError(f"The agent failed in {rpc_name}: {error.details()}. {log_hint}")


def outdated_agent(reason: str) -> OutdatedAgentError:
    return OutdatedAgentError(
        f"This feature needs a newer agent: {reason}. Send SIGTERM to the pid that `flashckpt status` shows, "
        "and the next call starts an agent of this version. If the agent is a service or a container, "
        "upgrade and restart that."
    )


class _Connection:
    """One gRPC channel to the agent's socket."""

    def __init__(self, runtime_dir: Path) -> None:
        self._dir_fd = runtime.open_private(runtime_dir)
        _grpc_pids.add(os.getpid())
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(runtime.socket_address(self._dir_fd), options)
        self._stub = AgentStub(self._channel)

    def invoke(self, rpc: _Rpc[_Reply], request: object, timeout: float) -> _Reply:
        reply: _Reply = getattr(self._stub, rpc.name)(request, timeout=timeout)
        return reply

    def close(self) -> None:
        self._channel.close()
        os.close(self._dir_fd)
