"""The saves in this node's memory and in its peers', kept unchanged while a restore reads them."""

from collections.abc import Mapping
from contextlib import suppress

from flashckpt.restore.find.parts import Opener, own_memory
from flashckpt.restore.find.peers import Dialer, PeerSource
from flashckpt.session import catalog
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class PinnedSaves:
    def __init__(self, session: RunSession) -> None:
        self._session = session
        self._slots: list[pb.OfferedSlot] = []
        self._dialer = Dialer(session.trainer.peering)
        self._remote: dict[SaveId, dict[int, PeerSource]] = {}

    def __enter__(self) -> "PinnedSaves":
        return self

    def __exit__(self, *_: object) -> None:
        self._dialer.close()
        with suppress(CheckpointError):  # an agent that cannot be reached holds nothing for us
            self._session.link.call("Release", self._session.reference, 0)

    def locate(self) -> None:
        """With replicas, learns what the other nodes hold. Collective."""
        session = self._session
        if not session.addresses:
            return
        here, nodes = session.node_of[session.group.rank], len(session.addresses)

        def holdings() -> list[list[int]]:
            slots = (
                session.offer(hold=True).slots if session.group.rank == session.trainer.node_ranks[0] else []
            )
            return [[here, *SaveId.of(slot.seal), slot.seal.rank, slot.seal.size] for slot in slots]

        found = session.group.agree("restore()", holdings, lambda lists: [e for some in lists for e in some])
        # Each node starts with the holder that follows it, which spreads the readers.
        for node, attempt, sequence, rank, size in sorted(found, key=lambda entry: (entry[0] - here) % nodes):
            save = SaveId(attempt, sequence)
            sources = self._remote.setdefault(save, {})
            source = sources.setdefault(rank, PeerSource(self._dialer, [], save, rank, size))
            source.addresses.append(session.addresses[node])

    def report(self) -> list[catalog.SlotReport]:
        self._slots = list(self._session.offer(hold=True).slots)
        leads = self._session.group.rank == self._session.trainer.node_ranks[0]
        return catalog.report(self._slots) if leads else []

    def openers(self, save: SaveId) -> Mapping[int, Opener]:
        remote = {rank: source.open for rank, source in self._remote.get(save, {}).items()}
        return {**remote, **own_memory(self._slots, save)}

    def flush(self) -> None:
        """Gets what this node holds onto the disk, if it may."""
        if self._session.addresses:
            return  # all that the job's agents could write is in reach already
        request = pb.FlushRequest(run_key=self._session.reference.run_key, timeout=self._session.timeout / 2)
        with suppress(CheckpointError):  # the restore then passes over that save, and says so
            self._session.call("Flush", request)
