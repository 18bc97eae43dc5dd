"""The saves in this node's memory, kept unchanged while a restore reads them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from flashckpt.membership import Membership
from flashckpt.restore import catalog
from flashckpt.restore.parts import Opener, own_memory
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class Held:
    def __init__(self, member: Membership) -> None:
        self._member = member
        self._slots: list[pb.OfferedSlot] = []

    def __enter__(self) -> "Held":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(CheckpointError):  # an agent that cannot be reached holds nothing for us
            self._member.link.call("Release", self._member.reference, 0)

    def report(self) -> list[list[Any]]:
        self._slots = list(self._member.offer(hold=True).slots)
        leads = self._member.group.rank == self._member.trainer.node_ranks[0]
        return catalog.report(self._slots) if leads else []

    def openers(self, save: SaveId) -> Mapping[int, Opener]:
        return own_memory(self._slots, save)

    def flush(self) -> None:
        request = pb.FlushRequest(run_key=self._member.reference.run_key, timeout=self._member.timeout / 2)
        with suppress(CheckpointError):  # the restore then passes over that save, and says so
            self._member.call("Flush", request)
