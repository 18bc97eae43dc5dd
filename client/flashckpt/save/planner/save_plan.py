"""A save plan is everything of one save but the tensors' bytes."""

import torch

from flashckpt.save.planner.layout import Layout, round_up
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.planner.value_records import ValueEncoder
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats import index
from flashckpt_proto.formats.slot import PAGE
from flashckpt_proto.rpc import agent_pb2 as pb

_HEADROOM = 256 << 10


class SavePlan:
    """One save's snapshot, layout and seal, with its plain values encoded.

    It needs a slot of `needed` bytes. A new slot should get `capacity` bytes.
    """

    def __init__(self, snapshot: Snapshot, layout: Layout, seal: pb.Seal, encoder: ValueEncoder) -> None:
        self.snapshot, self.layout, self.seal = snapshot, layout, seal
        self._values, self._table = encoder.encode(snapshot, layout.values_offset)
        seal.origin, seal.values_offset = layout.origin, layout.values_offset
        seal.frozen_size, seal.frozen_in_memory = layout.frozen_size, layout.frozen_in_memory
        seal.size = layout.values_offset + len(self._values)
        self._samples: list[list[torch.Tensor]] = []
        for partitioner in layout.partitioners:
            seal.samples[partitioner.label] = partitioner.digest([])  # it is as long as the real one will be
        index_size = layout.packed.size(seal, self._table)
        if index_size > index.MAX_BYTES:
            raise UnsupportedValueError(
                f"The state has too many entries: their index is over {index.MAX_BYTES} bytes."
            )
        self.needed = round_up(seal.origin + seal.size + index_size, PAGE)
        self.capacity = with_headroom(self.needed, len(self._values))

    @torch.no_grad()
    def take_samples(self) -> None:
        """Copies the elements by which the replicas are compared. It must run before those can change."""
        tensors, sequence = self.snapshot.tensors, self.seal.sequence
        self._samples = [partitioner.sample(tensors, sequence) for partitioner in self.layout.partitioners]

    def write_tail(self, slot: memoryview) -> None:
        """Finishes the seal, and writes the plain values and the index. It does not look at the state."""
        for partitioner, sample in zip(self.layout.partitioners, self._samples, strict=True):
            self.seal.samples[partitioner.label] = partitioner.digest(sample)
        draft = self.layout.packed.draft(self.seal, self._table)
        end = self.seal.origin + self.seal.size
        slot[end - len(self._values) : end] = self._values
        slot[end : end + len(draft)] = draft


def with_headroom(needed: int, value_bytes: int) -> int:
    """Returns the size for a new slot. Plain values grow a little, and a slot that grows is mapped again."""
    return round_up(needed + _HEADROOM + value_bytes // 2, PAGE)
