"""Reads a rank's part of a save from the memory of another node, through that node's agent."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from flashckpt.restore.find.parts import RankPart, read_trailing_index
from flashckpt_proto.errors import DamagedError, PeerError
from flashckpt_proto.peers.connection import Connection, reason
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.peer_pb2 import PeerMessage, PeerRead
from flashckpt_proto.saves import SaveId

_RETRY_SECONDS = 0.05


class PeerConnectionPool:
    """The connections of one restore to other nodes' agents. Each serves one thread at a time."""

    def __init__(self, peering: pb.Peering) -> None:
        self._peering = peering
        self._idle: defaultdict[str, deque[Connection]] = defaultdict(deque)
        self._unreachable: set[str] = set()  # not asked again, or every read would wait out the timeout

    def read(self, addresses: Sequence[str], request: PeerRead, buffers: Sequence[memoryview]) -> None:
        """Fills the buffers from the first of these agents that answers. They all have the same bytes.

        A refused or broken connection is tried again until the timeout, because agents drop idle connections,
        and one may be starting again. After any other failure that agent is given up at once.
        """
        deadline, failure = time.monotonic() + self._peering.timeout, f"{addresses[0]} does not answer"
        remaining = [address for address in addresses if address not in self._unreachable]
        while remaining:
            for address in list(remaining):
                try:
                    return self._read_from(address, request, buffers)
                except (OSError, PeerError) as error:
                    failure = f"{address}: {reason(error)}"
                    if not isinstance(error, ConnectionError) or time.monotonic() > deadline:
                        remaining.remove(address)
                        if isinstance(error, OSError):
                            self._unreachable.add(address)
            if remaining:
                time.sleep(_RETRY_SECONDS)
        raise OSError(failure)

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()

    def _read_from(self, address: str, request: PeerRead, buffers: Sequence[memoryview]) -> None:
        connection = None
        with suppress(IndexError):  # a test for emptiness would race with the other threads
            connection = self._idle[address].pop()
        connection = connection or Connection.dial(address, self._peering.key, self._peering.timeout)
        try:
            connection.send(PeerMessage(read=request))
            connection.answer()
            connection.receive_into(buffers)
        except BaseException:
            connection.close()
            raise
        self._idle[address].append(connection)


@dataclass
class PeerFile:
    """One rank's data file in the memory of the agents at `addresses`. It is read like any other `Source`."""

    connections: PeerConnectionPool
    addresses: list[str]
    save: SaveId
    rank: int
    nbytes: int

    def __post_init__(self) -> None:
        self.name = f"rank {self.rank}'s part in a peer's memory"

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        length = sum(map(len, buffers))
        request = PeerRead(save=self.save.message(), rank=self.rank, offset=offset, length=length)
        self.connections.read(self.addresses, request, buffers)

    def size(self) -> int:
        return self.nbytes

    def open(self) -> RankPart:
        """Fetches the index, and checks that it is the one that was asked for."""
        index = read_trailing_index(self, self.nbytes)
        if (SaveId.of(index.seal), index.seal.rank) != (self.save, self.rank):
            raise DamagedError(f"{self.name} belongs to another save or rank")
        return RankPart(index, self, "peer")
