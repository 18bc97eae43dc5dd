"""The agent's end of an object store worker."""

import builtins
import errno
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from flashckpt_agent.object_store_worker import wire
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.objects import Reader, UploadLostError

_SEND_BYTES = 1 << 20
_SILENCE = 900.0  # seconds, beyond its own patience, after which a worker counts as stuck


class WorkerClient:
    """A `Store` that hands each call to a worker process, which starts with the first call."""

    def __init__(self, url: str) -> None:
        self.access = ""
        self._scheme = url.partition("://")[0]
        self._control: socket.socket | None = None
        self._lock = threading.Lock()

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

    def claim(self, url: str) -> bool:
        return bool(self._repeatable("claim", url))

    def delete(self, url: str) -> None:
        self._repeatable("delete", url)

    def _repeatable(self, method: str, *arguments: Any) -> Any:
        """Makes a call that is safe to repeat, and repeats it once if the worker is lost."""
        with suppress(UploadLostError):
            return self._call(method, arguments)
        return self._call(method, arguments)

    def _call(self, method: str, arguments: Any, size: int = 0, read: Reader = bytes) -> Any:
        """Makes one call on a socket of its own, and sends `size` bytes from `read` after the request."""
        try:
            with self._connect() as connection, connection.makefile("rb") as stream:
                with suppress(ConnectionError):  # it has failed early, and its answer says why
                    connection.sendall(wire.line(method=method, arguments=arguments))
                    for start in range(0, size, _SEND_BYTES):
                        connection.sendall(read(min(_SEND_BYTES, size - start)))
                answer = wire.read_line(stream)
                if "nbytes" in answer:
                    return wire.read_bytes(stream, answer["nbytes"])
        except (ConnectionError, TimeoutError):
            self.stop()
            raise UploadLostError(
                errno.EIO, "the process that talks to the store has ended or hangs"
            ) from None
        if "error" in answer:
            raise wire.rebuild(*answer["error"])
        return answer["result"]

    def _connect(self) -> socket.socket:
        with self._lock:
            if not self.access:
                raise OSError(
                    errno.EACCES, "the agent has no credentials for it until a trainer opens the run"
                )
            access = Access.decode(self.access)
            self._control = self._control or self._start(access)
            connection = _hand_over(self._control)
        connection.settimeout(access.patience + _SILENCE)
        return connection

    def _start(self, access: Access) -> socket.socket:
        """Starts the worker in the trainer's environment, and returns its control socket."""
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # It starts in the trainer's folder, and must import what the agent does and nothing from there.
        program = "import sys; sys.path[:] = sys.argv[2:]; from {} import main; main(sys.argv[1])"
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", program.format(f"{__package__}.process"), self._scheme]
                + [os.path.abspath(entry) for entry in sys.path],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a library's own log may quote a secret
                cwd=access.folder if os.access(access.folder, os.X_OK) else "/",
                env=access.over(os.environ),
                start_new_session=True,  # a signal to the agent's group starts a rescue, which needs it
            )
        threading.Thread(target=process.wait, name="object-store-worker", daemon=True).start()
        with _hand_over(control) as first:
            first.sendall(self.access.encode())
        return control


def _hand_over(control: socket.socket) -> socket.socket:
    """Returns one end of a new socket pair, whose other end has gone to the worker."""
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(control, [b"."], [theirs.fileno()])
    return ours
