"""A listening peer port. It hands on only the requests of callers that have the run's secret."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from flashckpt_proto.errors import CheckpointError, UsageError
from flashckpt_proto.peers.address import VARIABLE, Address
from flashckpt_proto.peers.connection import Connection, reason
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc import peer_pb2

log = logging.getLogger(__name__)

MAX_UNAUTHENTICATED = 128  # connections that have not yet made a signed request
_PAUSE = 0.1  # after the process has run out of descriptors or threads

Handler = Callable[[Connection, peer_pb2.PeerMessage], None]


class Port:
    """Accepts connections, authenticates them, and passes each request to `handle` on a thread of its own."""

    def __init__(self, peering: pb.Peering, handle: Handler) -> None:
        wanted = Address.parse(peering.address)
        family = socket.AF_INET6 if ":" in wanted.host else socket.AF_INET
        try:
            self._listener = socket.create_server(wanted, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise UsageError(
                f"The agent cannot open the peer port {wanted}: {reason(error)}. Set {VARIABLE} to an "
                "address of this node, with a port that no other run uses or with none."
            ) from error
        self.address = wanted._replace(port=self._listener.getsockname()[1])
        self._key, self._timeout, self._handle = peering.key, peering.timeout, handle
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connections: set[Connection] = set()
        self._unauthenticated: dict[Connection, None] = {}  # oldest first
        threading.Thread(target=self._accept, name="peer-port", daemon=True).start()

    def matches(self, peering: pb.Peering) -> bool:
        """Returns whether this port serves a trainer that asks for these terms."""
        host, port = Address.parse(peering.address)
        same_terms = (peering.key, peering.timeout) == (self._key, self._timeout)
        return same_terms and host == self.address.host and port in (0, self.address.port)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            for connection in self._connections:
                connection.interrupt()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._admit(Connection(self._listener.accept()[0], self._timeout))
            except (OSError, RuntimeError):
                self._closed.wait(_PAUSE)
        with self._lock:
            self._listener.close()

    def _admit(self, connection: Connection) -> None:
        with self._lock:
            if self._closed.is_set():
                return connection.close()
            threading.Thread(target=self._serve, args=(connection,), name="peer", daemon=True).start()
            self._connections.add(connection)
            self._unauthenticated[connection] = None
            # The oldest makes way, so that idle connections cannot keep a real peer out.
            if len(self._unauthenticated) > MAX_UNAUTHENTICATED:
                del self._unauthenticated[oldest := next(iter(self._unauthenticated))]
                oldest.interrupt()

    def _serve(self, connection: Connection) -> None:
        """Answers one connection until it ends."""
        try:
            connection.greet(self._key)
            request = connection.receive()
            with self._lock:
                self._unauthenticated.pop(connection, None)
            while True:
                self._handle(connection, request)
                request = connection.receive()
        except (OSError, CheckpointError) as error:
            log.debug("Dropped a connection to %s: %s", self.address, reason(error))
        finally:
            with self._lock:
                self._connections.discard(connection)
                self._unauthenticated.pop(connection, None)
                connection.close()
