"""The thread that streams one run's saves to this node's holders: one save at a time, in their order.

It holds no slot. One that is reused on the way belongs to a save that was given up, and fails its checksums.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from flashckpt_agent.ledger import Save, Slot
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.checksummed_stream import transfer_and_checksum
from flashckpt_proto.errors import CheckpointError, DamagedError, PeerError
from flashckpt_proto.formats.index import Index
from flashckpt_proto.peers.connection import Connection, reason
from flashckpt_proto.peers.wire import UNWANTED
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.peer_pb2 import HELD, WAIT, PeerMessage, PeerPut

log = logging.getLogger(__name__)

_STREAMS = 8
_HEAD_START = 0.002  # for the answer to the seal, which a trainer is waiting for
_RETRY = 0.05


class Sender:
    """Its public methods are called with the lock held."""

    def __init__(self, slots: Slots, peering: Callable[[], pb.Peering | None]) -> None:
        self.problems: dict[str, str] = {}  # by holder, until a save has reached it
        self._slots, self._peering = slots, peering
        self._running = False

    def wake(self) -> None:
        if not self._running and self._peering() and self._slots.ledger.next_delivery():
            self._running = True
            threading.Thread(target=self._work, name="replicate", daemon=True).start()

    def _work(self) -> None:
        time.sleep(_HEAD_START)
        with self._slots.changed:
            try:
                while (peering := self._peering()) and (save := self._slots.ledger.next_delivery()):
                    self._deliver(save, peering)
            finally:
                self._running = False

    def _deliver(self, save: Save, peering: pb.Peering) -> None:
        ledger = self._slots.ledger
        streams = [(slot, holder) for slot in ledger.slots_of(save.id) for holder in peering.holders]
        failures: dict[str, str] = {}

        def stream(slot: Slot, holder: str) -> None:
            try:
                if holder not in failures:
                    self._insist(save, slot, holder, peering)
            except Exception as error:
                if not isinstance(error, OSError | CheckpointError):
                    log.exception("Sending a replica failed")
                failures[holder] = f"The peer {holder} did not take step {save.seal.step}: {reason(error)}."

        with self._slots.unlocked(), ThreadPoolExecutor(_STREAMS, "replicate") as pool:
            for slot, holder in streams:
                pool.submit(stream, slot, holder)
        if self._wanted(save):
            self._vote(save, failures)
        for slot in ledger.slots_of(save.id):
            with suppress(DamagedError):  # whoever needs the slot finds that again
                self._slots.finish_index(slot, save.id)

    def _vote(self, save: Save, failures: dict[str, str]) -> None:
        faults = {holder: text for holder, text in failures.items() if UNWANTED not in text}
        for holder in faults.keys() - self.problems.keys():
            log.warning("%s", faults[holder])
        self.problems = faults
        self._slots.ledger.finish_delivery(save, " ".join(failures.values()), peer_is_failing=bool(faults))
        self._slots.publish()

    def _insist(self, save: Save, slot: Slot, holder: str, peering: pb.Peering) -> None:
        """The holder's agent may be starting again. One that refuses or is silent gets no second try."""
        deadline = None
        while True:
            try:
                with Connection.dial(holder, peering.key, peering.timeout) as connection:
                    return self._send(save, slot, connection)
            except ConnectionError:
                deadline = deadline or time.monotonic() + peering.timeout
                if time.monotonic() > deadline:
                    raise
            self._check(save)
            time.sleep(_RETRY)

    def _send(self, save: Save, slot: Slot, connection: Connection) -> None:
        def move(stretch: memoryview) -> None:
            self._check(save)
            connection.send_bytes(stretch)

        with self._slots.changed:
            self._check(save)
            segment, seal = self._slots.segments[slot], self._slots.seal_of(slot)
            draft = Index(str(segment.path), bytearray(segment.index(seal)), draft=True)
            put = PeerPut(seal=seal, index_size=len(draft.data), capacity=segment.capacity)
        connection.send(PeerMessage(put=put))
        while (answer := connection.answer()) == WAIT:
            self._check(save)
        if answer == HELD:
            return
        move(draft.data)
        draft.finish(transfer_and_checksum(segment.view, draft, move))
        with self._slots.changed:
            self._check(save)
            self._slots.install_index(slot, draft)
            # If it had checksums already, those count, so that a slot that has rotted since is refused.
            digest = bytes(self._slots.segments[slot].index(seal)[-8:])
        connection.send(PeerMessage(digest=digest))
        if connection.answer() != HELD:
            raise PeerError("it answered out of turn")

    def _wanted(self, save: Save) -> bool:
        return save.awaits_replication and bool(self._slots.segments)

    def _check(self, save: Save) -> None:
        if not self._wanted(save):
            raise PeerError(UNWANTED)
