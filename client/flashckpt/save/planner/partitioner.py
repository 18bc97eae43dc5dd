"""Shares out replicated bytes, and checks that they are in fact the same.

The tensors that a set of ranks all hold are laid end to end. Each node cuts that line evenly among its own
replicas, so that it can restore from its own memory. It is also cut evenly among the nodes, and each node
writes only its stretch to disk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash

from flashckpt.state.sharding.boxes import Box

_SAMPLED_TENSORS = 128
_SAMPLED_ELEMENTS = 16


@dataclass(frozen=True)
class RankTopology:
    """Where a rank is in its run."""

    rank: int
    members: Sequence[int]  # their ranks in the world
    node_of: Sequence[int]


class Replicated(NamedTuple):
    name: str
    source: int
    box: Box
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.dtype.itemsize


class Share(NamedTuple):
    source: int
    box: Box
    durable: bool


class ReplicatedPartitioner:
    """What the ranks `replicas` all hold. They are ranks of the run, in order."""

    def __init__(self, replicas: Sequence[int], items: list[Replicated], topology: RankTopology) -> None:
        self.items = sorted(items, key=lambda item: (item.name, item.box))
        self.neighbours = [
            rank for rank in replicas if topology.node_of[rank] == topology.node_of[topology.rank]
        ]
        nodes = sorted({topology.node_of[rank] for rank in replicas})
        self._memory = (self.neighbours.index(topology.rank), len(self.neighbours))
        self._disk = (nodes.index(topology.node_of[topology.rank]), len(nodes))
        shown = ", ".join(map(str, replicas if len(replicas) <= 4 else [*replicas[:2], "...", replicas[-1]]))
        self.topic = f"ranks {shown} ({xxhash.xxh32_hexdigest(repr(replicas).encode())})"
        self._description = xxhash.xxh3_64_digest(
            ascii([(i.name, i.box, i.dtype) for i in self.items]).encode()
        )

    def shares(self) -> Iterator[Share]:
        total, start = sum(item.nbytes for item in self.items), 0
        stretches = [
            total * (index + end) // count for index, count in (self._memory, self._disk) for end in (0, 1)
        ]
        for item in self.items:
            dim = item.box.first_split()
            rows = item.box.sizes[dim] if item.box.sizes else 1
            first, last, *disk = (min(max((at - start) * rows // item.nbytes, 0), rows) for at in stretches)
            low, high = (min(max(row, first), last) for row in disk)
            for begin, end, durable in ((first, low, False), (low, high, True), (high, last, False)):
                if begin < end:
                    box = item.box if end - begin == rows else item.box.narrow(dim, begin, end - begin)
                    yield Share(item.source, box, durable)
            start += item.nbytes

    def sample(self, sources: Sequence[torch.Tensor], sequence: int) -> list[torch.Tensor]:
        """A few elements of some tensors, copied on their devices. Which ones changes from save to save."""
        every = -(-len(self.items) // _SAMPLED_TENSORS) or 1
        picked: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
        for item in self.items[sequence % every :: every]:
            source = sources[item.source]
            picked.setdefault((item.dtype, source.device), []).append(_diagonal(source, sequence // every))
        return list(map(torch.cat, picked.values()))

    def digest(self, sample: list[torch.Tensor]) -> str:
        """Waits for the sample's devices."""
        digest = xxhash.xxh3_64(self._description)
        for elements in sample:
            digest.update(elements.cpu().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


def _diagonal(tensor: torch.Tensor, turn: int) -> torch.Tensor:
    """Evenly spaced elements, the same ones whatever the tensor's strides."""
    offset, step = int(tensor.storage_offset()), 0
    for size, stride in zip(tensor.shape, tensor.stride()):
        gap = size // _SAMPLED_ELEMENTS
        turn, start = divmod(turn, size - gap * (_SAMPLED_ELEMENTS - 1))
        offset += start * stride
        step += gap * stride
    return tensor.as_strided((_SAMPLED_ELEMENTS,), (step,), offset)
