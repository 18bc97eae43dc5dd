"""The agent's process: its lock, its socket, its signals, and its end."""

import importlib
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from flashckpt_agent import leases
from flashckpt_agent.health import Health
from flashckpt_agent.lock import take_lock
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.node import Node
from flashckpt_agent.service import Service
from flashckpt_agent.signals import StopSignals
from flashckpt_proto import runtime
from flashckpt_proto.errors import UsageError
from flashckpt_proto.rpc.agent_pb2_grpc import add_AgentServicer_to_server

log = logging.getLogger(__name__)

_TICK = 0.25
_LINGER = 5.0  # seconds that an agent started on demand stays with nothing to do
_IMPORTED_LATE, _PRELOAD_AFTER = "flashckpt_agent.peers.replication_service", 1.0
_CALLS = 512  # at once; most of them wait


@dataclass(frozen=True)
class Settings:
    """The agent's flags and environment variables."""

    runtime: Path
    shm: Path
    memory_limit: int | None
    idle_timeout: float
    on_demand: bool
    take_over: bool = False
    metrics: str | None = None  # an address


def serve(settings: Settings, stop: StopSignals) -> int:
    """Runs the agent until it is told to stop, and returns the exit code."""
    folder = runtime.open_private(settings.runtime)
    # A second server would take over a live socket path in silence, so the lock comes first.
    lock = take_lock(folder, on_demand=settings.on_demand, take_over=settings.take_over)
    if lock is None:
        if settings.on_demand:
            return 0
        raise UsageError(f"An agent already runs in {settings.runtime}. See `flashckpt status`.")
    store = Segments(settings.shm, settings.runtime, settings.memory_limit, on_demand=settings.on_demand)
    node = Node(settings.runtime, store)
    try:
        node.store.budget.room()
    except OSError as error:
        raise UsageError(
            f"Cannot use {settings.shm} for slots: {error.strerror}. Set FLASHCKPT_SHM_DIR."
        ) from error
    if settings.metrics is not None:
        from flashckpt_agent import metrics  # most agents are spared its start-up time

        metrics.serve(node, settings.metrics)
    node.adopt()
    service = Service(node)
    server = grpc.server(ThreadPoolExecutor(_CALLS, "call"))
    add_AgentServicer_to_server(service, server)
    health = Health(server)
    socket = settings.runtime / runtime.SOCKET
    socket.unlink(missing_ok=True)
    server.add_insecure_port(runtime.socket_address(folder))
    server.start()
    log.info("Serving at %s", socket)
    if settings.on_demand:  # the install of the job that started it may be deleted while other jobs use it
        threading.Timer(_PRELOAD_AFTER, importlib.import_module, [_IMPORTED_LATE]).start()

    while not stop.after(_TICK):
        if not _is_named(lock, settings.runtime / runtime.LOCK):
            return _yield_to_successor(node)
        node.relink()
        if not socket.exists():
            log.warning("%s was removed. Starting again.", socket)
            with node.lock, suppress(OSError):
                os.execv(sys.executable, sys.orig_argv)
            return runtime.EXIT_UNFINISHED  # its install is gone, and the next call starts another agent
        node.expire(settings.idle_timeout)
        leases.sweep(settings.runtime)
        with node.lock:
            if settings.on_demand and not node.runs and time.monotonic() - service.last_call > _LINGER:
                socket.unlink(missing_ok=True)
                return 0
    health.stop_serving()
    sound = node.drain()
    socket.unlink(missing_ok=True)
    return 0 if sound else runtime.EXIT_UNFINISHED


def _is_named(fd: int, path: Path) -> bool:
    """Returns whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except OSError:
        return False


def _yield_to_successor(node: Node) -> int:
    """Ends an agent that has lost its lock. The next one may already be waiting for the segments."""
    log.warning("The runtime folder was removed, or another agent is taking over. Ending.")
    node.promise_all()
    with node.lock:
        has_trainers = any(run.trainers for run in node.runs.values())
    if has_trainers:
        node.relink()
    else:
        node.drain()
    return runtime.EXIT_UNFINISHED
