"""Streams one run's saves to the peers that keep this node's replicas, one save at a time and in order.

The sender pins no slot. One that is reused on the way belongs to a save that was given up, and fails its
checksums.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from flashckpt_agent.ledger import Save, Slot
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.slot_transfer import send_slot
from flashckpt_proto.errors import CheckpointError, DamagedError, PeerError
from flashckpt_proto.peers.connection import Connection, reason
from flashckpt_proto.peers.wire import UNWANTED
from flashckpt_proto.rpc import agent_pb2 as pb

log = logging.getLogger(__name__)

_STREAMS = 8
_START_DELAY = 0.002  # for the answer to the seal, which a trainer is waiting for
_RETRY = 0.05


class Sender:
    """Sends on a thread of its own. Its public methods are called with the lock held."""

    def __init__(self, slots: Slots, peering: Callable[[], pb.Peering | None]) -> None:
        self.problems: dict[str, str] = {}  # by peer, until a save has reached it
        self._slots, self._peering = slots, peering
        self._running = False

    def wake(self) -> None:
        """Starts the thread if there is a save to send."""
        if not self._running and self._peering() and self._slots.ledger.next_delivery():
            self._running = True
            threading.Thread(target=self._work, name="replicate", daemon=True).start()

    def _work(self) -> None:
        time.sleep(_START_DELAY)
        with self._slots.changed:
            try:
                while (peering := self._peering()) and (save := self._slots.ledger.next_delivery()):
                    self._deliver(save, peering)
            finally:
                self._running = False

    def _deliver(self, save: Save, peering: pb.Peering) -> None:
        """Sends each of a save's slots to each peer, several at once, and records the outcome."""
        ledger = self._slots.ledger
        streams = [(slot, peer) for slot in ledger.slots_of(save.id) for peer in peering.holders]
        failures: dict[str, str] = {}

        def stream(slot: Slot, peer: str) -> None:
            try:
                if peer not in failures:
                    self._send_with_retries(save, slot, peer, peering)
            except Exception as error:
                if not isinstance(error, OSError | CheckpointError):
                    log.exception("Sending a replica failed")
                failures[peer] = f"The peer {peer} did not take step {save.seal.step}: {reason(error)}."

        with self._slots.unlocked(), ThreadPoolExecutor(_STREAMS, "replicate") as pool:
            for slot, peer in streams:
                pool.submit(stream, slot, peer)
        if self._wanted(save):
            self._vote(save, failures)
        for slot in ledger.slots_of(save.id):
            with suppress(DamagedError):  # whoever needs the slot finds that again
                self._slots.checksummer.finish_index(slot, save.id)

    def _vote(self, save: Save, failures: dict[str, str]) -> None:
        """Tells the ledger whether the save has reached all peers, which becomes this node's vote."""
        faults = {peer: text for peer, text in failures.items() if UNWANTED not in text}
        for peer in faults.keys() - self.problems.keys():
            log.warning("%s", faults[peer])
        self.problems = faults
        self._slots.ledger.finish_delivery(save, " ".join(failures.values()), peer_is_failing=bool(faults))
        self._slots.publish()

    def _send_with_retries(self, save: Save, slot: Slot, peer: str, peering: pb.Peering) -> None:
        """Sends one slot, and dials again while the peer's agent may be restarting.

        A peer that refuses or is silent gets no second try.
        """
        deadline = None
        while True:
            try:
                with Connection.dial(peer, peering.key, peering.timeout) as connection:
                    return send_slot(self._slots, slot, connection, lambda: self._check(save))
            except ConnectionError:
                deadline = deadline or time.monotonic() + peering.timeout
                if time.monotonic() > deadline:
                    raise
            self._check(save)
            time.sleep(_RETRY)

    def _wanted(self, save: Save) -> bool:
        return save.awaits_replication and bool(self._slots.segments)

    def _check(self, save: Save) -> None:
        """Raises if the save has been given up meanwhile."""
        if not self._wanted(save):
            raise PeerError(UNWANTED)
