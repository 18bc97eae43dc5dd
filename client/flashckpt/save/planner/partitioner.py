"""Shares replicated bytes out among their ranks, and checks that they are in fact the same.

The tensors that a set of ranks all hold are laid end to end. Each node cuts those bytes evenly among its own
replicas, so that it can restore from its own memory. They are also cut evenly among the nodes, and each node
writes only its range to disk.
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
    members: Sequence[int]  # the world's rank of each of the run's
    node_of: Sequence[int]  # by rank


class ReplicatedBox(NamedTuple):
    """A box of a tensor that several ranks hold alike."""

    name: str
    tensor_index: int
    box: Box
    dtype: torch.dtype
    is_frozen: bool

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.dtype.itemsize


class Share(NamedTuple):
    """A box that this rank copies into its slot."""

    tensor_index: int
    box: Box
    durable: bool  # this rank also writes it to disk; otherwise a rank of another node does


class ReplicatedPartitioner:
    """Divides the boxes that the ranks `replicas` all hold. Those are ranks of the run, in order."""

    def __init__(self, replicas: Sequence[int], boxes: list[ReplicatedBox], topology: RankTopology) -> None:
        self.boxes = sorted(boxes, key=lambda item: (item.name, item.box))
        node = topology.node_of[topology.rank]
        self.node_replicas = [rank for rank in replicas if topology.node_of[rank] == node]
        nodes = sorted({topology.node_of[rank] for rank in replicas})
        self._memory_part = (self.node_replicas.index(topology.rank), len(self.node_replicas))  # n of so many
        self._disk_part = (nodes.index(node), len(nodes))
        shown = ", ".join(map(str, replicas if len(replicas) <= 4 else [*replicas[:2], "...", replicas[-1]]))
        self.label = f"ranks {shown} ({xxhash.xxh32_hexdigest(repr(replicas).encode())})"  # in the seal
        self._description = xxhash.xxh3_64_digest(
            ascii([(item.name, item.box, item.dtype, item.is_frozen) for item in self.boxes]).encode()
        )

    def shares(self) -> Iterator[Share]:
        """Yields this rank's shares. Frozen weights are cut apart, so theirs stay when the rest grows."""
        for is_frozen in (True, False):
            yield from self._shares_of([item for item in self.boxes if item.is_frozen == is_frozen])

    def _shares_of(self, boxes: list[ReplicatedBox]) -> Iterator[Share]:
        """Yields this rank's range of the bytes in whole rows, cut at the ends of its node's disk range."""
        total, start = sum(item.nbytes for item in boxes), 0
        borders = [
            total * (number + end) // count
            for number, count in (self._memory_part, self._disk_part)
            for end in (0, 1)
        ]
        for item in boxes:
            dim = item.box.first_split()
            rows = item.box.sizes[dim] if item.box.sizes else 1
            first, last, *disk = (min(max((at - start) * rows // item.nbytes, 0), rows) for at in borders)
            low, high = (min(max(row, first), last) for row in disk)
            for begin, end, durable in ((first, low, False), (low, high, True), (high, last, False)):
                if begin < end:
                    box = item.box if end - begin == rows else item.box.narrow(dim, begin, end - begin)
                    yield Share(item.tensor_index, box, durable)
            start += item.nbytes

    def sample(self, tensors: Sequence[torch.Tensor], sequence: int) -> list[torch.Tensor]:
        """Copies a few elements of some tensors, on their devices. Which ones changes from save to save."""
        every = -(-len(self.boxes) // _SAMPLED_TENSORS) or 1
        picked: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
        for item in self.boxes[sequence % every :: every]:
            tensor = tensors[item.tensor_index]
            picked.setdefault((item.dtype, tensor.device), []).append(_diagonal(tensor, sequence // every))
        return list(map(torch.cat, picked.values()))

    def digest(self, sample: list[torch.Tensor]) -> str:
        """Returns the hash of a sample, which must be equal on all replicas. It waits for the devices."""
        digest = xxhash.xxh3_64(self._description)
        for elements in sample:
            digest.update(elements.cpu().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


def _diagonal(tensor: torch.Tensor, turn: int) -> torch.Tensor:
    """Returns evenly spaced elements: others at each `turn`, and the same ones whatever the strides."""
    offset, step = int(tensor.storage_offset()), 0
    for size, stride in zip(tensor.shape, tensor.stride()):
        gap = size // _SAMPLED_ELEMENTS
        turn, start = divmod(turn, size - gap * (_SAMPLED_ELEMENTS - 1))
        offset += start * stride
        step += gap * stride
    return tensor.as_strided((_SAMPLED_ELEMENTS,), (step,), offset)
