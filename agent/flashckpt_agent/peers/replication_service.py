"""Runs one run's sender, repair and peer port. The port is open only while a trainer needs it."""

import time
from collections.abc import Mapping

from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.port import Port
from flashckpt_agent.peers.receiver import ReplicaReceiver
from flashckpt_agent.peers.repair import Repair
from flashckpt_agent.peers.sender import Sender
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class ReplicationService:
    """Owns the sender, the receiver and the ports. Its methods are called with the lock held."""

    def __init__(self, slots: Slots, trainers: Mapping[str, pb.Trainer]) -> None:
        self._slots, self._ledger, self._trainers = slots, slots.ledger, trainers
        self._receiver = ReplicaReceiver(slots, trainers)
        self._sender = Sender(slots, self._peering)
        self._ports: list[Port] = []  # more than one only while two jobs use the run
        self._port_problem = ""
        self._seen_starting: set[int] = set()  # attempts; any other was under way when this agent started
        self._repairs: dict[int, Repair] = {}  # by attempt
        self._oldest: tuple[SaveId, float] | None = None  # the save under way, and since when

    def listen(self, peering: pb.Peering) -> str:
        """Opens the port for a trainer, and returns its address.

        A failure raises for a job that is starting. One that is under way goes on without its port, and is
        told.
        """
        if not peering.holders:
            self._seen_starting |= {t.attempt for t in self._trainers.values() if t.peering == peering}
            return self._open(peering)
        self.maintain()
        return peering.address

    def _open(self, peering: pb.Peering) -> str:
        port = next((port for port in self._ports if port.matches(peering)), None)
        if port is None:
            self._close_unused()
            self._ports.append(port := Port(peering, self._receiver.handle))
        return str(port.address)

    def wake(self) -> None:
        self._sender.wake()

    def maintain(self) -> None:
        """Opens and closes ports as trainers come and go, and checks the deadline.

        It runs a few times a second.
        """
        self._close_unused()
        self._port_problem = ""
        for peering in self._peerings():
            try:
                self._open(peering)  # a new agent may have found the port taken
            except CheckpointError as error:
                self._port_problem = str(error)
        self._check_deadline()
        self._repair()
        self.wake()

    def problems(self) -> list[str]:
        """Returns why the replicas are not up to date, for `flashckpt status`."""
        found = [repair.problem for repair in self._repairs.values() if repair.problem]
        if self._peering() is None:
            return found
        found += [*filter(None, [self._port_problem]), *self._sender.problems.values()]
        overall = self._ledger.replication_problem
        if overall and not any(problem in overall for problem in found):
            found.append(overall)
        return found

    def _repair(self) -> None:
        """Has lost copies fetched for the jobs that may lack some."""
        jobs = {t.attempt: t for t in self._trainers.values() if t.peering.others and self._may_lack(t)}
        self._repairs = {
            attempt: self._repairs.get(attempt) or Repair(self._slots, self._receiver, trainer)
            for attempt, trainer in jobs.items()
        }
        for repair in self._repairs.values():
            repair.wake()

    def _may_lack(self, trainer: pb.Trainer) -> bool:
        """Returns whether a job has lost its agent, or has resumed. A restore has the network to itself."""
        has_resumed = trainer.HasField("newest_whole") and self._ledger.restored_attempt >= trainer.attempt
        return has_resumed or trainer.attempt not in self._seen_starting

    def _check_deadline(self) -> None:
        """Stops saves from waiting for the peers once the oldest has taken longer than their timeout."""
        oldest, peering = self._ledger.oldest_pending(), self._peering()
        if oldest is None or peering is None or not oldest.complete:
            self._oldest = None
        elif self._oldest is None or self._oldest[0] != oldest.id:
            self._oldest = oldest.id, time.monotonic()
        elif time.monotonic() - self._oldest[1] > peering.timeout and not self._ledger.replication_problem:
            self._ledger.stop_waiting_for_peers(
                f"Step {oldest.step} has not reached all peers in {peering.timeout:g} s."
            )
            self._slots.publish()

    def _close_unused(self) -> None:
        for port in list(self._ports):
            if not any(map(port.matches, self._peerings())):
                self._ports.remove(port)
                port.close()

    def _peerings(self) -> list[pb.Peering]:
        return [trainer.peering for trainer in self._trainers.values() if trainer.HasField("peering")]

    def _peering(self) -> pb.Peering | None:
        """Returns the terms of the job that is saving, or None if it has no replicas."""
        saving = (t for t in self._trainers.values() if t.attempt == self._ledger.attempt)
        return next((trainer.peering for trainer in saving if trainer.peering.holders), None)
