"""One authenticated connection to or from a peer port. Failures are OSErrors and PeerErrors."""

import secrets
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress

from flashckpt_proto.errors import PeerError
from flashckpt_proto.peers import wire
from flashckpt_proto.peers.address import Address
from flashckpt_proto.rpc import peer_pb2

_IOV_MAX = 1024
_UNSENT_BYTES = 128 << 10  # more would only leave the cache while it waits


class Connection:
    """A socket with signed messages. No call waits longer than `timeout` for the other side to move."""

    def __init__(self, link: socket.socket, timeout: float) -> None:
        self._socket = link
        self._timeout = timeout
        self._ours = self._theirs = b""
        self._sent = self._received = 0
        self._limits: dict[int, float] = {}
        # The kernel's timeouts, because with Python's a large read is a poll and a call for each packet.
        link.setblocking(True)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._limit(socket.SO_SNDTIMEO, timeout)

    @classmethod
    def dial(cls, address: str, key: bytes, timeout: float) -> "Connection":
        """Connects to an agent's peer port, and makes the caller's half of the handshake."""
        self = cls(socket.create_connection(Address.parse(address), timeout), timeout)
        try:
            nonce = secrets.token_bytes(wire.NONCE_BYTES)
            self.send_bytes(wire.hello(key, nonce))
            welcome = self._exactly(wire.WELCOME_BYTES, time.monotonic() + timeout)
            self._ours, self._theirs = wire.check_welcome(key, nonce, welcome)
        except BaseException:
            self.close()
            raise
        return self

    def greet(self, key: bytes) -> None:
        """Makes the agent's half of the handshake."""
        hello = self._exactly(wire.HELLO_BYTES, time.monotonic() + self._timeout)
        welcome, (self._theirs, self._ours) = wire.welcome(key, hello, secrets.token_bytes(wire.NONCE_BYTES))
        self.send_bytes(welcome)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def interrupt(self) -> None:
        """Makes another thread's call fail at once."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, message: peer_pb2.PeerMessage) -> None:
        self.send_bytes(wire.frame(self._ours, self._sent, message.SerializeToString()))
        self._sent += 1

    def receive(self) -> peer_pb2.PeerMessage:
        deadline = time.monotonic() + self._timeout
        head = self._exactly(wire.HEAD.size, deadline)
        frame = head + self._exactly(wire.body_size(head), deadline)
        self._received += 1
        return wire.parse(self._theirs, self._received - 1, frame)

    def answer(self) -> int:
        """Returns the next answer to a request, and raises PeerError if it is a refusal."""
        message = self.receive()
        if not message.HasField("answer"):
            raise PeerError(message.refusal or "it answered out of turn")
        return message.answer

    def send_bytes(self, data: bytes | memoryview) -> None:
        try:
            self._socket.sendall(data)
        except BlockingIOError:
            raise self._silence() from None

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        self._limit(socket.SO_RCVTIMEO, self._timeout)
        left, first = [buffer for buffer in buffers if buffer], 0
        while first < len(left):
            count = self._some(left[first : first + _IOV_MAX])
            while first < len(left) and count >= len(left[first]):
                count -= len(left[first])
                first += 1
            if count:
                left[first] = left[first][count:]

    def _exactly(self, size: int, deadline: float) -> bytes:
        """Receives so many bytes by one deadline, or a byte now and then would keep a connection for ever."""
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if (remaining := deadline - time.monotonic()) <= 0:
                raise self._silence()
            self._limit(socket.SO_RCVTIMEO, remaining)
            rest = rest[self._some([rest]) :]
        return bytes(data)

    def _some(self, buffers: list[memoryview]) -> int:
        """Receives at least one byte into the buffers, and returns how many."""
        try:
            count = self._socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]
        except BlockingIOError:
            raise self._silence() from None
        if not count:
            raise ConnectionResetError("it closed the connection")
        return count

    def _limit(self, option: int, seconds: float) -> None:
        if self._limits.get(option) == seconds:
            return
        self._limits[option] = seconds
        microseconds = max(1, int(seconds * 1e6))  # zero would mean for ever
        self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6)))

    def _silence(self) -> TimeoutError:
        return TimeoutError(f"it was silent for {self._timeout:g} s")


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".")
