"""Finds a run's saves in this node's memory by reading the slots' headers.

It asks no agent and takes no lock, so a trainer may overwrite a slot at any time. The checksums then fail.
"""

from collections.abc import Collection, Mapping

from flashckpt.restore.find.parts import OpenPart, slot_openers
from flashckpt.session import restorable
from flashckpt_proto import runtime, slot_files
from flashckpt_proto.findings import Finding
from flashckpt_proto.formats.slot import Flag, Header, State
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class LiveSlots:
    """The slots of one run, as they were at the last `report`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._slots: list[pb.OfferedSlot] = []

    def report(self, run_ids: Collection[str]) -> list[restorable.SlotReport]:
        """Describes the saves that are complete, judged, and checksummed in all of this node's slots."""
        files = [
            file
            for file in slot_files.scan(runtime.shm_dir())
            if file.header.state is State.SEALED
            and (_is_ready(file.header) or not file.header.record.replica)
            if file.header.record.run.directory == self._directory and file.header.record.run.id in run_ids
        ]
        unready = {SaveId.of(file.header.record.seal) for file in files if not _is_ready(file.header)}
        self._slots = [
            pb.OfferedSlot(
                seal=file.header.record.seal,
                file=pb.SlotFile(path=str(file.path)),
                complete=True,
                finding=Finding(file.header.health or 0).message(),
            )
            for file in files
            if SaveId.of(file.header.record.seal) not in unready
        ]
        return restorable.report(self._slots)

    def openers(self, save: SaveId) -> Mapping[int, OpenPart]:
        return slot_openers(self._slots, save)


def _is_ready(header: Header) -> bool:
    has_verdict = header.health is not None or not header.record.seal.review.scan
    return Flag.HASHED in header.flags and Flag.COMPLETE in header.flags and has_verdict
