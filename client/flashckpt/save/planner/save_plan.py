"""Everything of one save but the tensors' bytes."""

import torch

from flashckpt.save.planner import value_records
from flashckpt.save.planner.layout import Layout, round_up
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats import index
from flashckpt_proto.formats.slot import PAGE
from flashckpt_proto.rpc import agent_pb2 as pb


class SavePlan:
    def __init__(self, snapshot: Snapshot, layout: Layout, seal: pb.Seal, *, allow_pickle: bool) -> None:
        self.snapshot, self.layout, self.seal = snapshot, layout, seal
        self._values, self._table = value_records.encode(
            snapshot, layout.values_offset, allow_pickle=allow_pickle
        )
        seal.origin, seal.values_offset = layout.origin, layout.values_offset
        seal.size = layout.values_offset + len(self._values)
        self._samples: list[list[torch.Tensor]] = []
        for line in layout.lines:
            self._samples.append(line.sample(snapshot.tensors, seal.sequence))
            seal.samples[line.topic] = line.digest([])  # as long as the real one, which waits for the device
        index_size = layout.packed.size(seal, self._table)
        if index_size > index.MAX_BYTES:
            raise UnsupportedValueError(
                f"The state has too many entries: their index is over {index.MAX_BYTES} bytes."
            )
        self.needed = round_up(seal.origin + seal.size + index_size, PAGE)
        self.capacity = with_room(self.needed, len(self._values))

    def write_tail(self, slot: memoryview) -> None:
        """Finishes the seal, and writes the plain values and the index. It does not look at the state."""
        for line, sample in zip(self.layout.lines, self._samples):
            self.seal.samples[line.topic] = line.digest(sample)
        draft = self.layout.packed.draft(self.seal, self._table)
        end = self.seal.origin + self.seal.size
        slot[end - len(self._values) : end] = self._values
        slot[end : end + len(draft)] = draft


def with_room(needed: int, values: int) -> int:
    """Plain values grow a little from save to save, and a slot that grows is mapped and pinned again."""
    return round_up(needed + (256 << 10) + values // 2, PAGE)
