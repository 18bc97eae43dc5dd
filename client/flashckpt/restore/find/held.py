"""The saves in this node's memory and in its peers', kept unchanged while a restore reads them."""

from collections.abc import Mapping
from contextlib import suppress

from flashckpt.restore.find.parts import Opener, own_memory
from flashckpt.restore.find.peers import Dialer, PeerSource
from flashckpt.run import catalog
from flashckpt.run.membership import Membership
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class Held:
    def __init__(self, member: Membership) -> None:
        self._member = member
        self._slots: list[pb.OfferedSlot] = []
        self._dialer = Dialer(member.trainer.peering)
        self._remote: dict[SaveId, dict[int, PeerSource]] = {}

    def __enter__(self) -> "Held":
        return self

    def __exit__(self, *_: object) -> None:
        self._dialer.close()
        with suppress(CheckpointError):  # an agent that cannot be reached holds nothing for us
            self._member.link.call("Release", self._member.reference, 0)

    def locate(self) -> None:
        """With replicas, learns what the other nodes hold. Collective."""
        member = self._member
        if not member.addresses:
            return
        here, nodes = member.node_of[member.group.rank], len(member.addresses)

        def holdings() -> list[list[int]]:
            slots = member.offer(hold=True).slots if member.group.rank == member.trainer.node_ranks[0] else []
            return [[here, *SaveId.of(slot.seal), slot.seal.rank, slot.seal.size] for slot in slots]

        found = member.group.agree("restore()", holdings, lambda lists: [e for some in lists for e in some])
        # Each node starts with the holder that follows it, which spreads the readers.
        for node, attempt, sequence, rank, size in sorted(found, key=lambda entry: (entry[0] - here) % nodes):
            save = SaveId(attempt, sequence)
            sources = self._remote.setdefault(save, {})
            source = sources.setdefault(rank, PeerSource(self._dialer, [], save, rank, size))
            source.addresses.append(member.addresses[node])

    def report(self) -> list[catalog.SlotReport]:
        self._slots = list(self._member.offer(hold=True).slots)
        leads = self._member.group.rank == self._member.trainer.node_ranks[0]
        return catalog.report(self._slots) if leads else []

    def openers(self, save: SaveId) -> Mapping[int, Opener]:
        remote = {rank: source.open for rank, source in self._remote.get(save, {}).items()}
        return {**remote, **own_memory(self._slots, save)}

    def flush(self) -> None:
        """Gets what this node holds onto the disk, if it may."""
        if self._member.addresses:
            return  # all that the job's agents could write is in reach already
        request = pb.FlushRequest(run_key=self._member.reference.run_key, timeout=self._member.timeout / 2)
        with suppress(CheckpointError):  # the restore then passes over that save, and says so
            self._member.call("Flush", request)
