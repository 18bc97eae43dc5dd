"""Answers requests on the peer port: takes replicas in, and lets restoring ranks read what is here.

A replica's header is written last, so an agent that is killed on the way leaves an empty slot.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from flashckpt_agent.ledger import SLOTS, Slot, slot_choice
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.checksummed_stream import transfer_and_checksum
from flashckpt_proto.errors import CheckpointError, DamagedError, NoSpaceError, PeerError
from flashckpt_proto.formats import slot as header
from flashckpt_proto.formats.index import Index
from flashckpt_proto.peers.connection import Connection
from flashckpt_proto.peers.wire import UNWANTED
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc import peer_pb2
from flashckpt_proto.rpc.peer_pb2 import GO, HELD, WAIT, PeerMessage
from flashckpt_proto.saves import SaveId


class ReplicaReceiver:
    """Answers the peers' requests for one run. Its methods are called without the lock."""

    def __init__(self, slots: Slots, trainers: Mapping[str, pb.Trainer]) -> None:
        self._slots, self._ledger, self._trainers = slots, slots.ledger, trainers
        self._arriving: dict[int, Connection] = {}  # by rank

    def handle(self, connection: Connection, request: PeerMessage) -> None:
        try:
            if request.HasField("put"):
                self._receive_replica(connection, request.put)
            elif request.HasField("read"):
                self._serve_read(connection, request.read)
            else:
                raise PeerError("that is not a request")
        except CheckpointError as error:
            connection.send(PeerMessage(refusal=ascii(str(error))[1:-1][:2000]))
            raise

    def _serve_read(self, connection: Connection, read: peer_pb2.PeerRead) -> None:
        """Sends a range of a slot to a restoring rank.

        This node's own ranks pin it, being in the same restore.
        """
        with self._slots.changed:
            slot = self._ledger.copy_of(read.rank, SaveId.of(read.save))
            if slot is None:
                raise PeerError(f"it no longer holds rank {read.rank}'s part")
            segment, start = self._slots.segments[slot], self._slots.seal_of(slot).origin + read.offset
            if not header.HEADER_BYTES <= start <= segment.capacity - read.length:
                raise PeerError("the range lies outside the slot")
            data = segment.view[start : start + read.length]
        connection.send(PeerMessage(answer=GO))
        connection.send_bytes(data)

    def _receive_replica(self, connection: Connection, put: peer_pb2.PeerPut) -> None:
        """Receives one rank's part of a save into a replica slot, and seals that."""
        with self._slots.changed:
            trainer = self._admit(put.seal)
            if earlier := self._arriving.get(put.seal.rank):
                earlier.interrupt()  # its sender has given up, and its slot is needed
            self._arriving[put.seal.rank] = connection
        slot = None
        try:
            with _keeping_alive(connection, trainer.peering.timeout / 4), self._slots.changed:
                slot = self._make_room(connection, put, trainer)
                view = self._slots.segments[slot].view if slot else memoryview(b"")
            if slot:
                connection.send(PeerMessage(answer=GO))
                _receive(connection, put, view)
                self._seal(slot, trainer, put.seal)
            connection.send(PeerMessage(answer=HELD))
        finally:
            with self._slots.changed:
                if self._arriving.get(put.seal.rank) is connection:
                    del self._arriving[put.seal.rank]
                if slot and not slot.sealed and slot.save == SaveId.of(put.seal):
                    self._ledger.erase(slot)
                    self._slots.publish()

    def _admit(self, seal: pb.Seal) -> pb.Trainer:
        """Returns this node's trainer of the job that the replica is from, or raises if it has none."""
        for trainer in self._trainers.values():
            ours = (trainer.run.id, trainer.attempt) == (seal.run_id, seal.attempt)
            if ours and seal.rank in trainer.peering.wards:
                self._ledger.admit(trainer)  # the job saves, though this node's ranks may not have yet
                self._slots.publish()
                return trainer
        raise PeerError("the job is not running there")

    def _make_room(self, connection: Connection, put: peer_pb2.PeerPut, trainer: pb.Trainer) -> Slot | None:
        """Reserves a slot for the replica and returns it, or returns None if the replica is here already."""
        slots, rank, save = self._slots, put.seal.rank, SaveId.of(put.seal)
        needed = put.seal.origin + put.seal.size + put.index_size
        deadline = time.monotonic() + trainer.peering.timeout
        while not self._ledger.copy_of(rank, save):
            if self._arriving.get(rank) is not connection or not self._ledger.wants_replica(save):
                raise PeerError(UNWANTED)
            slot = slot_choice.choose_replica_slot(self._ledger, rank)
            if slot and not slots.segments[slot].linked:
                slots.discard(slot)
            elif slot and slots.segments[slot].capacity >= needed:
                header.clear(slots.segments[slot].view)
                self._ledger.reserve(slot, save)
                return slot
            elif slot or slot_choice.may_add_replica_slot(self._ledger, rank):
                self._allocate(slot, put, needed, len(trainer.node_ranks))
            elif not slots.changed.wait(deadline - time.monotonic()):
                raise PeerError("the disk or a reader still needs its older replicas")
        return None

    def _allocate(self, slot: Slot | None, put: peer_pb2.PeerPut, needed: int, ranks_here: int) -> None:
        """Allocates a replica slot, unless that would leave too little for this node's own ranks."""
        slots = self._slots
        to_come = SLOTS * ranks_here - sum(not other.replica for other in slots.segments)
        try:
            if to_come > 0 and (room := slots.budget.room()).free < to_come * put.capacity + needed:
                raise room._replace(free=room.free - to_come * put.capacity).refusal(needed)
            slots.allocate(slot or self._ledger.add(put.seal.rank, replica=True), put.capacity, needed)
        except NoSpaceError as error:
            raise PeerError(f"it has no room for a replica. {error}") from error

    def _seal(self, slot: Slot, trainer: pb.Trainer, seal: pb.Seal) -> None:
        with self._slots.changed:
            if slot not in self._slots.segments or not self._ledger.wants_replica(SaveId.of(seal)):
                raise PeerError(UNWANTED)
            self._slots.relink(slot)
            view = self._slots.segments[slot].view
            header.write(view, header.State.SEALED, pb.SlotRecord(run=trainer.run, seal=seal, replica=True))
            header.set_flags(view, header.Flag.HASHED)
            self._ledger.seal_replica(slot, seal)
            self._slots.publish()


def _receive(connection: Connection, put: peer_pb2.PeerPut, slot: memoryview) -> None:
    """Receives a slot's index and bytes. Both sides checksum them, and must come to the same index."""
    end = put.seal.origin + put.seal.size
    draft = slot[end : end + put.index_size]
    connection.receive_into([draft])
    index = Index("the replica", draft, draft=True)
    if index.seal != put.seal:
        raise DamagedError("the replica is damaged: its index is of another save")
    index.finish(transfer_and_checksum(slot, index, lambda stretch: connection.receive_into([stretch])))
    if connection.receive().digest != draft[-8:]:
        raise DamagedError("the replica fails its checksums")


@contextmanager
def _keeping_alive(connection: Connection, every: float) -> Iterator[None]:
    """Sends WAIT during the block. Allocating takes seconds for each gigabyte, which is no silence."""
    over = threading.Event()

    def work() -> None:
        with suppress(OSError):
            while not over.wait(every):
                connection.send(PeerMessage(answer=WAIT))

    thread = threading.Thread(target=work, name="peer-wait", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
