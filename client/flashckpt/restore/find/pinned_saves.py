"""Lists the saves in this node's memory and in its peers', and keeps them unchanged during a restore."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from flashckpt.restore.find.parts import OpenPart, slot_openers
from flashckpt.restore.find.peers import PeerConnectionPool, PeerFile
from flashckpt.session import restorable
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.helper_threads import shielded
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class _PartOnNode(NamedTuple):
    """One rank's part of a save in some node's memory. It travels between the ranks as JSON."""

    node: int
    attempt: int
    sequence: int
    rank: int
    nbytes: int


class PinnedSaves:
    """The saves in the job's memory. Once listed, their slots are not reused until `release`."""

    def __init__(self, session: RunSession) -> None:
        self._session = session
        self._slots: list[pb.OfferedSlot] = []
        self._connections = PeerConnectionPool(session.trainer.peering)
        self._on_peers: dict[SaveId, dict[int, PeerFile]] = {}  # by save, and then by rank
        self._speaks_for_node = session.group.rank == session.trainer.node_ranks[0]
        self._lock, self._released = threading.Lock(), False  # an interrupted Offer must not pin afterwards

    def release(self) -> None:
        """Lets the agents reuse the slots. A second call does nothing."""
        if not self._released:
            shielded(self._release)

    def locate(self) -> None:
        """Learns which parts the other nodes have in memory, if the run has replicas. Collective."""
        session = self._session
        if not session.addresses:
            return
        here, nodes = session.node_of[session.group.rank], len(session.addresses)

        def parts_here() -> list[_PartOnNode]:
            if not self._speaks_for_node:
                return []
            seals = [slot.seal for slot in shielded(self._pin)]
            return [_PartOnNode(here, seal.attempt, seal.sequence, seal.rank, seal.size) for seal in seals]

        found = session.group.agree(
            "restore()", parts_here, lambda lists: [p for some in lists for p in some]
        )
        # Each node asks the nodes that follow it first, which spreads the readers.
        for part in sorted(map(_PartOnNode._make, found), key=lambda part: (part.node - here) % nodes):
            save = SaveId(part.attempt, part.sequence)
            file = PeerFile(self._connections, [], save, part.rank, part.nbytes)
            file = self._on_peers.setdefault(save, {}).setdefault(part.rank, file)
            file.addresses.append(session.addresses[part.node])

    def report(self) -> list[restorable.SlotReport]:
        """Pins this node's slots, and describes them for rank 0. Only its first rank reports them."""
        self._slots = shielded(self._pin)
        return restorable.report(self._slots) if self._speaks_for_node else []

    def openers(self, save: SaveId) -> Mapping[int, OpenPart]:
        """Returns, by rank, a function that opens each part of `save` in memory.

        A local slot beats a peer.
        """
        on_peers = {rank: file.open for rank, file in self._on_peers.get(save, {}).items()}
        return {**on_peers, **slot_openers(self._slots, save)}

    def flush(self) -> None:
        """Has this node's agent write its saves to disk, where other nodes can read them, if it may."""
        if self._session.addresses:
            return  # with replicas, all that the job's agents could write is in reach already
        with suppress(CheckpointError):  # the restore then passes over that save, and says so
            self._session.agent.flush_run(self._session.reference.run_key, self._session.timeout / 2)

    def _pin(self) -> list[pb.OfferedSlot]:
        with self._lock:
            return [] if self._released else list(self._session.offer(hold=True).slots)

    def _release(self) -> None:
        with self._lock:
            if not self._released:
                self._connections.close()
                with suppress(CheckpointError):  # an agent that cannot be reached holds nothing for us
                    self._session.agent.release(self._session.reference, timeout=0)
                self._released = True
