"""Answers requests on the peer port: takes replicas in, and lets ranks and other agents read what is here.

A replica's header is written last, so an agent that is killed on the way leaves an empty slot.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from flashckpt_agent.ledger import SLOTS, Slot, lost_copies, slot_choice
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.slot_transfer import receive_slot, send_slot
from flashckpt_proto.errors import CheckpointError, NoSpaceError, PeerError
from flashckpt_proto.formats import slot as header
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
            elif request.HasField("list_saves"):
                with self._slots.changed:
                    inventory = peer_pb2.PeerInventory(saves=lost_copies.inventory(self._ledger))
                connection.send(PeerMessage(inventory=inventory))
            elif request.HasField("fetch"):
                self._serve_fetch(connection, request.fetch)
            else:
                raise PeerError("that is not a request")
        except CheckpointError as error:
            connection.send(PeerMessage(refusal=ascii(str(error))[1:-1][:2000]))
            raise

    def fetch(self, connection: Connection, request: peer_pb2.PeerFetch, trainer: pb.Trainer) -> None:
        """Asks a peer for a copy that this node has lost, and receives it into a new replica slot."""
        slots, rank, save = self._slots, request.rank, SaveId.of(request.save)
        connection.send(PeerMessage(fetch=request))
        offer = connection.receive()
        put = offer.put
        if (put.seal.run_id, SaveId.of(put.seal), put.seal.rank) != (trainer.run.id, save, rank):
            raise PeerError(offer.refusal or "it answered out of turn")
        slot = None
        try:
            with _keeping_alive(connection, trainer.peering.timeout / 4), slots.changed:
                # The budget does not show another fetch's slot until that has its memory.
                slots.changed.wait_for(lambda: not any(s.fetching and s.growing for s in self._ledger.slots))
                if not lost_copies.wants_copy(self._ledger, trainer, save):
                    return
                if spare := slot_choice.choose_replica_slot(self._ledger, rank):
                    slots.discard(spare)
                if not slot_choice.may_add_fetch_slot(self._ledger, rank):
                    raise PeerError("the disk or a reader still needs this node's older replicas")
                self._check_room(put, trainer, put.capacity, spare_slots=len(trainer.peering.wards))
                slot = self._ledger.start_fetch(rank, save)
                slots.allocate(slot, put.capacity, _size(put))
                view = slots.segments[slot].view
            receive_slot(connection, put, view)
            with slots.changed:
                if slot in slots.segments and lost_copies.wants_copy(self._ledger, trainer, save):
                    self._write_header(slot, trainer, put.seal)
                    self._ledger.finish_fetch(slot, put.seal, trainer.attempt)
                    slots.publish()
            connection.send(PeerMessage(answer=HELD))
        finally:
            with slots.changed:
                if slot and slot.fetching:
                    slots.discard(slot)
                    slots.publish()

    def _serve_fetch(self, connection: Connection, request: peer_pb2.PeerFetch) -> None:
        """Sends a whole part to a node that has lost its copy. A newer save may take the slot meanwhile."""
        save = SaveId.of(request.save)
        with self._slots.changed:
            slot = self._ledger.copy_of(request.rank, save)

        def check() -> None:
            if slot is None or self._ledger.copy_of(request.rank, save) is not slot:
                raise PeerError(f"it no longer holds rank {request.rank}'s part")

        check()
        assert slot is not None
        send_slot(self._slots, slot, connection, check)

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
                segments = self._slots.segments.items()
                others = [its.view for other, its in segments if other.rank == put.seal.rank and other.sealed]
            if slot:
                receive_slot(connection, put, view, others)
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
        needed = _size(put)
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
                self._allocate(slot, put, trainer)
            elif not slots.changed.wait(deadline - time.monotonic()):
                raise PeerError("the disk or a reader still needs its older replicas")
        return None

    def _allocate(self, slot: Slot | None, put: peer_pb2.PeerPut, trainer: pb.Trainer) -> None:
        """Allocates a replica slot, unless that would leave too little for this node's own ranks."""
        try:
            self._check_room(put, trainer, _size(put))
            slot = slot or self._ledger.add(put.seal.rank, replica=True)
            self._slots.allocate(slot, put.capacity, _size(put))
        except NoSpaceError as error:
            raise PeerError(f"it has no room for a replica. {error}") from error

    def _check_room(
        self, put: peer_pb2.PeerPut, trainer: pb.Trainer, needed: int, spare_slots: int = 0
    ) -> None:
        """Raises unless `needed` bytes would leave room for this node's own first slots and `spare_slots`."""
        slots = self._slots
        own = SLOTS * len(trainer.node_ranks) - sum(not other.replica for other in slots.segments)
        to_come = (max(own, 0) + spare_slots) * put.capacity
        if not to_come:
            return
        room = min(filter(None, (slots.budget.room(), slots.job_room())))
        if room.free < to_come + needed:
            raise room._replace(free=room.free - to_come).refusal(needed)

    def _seal(self, slot: Slot, trainer: pb.Trainer, seal: pb.Seal) -> None:
        with self._slots.changed:
            if slot not in self._slots.segments or not self._ledger.wants_replica(SaveId.of(seal)):
                raise PeerError(UNWANTED)
            self._write_header(slot, trainer, seal)
            self._ledger.seal_replica(slot, seal)
            self._slots.publish()

    def _write_header(self, slot: Slot, trainer: pb.Trainer, seal: pb.Seal) -> None:
        self._slots.relink(slot)
        view = self._slots.segments[slot].view
        header.write(view, header.State.SEALED, pb.SlotRecord(run=trainer.run, seal=seal, replica=True))
        header.set_flags(view, header.Flag.HASHED)


def _size(put: peer_pb2.PeerPut) -> int:
    """Returns the bytes of a slot that a put fills."""
    return put.seal.origin + put.seal.size + put.index_size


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
