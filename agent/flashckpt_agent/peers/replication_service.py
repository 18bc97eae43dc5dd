"""One run's dealings with its peers. Its port is open only while a trainer that asked for it lives."""

import time
from collections.abc import Mapping

from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.port import Port
from flashckpt_agent.peers.receiver import ReplicaReceiver
from flashckpt_agent.peers.sender import Sender
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class ReplicationService:
    """Called with the lock held."""

    def __init__(self, slots: Slots, trainers: Mapping[str, pb.Trainer]) -> None:
        self._slots, self._ledger, self._trainers = slots, slots.ledger, trainers
        self._keeper = ReplicaReceiver(slots, trainers)
        self._sender = Sender(slots, self._peering)
        self._ports: list[Port] = []  # more than one only while two jobs use the run
        self._port_problem = ""
        self._head: tuple[SaveId, float] | None = None  # the save under way, and since when

    def listen(self, peering: pb.Peering) -> str:
        """Raises for a job that is starting. One that is under way goes on without its port, and is told."""
        if not peering.holders:
            return self._open(peering)
        self.tend()
        return peering.address

    def _open(self, peering: pb.Peering) -> str:
        port = next((port for port in self._ports if port.suits(peering)), None)
        if port is None:
            self._close_unused()
            self._ports.append(port := Port(peering, self._keeper.handle))
        return str(port.address)

    def wake(self) -> None:
        self._sender.wake()

    def tend(self) -> None:
        """Called a few times a second."""
        self._close_unused()
        self._port_problem = ""
        for peering in self._peerings():
            try:
                self._open(peering)  # a new agent may have found the port taken
            except CheckpointError as error:
                self._port_problem = str(error)
        self._watch_the_clock()
        self.wake()

    def problems(self) -> list[str]:
        if self._peering() is None:
            return []
        found = [*filter(None, [self._port_problem]), *self._sender.problems.values()]
        overall = self._ledger.replication_problem
        if overall and not any(problem in overall for problem in found):
            found.append(overall)
        return found

    def _watch_the_clock(self) -> None:
        head, peering = self._ledger.oldest_pending(), self._peering()
        if head is None or peering is None or not head.complete:
            self._head = None
        elif self._head is None or self._head[0] != head.id:
            self._head = head.id, time.monotonic()
        elif time.monotonic() - self._head[1] > peering.timeout and not self._ledger.replication_problem:
            self._ledger.stop_waiting_for_peers(
                f"Step {head.step} has not reached all peers in {peering.timeout:g} s."
            )
            self._slots.publish()

    def _close_unused(self) -> None:
        for port in list(self._ports):
            if not any(map(port.suits, self._peerings())):
                self._ports.remove(port)
                port.close()

    def _peerings(self) -> list[pb.Peering]:
        return [trainer.peering for trainer in self._trainers.values() if trainer.HasField("peering")]

    def _peering(self) -> pb.Peering | None:
        """That of the job that is saving."""
        saving = (t for t in self._trainers.values() if t.attempt == self._ledger.attempt)
        return next((trainer.peering for trainer in saving if trainer.peering.holders), None)
