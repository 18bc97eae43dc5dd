"""Describes DeepSpeed's partitions as boxes of named parameters. Nothing here communicates."""

import math
import weakref
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from flashckpt.state.sharding.flat_ranges import Flat, Member, RankSets
from flashckpt.state.sharding.shard_spec import Sharded, group_ranks
from flashckpt.torch_private import deepspeed as private
from flashckpt.torch_private.deepspeed import Engine, Range


class Master(NamedTuple):
    """One tensor that DeepSpeed's optimizer steps in place of the module's parameters."""

    tensor: torch.Tensor
    ranges: list[Range]
    flat: Flat | None  # None if it is one whole parameter, in its shape

    def values(self) -> list[torch.Tensor] | list[Sharded]:
        """Returns its part of each range's parameter, in its own memory."""
        return self.flat.views(self.tensor) if self.flat else [self.tensor]

    def copy_from_weights(self) -> None:
        for parameter, start, length, offset in self.ranges:
            is_partitioned = private.is_partitioned(parameter)
            held = private.partition_of(parameter) if is_partitioned else parameter.reshape(-1)[start:]
            if self.flat:
                self.tensor[offset : offset + length].copy_(held[:length])
            else:
                self.tensor.copy_(parameter)


# By DeepSpeed's optimizer, which lays its masters out once, when it is made.
_LAYOUTS: "weakref.WeakKeyDictionary[Any, list[tuple[list[Range], Flat | None]]]" = (
    weakref.WeakKeyDictionary()
)


def masters_of(engine: Engine) -> list[Master]:
    if not (tensors := engine.masters()):
        return []
    if engine.wrapper not in _LAYOUTS:
        ranks = _rank_sets(engine.group, is_sharded=engine.stage > 0)
        _LAYOUTS[engine.wrapper] = [
            (ranges, _flat(tensor, ranges, ranks) if engine.is_flat else None)
            for tensor, ranges in zip(tensors, engine.ranges(), strict=True)
        ]
    return [Master(tensor, *layout) for tensor, layout in zip(tensors, _LAYOUTS[engine.wrapper], strict=True)]


def weight_boxes(parameter: Any) -> Sharded:
    """Returns this rank's boxes of a ZeRO-3 parameter, as views of its partition."""
    _, start, length, _ = private.range_of(parameter)
    member = _weight_member(
        private.shape_of(parameter), start, length, weakref.ref(parameter.ds_process_group)
    )
    return member.view(private.partition_of(parameter), 0)


@lru_cache(maxsize=4096)
def _weight_member(shape: tuple[int, ...], start: int, length: int, group: "weakref.ref[Any]") -> Member:
    return Member.of(shape, _strides(shape), start, length, 0, _rank_sets(group(), is_sharded=True))


def _flat(master: torch.Tensor, ranges: list[Range], ranks: RankSets) -> Flat:
    shapes = [private.shape_of(each.parameter) for each in ranges]
    members = [Member.of(shape, _strides(shape), *each[1:], ranks) for shape, each in zip(shapes, ranges)]
    return Flat(members, [member.offset for member in members], tuple(master.shape), original=False)


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _rank_sets(group: Any, *, is_sharded: bool) -> RankSets:
    everyone, own = group_ranks(group), (dist.get_rank(),)
    return (everyone, own, everyone) if is_sharded else (own, everyone, everyone)
