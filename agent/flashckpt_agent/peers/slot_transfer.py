"""The two sides of a put, by which one slot goes from one agent to another. Neither holds the lock."""

from collections.abc import Callable, Sequence
from functools import partial

from flashckpt_agent.ledger import Slot
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.checksummed_stream import receive_lacking, send_lacking, transfer_and_checksum
from flashckpt_proto.errors import DamagedError, PeerError
from flashckpt_proto.formats.index import Index
from flashckpt_proto.peers.connection import Connection
from flashckpt_proto.rpc import peer_pb2
from flashckpt_proto.rpc.peer_pb2 import COMPARE, GO, HELD, WAIT, PeerMessage, PeerPut


def send_slot(slots: Slots, slot: Slot, connection: Connection, check: Callable[[], None]) -> None:
    """Offers one slot to a peer, and streams it unless the peer has it. `check` raises to give up."""

    def move(stretch: memoryview) -> None:
        check()
        connection.send_bytes(stretch)

    with slots.changed:
        check()
        segment, seal = slots.segments[slot], slots.seal_of(slot)
        draft = Index(str(segment.path), bytearray(segment.index(seal)), draft=True)
        put = PeerPut(seal=seal, index_size=len(draft.data), capacity=segment.capacity)
        put.offers_comparison = bool(seal.frozen_size or seal.frozen_in_memory)
    connection.send(PeerMessage(put=put))
    while (answer := connection.answer()) == WAIT:
        check()
    if answer == HELD:
        return
    move(draft.data)
    compare = partial(send_lacking, connection, segment.view, move) if answer == COMPARE else None
    draft.finish(transfer_and_checksum(segment.view, draft, move, compare))
    with slots.changed:
        check()
        slots.checksummer.install_index(slot, draft)
        # If it had checksums already, those count, so that a slot that has rotted since is refused.
        digest = bytes(slots.segments[slot].index(seal)[-8:])
    connection.send(PeerMessage(digest=digest))
    if connection.answer() != HELD:
        raise PeerError("it answered out of turn")


def receive_slot(
    connection: Connection, put: peer_pb2.PeerPut, slot: memoryview, others: Sequence[memoryview] = ()
) -> None:
    """Receives a slot's index and bytes. Both sides checksum them, and must come to the same index.

    `others` are slots that may have the same frozen weights.
    """
    connection.send(PeerMessage(answer=COMPARE if put.offers_comparison else GO))
    end = put.seal.origin + put.seal.size
    draft = slot[end : end + put.index_size]
    connection.receive_into([draft])
    index = Index("the replica", draft, draft=True)
    if index.seal != put.seal:
        raise DamagedError("the replica is damaged: its index is of another save")
    compare = partial(receive_lacking, connection, slot, others) if put.offers_comparison else None
    index.finish(
        transfer_and_checksum(slot, index, lambda stretch: connection.receive_into([stretch]), compare)
    )
    if connection.receive().digest != draft[-8:]:
        raise DamagedError("the replica fails its checksums")
