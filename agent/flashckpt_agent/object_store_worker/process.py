"""The object store worker. Its standard input is a socket that brings its access, then one for each call."""

import errno
import os
import socket
import threading
from contextlib import suppress
from functools import partial

import fsspec.config

from flashckpt_agent.object_store_worker import wire
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.stores import STORES, FsspecStore, file_system


def main(scheme: str) -> None:
    """Serves calls, each on a thread of its own, until the agent closes the control socket."""
    agent, control = os.getppid(), socket.socket(fileno=os.dup(0))
    control.send(_greeting(scheme))
    calls = iter(lambda: socket.recv_fds(control, 1, 1)[1], [])
    with socket.socket(fileno=next(calls)[0]) as first, first.makefile("rb") as stream:
        access = Access.decode(stream.read().decode())
    fsspec.config.conf.clear()  # the access has the trainer's
    store: FsspecStore | CheckpointError
    try:
        store = STORES[scheme](scheme, access, proven=True)
    except CheckpointError as error:
        store = error
    serving: list[threading.Thread] = []
    for (fd,) in calls:
        serving = [thread for thread in serving if thread.is_alive()]
        serving.append(threading.Thread(target=_serve, args=(store, socket.socket(fileno=fd)), daemon=True))
        serving[-1].start()
    # The agent has ended, or has another worker now. What is under way may finish, or abort its upload.
    for thread in serving:
        while thread.is_alive():
            if os.getppid() != agent and isinstance(store, FsspecStore):
                store.retries.given_up.set()
            thread.join(0.1)


def _greeting(scheme: str) -> bytes:
    try:
        file_system(scheme)
    except CheckpointError:
        return wire.NO_LIBRARY
    return wire.READY


def _serve(store: FsspecStore | CheckpointError, connection: socket.socket) -> None:
    """Reads one request, carries it out, and answers with its result or its error."""
    with connection, connection.makefile("rb") as stream, suppress(ConnectionError):
        request = wire.read_line(stream)
        method, arguments = request["method"], request["arguments"]
        try:
            if isinstance(store, CheckpointError):
                raise OSError(errno.ENOSYS, f"where the agent runs, {store}")
            if method == "put":  # its bytes follow the request
                arguments.append(partial(wire.read_bytes, stream))
            result = getattr(store, method)(*arguments)
        except OSError as error:
            connection.sendall(wire.line(error=wire.describe(error)))
            return
        if isinstance(result, bytes):
            connection.sendall(wire.line(nbytes=len(result)))
            connection.sendall(result)
        else:
            connection.sendall(wire.line(result=result))
