"""Makes lost copies again, so that a job need not wait for its next save to outlast another lost node.

The node that lacks a copy asks the others what they hold, and fetches it. `ledger/lost_copies.py` says which.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from flashckpt_agent.ledger import lost_copies
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.peers.receiver import ReplicaReceiver
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.peers.connection import Connection, reason
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.peer_pb2 import HeldSave, PeerFetch, PeerMessage

log = logging.getLogger(__name__)

_STREAMS = 8
_PAUSES = (0.25, 30.0)  # seconds before the second round, and at most between two


class Repair:
    """Fetches for one attempt, on a thread of its own. Its public methods are called with the lock held."""

    def __init__(self, slots: Slots, receiver: ReplicaReceiver, trainer: pb.Trainer) -> None:
        self.problem = ""
        self._slots, self._ledger, self._receiver, self._trainer = slots, slots.ledger, receiver, trainer
        self._running = self._done = False
        self._next_round, self._pause = 0.0, _PAUSES[0]

    def wake(self) -> None:
        """Starts a round if this node may still lack a copy, and the last round is long enough ago."""
        if self._running or self._done or not lost_copies.may_fetch(self._ledger, self._trainer):
            return
        if lost_copies.holds_its_share(self._ledger, self._trainer) and not self._may_be_outdated():
            self._done, self.problem = True, ""
        elif time.monotonic() >= self._next_round:
            self._running = True
            threading.Thread(target=self._work, name="repair", daemon=True).start()

    def _may_be_outdated(self) -> bool:
        """Returns whether what this node holds came from a round, and the peers may have gone on since."""
        save = self._ledger.newest_replicated()
        has_taken_part = save and save.seals and save.id.attempt == self._trainer.attempt
        return bool(self._next_round) and not has_taken_part

    def _work(self) -> None:
        done, problem = False, ""
        try:
            done = self._round()
        except (OSError, CheckpointError) as error:
            problem = f"A lost replica has not been made again: {reason(error)}."
        finally:
            with self._slots.changed:
                if problem and problem != self.problem:
                    log.warning("%s", problem)
                self._running, self._done, self.problem = False, done, problem
                self._next_round = time.monotonic() + self._pause
                self._pause = min(2 * self._pause, _PAUSES[1])

    def _round(self) -> bool:
        """Fetches what is lacking now. Returns whether no later round could find more to do."""
        peering = self._trainer.peering
        with ThreadPoolExecutor(_STREAMS, "repair") as pool:
            answers = dict(zip(peering.others, pool.map(self._ask, peering.others)))
            peers = {address: saves for address, saves in answers.items() if saves is not None}
            with self._slots.changed:
                fetches = lost_copies.plan_fetches(self._ledger, self._trainer, peers)
            list(pool.map(self._fetch, fetches))
        # A verdict that is still to come may favour a save of which this node has lost its copies.
        return len(peers) == len(answers) and not any(
            held.undecided and held.save.attempt == self._trainer.attempt
            for saves in peers.values()
            for held in saves
        )

    def _ask(self, address: str) -> list[HeldSave] | None:
        """Returns what a peer holds, or None if it does not answer. An older agent's refusal is empty."""
        try:
            with self._dial(address) as connection:
                connection.send(PeerMessage(list_saves=pb.Empty()))
                return list(connection.receive().inventory.saves)
        except (OSError, CheckpointError):
            return None

    def _fetch(self, fetch: lost_copies.Fetch) -> None:
        """Fetches one part from the first of its sources that can give it."""
        for address in fetch.sources:
            try:
                with self._dial(address) as connection:
                    request = PeerFetch(save=fetch.save.message(), rank=fetch.rank)
                    return self._receiver.fetch(connection, request, self._trainer)
            except (OSError, CheckpointError):
                if address == fetch.sources[-1]:
                    raise

    def _dial(self, address: str) -> Connection:
        return Connection.dial(address, self._trainer.peering.key, self._trainer.peering.timeout)
