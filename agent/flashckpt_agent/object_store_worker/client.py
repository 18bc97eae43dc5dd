"""The agent's end of an object store worker."""

import builtins
import errno
import os
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flashckpt_agent.object_store_worker import wire
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.install import Install
from flashckpt_proto.storage.objects import Reader, UploadLostError

_SEND_BYTES = 1 << 20
_SILENCE = 900.0  # seconds, beyond its own patience, after which a worker counts as stuck
_START = 300.0  # seconds for a worker's imports, which may come from a slow share


class WorkerClient:
    """A `Store` that hands each call to a worker process, which starts with the first call."""

    def __init__(self, url: str) -> None:
        self.access = ""
        self._scheme = url.partition("://")[0]
        self._control: socket.socket | None = None
        self._patience = 0.0
        self._own_install = Install.of_this_process()
        self._lock = threading.Lock()
        self._starting = (
            threading.Lock()
        )  # calls wait for a new worker under this one, so that `stop` need not

    def renew(self, access: str) -> None:
        """Makes later calls use other settings, in a new worker."""
        with self._lock:
            self.access = access
        self.stop()

    def stop(self) -> None:
        """Lets the worker end once its calls have."""
        with self._lock:
            if self._control:
                self._control.close()
            self._control = None

    def list(self, url: str) -> builtins.list[str]:
        return list(self._repeatable("list", url))

    def size(self, url: str) -> int:
        return int(self._repeatable("size", url))

    def get(self, url: str, start: int, end: int) -> bytes:
        return bytes(self._repeatable("get", url, start, end))

    def put(self, url: str, size: int, read: Reader) -> None:
        self._call("put", [url, size], size, read)

    def copy(self, source: str, url: str) -> None:
        self._repeatable("copy", source, url)

    def claim(self, url: str) -> bool:
        return bool(self._repeatable("claim", url))

    def delete(self, url: str) -> None:
        self._repeatable("delete", url)

    def delete_all(self, urls: Sequence[str]) -> None:
        self._repeatable("delete_all", list(urls))

    def _repeatable(self, method: str, *arguments: Any) -> Any:
        """Makes a call that is safe to repeat, and repeats it once if the worker is lost."""
        with suppress(UploadLostError):
            return self._call(method, arguments)
        return self._call(method, arguments)

    def _call(self, method: str, arguments: Any, size: int = 0, read: Reader = bytes) -> Any:
        """Makes one call on a socket of its own, and sends `size` bytes from `read` after the request."""
        control = None
        try:
            control, connection = self._connect()
            with connection, connection.makefile("rb") as stream:
                with suppress(ConnectionError):  # it has failed early, and its answer says why
                    connection.sendall(wire.line(method=method, arguments=arguments))
                    for start in range(0, size, _SEND_BYTES):
                        connection.sendall(read(min(_SEND_BYTES, size - start)))
                answer = wire.read_line(stream)
                if "nbytes" in answer:
                    return wire.read_bytes(stream, answer["nbytes"])
        except (ConnectionError, TimeoutError):
            with self._lock:
                # Many calls fail together, and the late ones must not stop the next worker.
                if control and control is self._control:
                    control.close()
                    self._control = None
            raise UploadLostError(
                errno.EIO, "the process that talks to the store has ended or hangs"
            ) from None
        if "error" in answer:
            raise wire.rebuild(*answer["error"])
        return answer["result"]

    def _connect(self) -> tuple[socket.socket, socket.socket]:
        """Returns the worker's control socket, and a new connection to that worker."""
        with self._starting:
            while True:
                with self._lock:
                    access = self.access
                    if self._control:
                        return self._control, self._open_call(self._control)
                if not access:
                    raise OSError(
                        errno.EACCES, "the agent has no credentials for it until a trainer opens the run"
                    )
                control = self._start(access)
                with self._lock:
                    if access == self.access:
                        self._control, self._patience = control, Access.decode(access).patience
                        continue
                control.close()  # a newer job has renewed the settings meanwhile

    def _open_call(self, control: socket.socket) -> socket.socket:
        try:
            connection = _hand_over(control)
        except ConnectionError:
            control.close()
            self._control = None
            raise
        connection.settimeout(self._patience + _SILENCE)
        return connection

    def _start(self, encoded: str) -> socket.socket:
        """Starts a worker, and returns its control socket.

        It runs from the trainer's install if that works here, because the agent's may be that of another job,
        which lacks the library or has been deleted. In another container, it runs from the agent's.
        """
        access = Access.decode(encoded)
        control = access.install and _launch(access.install, self._scheme, access, [wire.READY])
        # Without its library it still starts, and tells each call what to install.
        control = control or _launch(self._own_install, self._scheme, access, [wire.READY, wire.NO_LIBRARY])
        if not control:
            raise OSError(
                errno.EIO,
                "the process that talks to the store starts neither from the trainer's install nor from the "
                f"agent's, {self._own_install.executable}",
            )
        with _hand_over(control) as first:
            first.sendall(encoded.encode())
        return control


def _launch(install: Install, scheme: str, access: Access, greetings: list[bytes]) -> socket.socket | None:
    """Runs a worker under `access`. Returns its control socket if it sends one of `greetings`."""
    control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # It starts in the trainer's folder, and must import from the install's folders alone.
    program = (
        f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.process import main; main(sys.argv[1])"
    )
    try:
        with theirs:
            process = subprocess.Popen(
                [install.executable, "-c", program, scheme, *install.path],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a library's own log may quote a secret
                cwd=access.folder if os.access(access.folder, os.X_OK) else "/",
                env=access.over(install.over(os.environ)),
                start_new_session=True,  # a signal to the agent's group starts a rescue, which needs it
            )
    except OSError:
        control.close()
        return None
    threading.Thread(target=process.wait, name="object-store-worker", daemon=True).start()
    control.settimeout(_START)
    with suppress(OSError):
        if control.recv(256) in greetings:
            control.settimeout(None)
            return control
    process.kill()
    control.close()
    return None


def _hand_over(control: socket.socket) -> socket.socket:
    """Returns one end of a new socket pair, whose other end has gone to the worker."""
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [b"."], [theirs.fileno()])
    return ours
