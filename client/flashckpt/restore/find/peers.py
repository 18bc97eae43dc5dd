"""Reads a rank's part from the agent of another node."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from flashckpt.restore.find.parts import Part, index_behind
from flashckpt_proto.errors import DamagedError, PeerError
from flashckpt_proto.peers.connection import Connection, reason
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.peer_pb2 import PeerMessage, PeerRead
from flashckpt_proto.saves import SaveId

_RETRY = 0.05


class Dialer:
    """The connections of one restore. Each serves one thread at a time."""

    def __init__(self, peering: pb.Peering) -> None:
        self._peering = peering
        self._idle: defaultdict[str, deque[Connection]] = defaultdict(deque)
        self._silent: set[str] = set()  # one wait for each is enough

    def read(self, addresses: Sequence[str], request: PeerRead, buffers: Sequence[memoryview]) -> None:
        """From the first holder that answers. They all have the same bytes."""
        deadline, failure = time.monotonic() + self._peering.timeout, f"{addresses[0]} does not answer"
        hopeful = [address for address in addresses if address not in self._silent]
        while hopeful:
            for address in list(hopeful):
                try:
                    return self._read(address, request, buffers)
                except (OSError, PeerError) as error:
                    failure = f"{address}: {reason(error)}"
                    # An idle connection is dropped in time, and an agent may be starting again.
                    if not isinstance(error, ConnectionError) or time.monotonic() > deadline:
                        hopeful.remove(address)
                        if isinstance(error, OSError):
                            self._silent.add(address)
            time.sleep(_RETRY * bool(hopeful))
        raise OSError(failure)

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()

    def _read(self, address: str, request: PeerRead, buffers: Sequence[memoryview]) -> None:
        connection = None
        with suppress(IndexError):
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
class PeerSource:
    dialer: Dialer
    addresses: list[str]
    save: SaveId
    rank: int
    nbytes: int

    def __post_init__(self) -> None:
        self.name = f"rank {self.rank}'s part in a peer's memory"

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        length = sum(map(len, buffers))
        request = PeerRead(save=self.save.message(), rank=self.rank, offset=offset, length=length)
        self.dialer.read(self.addresses, request, buffers)

    def size(self) -> int:
        return self.nbytes

    def open(self) -> Part:
        index = index_behind(self, self.nbytes)
        if (SaveId.of(index.seal), index.seal.rank) != (self.save, self.rank):
            raise DamagedError(f"{self.name} belongs to another save or rank")
        return Part(index, self, "peer")
