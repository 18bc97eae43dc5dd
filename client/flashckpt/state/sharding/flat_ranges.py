"""Describes a range of a flat tensor as boxes of the parameters that were laid end to end in it.

FSDP1 and DeepSpeed both flatten parameters, and give each rank one range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from flashckpt.state.sharding.boxes import Box, flat_boxes
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, ShardSpec

RankSets = tuple[Ranks, Ranks, Ranks]  # a ShardSpec's `shard_ranks`, `replica_ranks` and `all_ranks`


@dataclass(frozen=True, eq=False)
class Member:
    """One of the parameters in a flat parameter, and this rank's range of it."""

    spec: ShardSpec
    strides: tuple[int, ...]
    starts: tuple[int, ...]  # of each box, in the range
    offset: int  # of the range, in the rank's flat shard
    count: int  # of the range's elements

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        strides: tuple[int, ...],
        start: int,
        count: int,
        offset: int,
        ranks: RankSets,
    ) -> "Member":
        """Returns the member of which this rank has `count` elements, from its element `start` on."""
        boxes = _boxes(shape, strides, start, start + count)
        starts = tuple(sum(map(int.__mul__, box.offsets, strides)) - start for box in boxes)
        return cls(ShardSpec(tuple(shape), boxes, *ranks), strides, starts, offset, count)

    def view(self, tensor: torch.Tensor, offset: int) -> Sharded:
        """Returns the boxes of the range as views of `tensor`, in which the range starts at `offset`."""
        if tensor.ndim != 1:  # NO_SHARD leaves parameters their shapes
            return Sharded(self.spec, tensor.dtype, [tensor.detach()] if self.count else [])
        step = tensor.stride(0)
        strides = self.strides if step == 1 else [stride * step for stride in self.strides]
        base = int(tensor.storage_offset()) + offset * step
        boxes = zip(self.spec.boxes, self.starts)
        parts = [tensor.as_strided(box.sizes, strides, base + start * step) for box, start in boxes]
        return Sharded(self.spec, tensor.dtype, parts)


class Flat(NamedTuple):
    """What an optimizer's parameter stands for: one member with `use_orig_params`, else all of a unit's."""

    members: Sequence[Member]
    offsets: Sequence[int]  # of their ranges, in the parameter and in state of its shape
    shape: tuple[int, ...]  # of the parameter on this rank
    original: bool  # `use_orig_params` is on

    def views(self, tensor: torch.Tensor) -> list[Sharded]:
        """Returns each member's boxes in a tensor that is laid out like the parameter."""
        return [member.view(tensor, offset) for member, offset in zip(self.members, self.offsets)]


def _boxes(shape: Sequence[int], strides: Sequence[int], start: int, end: int) -> tuple[Box, ...]:
    """Returns the boxes of a range. A channels-last parameter is flattened in the order of its memory."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    back = [order.index(dim) for dim in range(len(shape))]
    boxes = flat_boxes(tuple(shape[dim] for dim in order), start, end)
    return tuple(Box(*(tuple(values[at] for at in back) for values in box)) for box in boxes)
