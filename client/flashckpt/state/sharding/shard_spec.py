"""Describes how a tensor is sharded over ranks, in the same terms for every kind of parallelism."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from flashckpt.state.sharding.boxes import Box

Ranks = tuple[int, ...]  # in the world


@dataclass(frozen=True)
class ShardSpec:
    """A tensor's sharding as one rank sees it. For a rank outside its mesh, all but the shape is empty."""

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]  # this rank's; none is empty
    shard_ranks: Ranks  # they hold one whole copy between them
    replica_ranks: Ranks  # they hold the same boxes as this rank
    all_ranks: Ranks  # every rank that holds any of it
    dims: tuple[int | None, ...] | None = None  # of a DTensor: what each dimension of its mesh shards
    # For a framework that has chosen which replica is saved: whether each box is another rank's to save, and
    # the ranks that probably hold the same such boxes. The first of those on each node keeps them in memory.
    stored_elsewhere: tuple[bool, ...] = ()
    copy_ranks: Ranks = ()


class Sharded(NamedTuple):
    """This rank's boxes of one tensor. Adapters describe every kind of sharded tensor this way."""

    spec: ShardSpec
    dtype: torch.dtype
    parts: list[torch.Tensor]  # one for each box, in the live tensor's memory


_GROUP_RANKS: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


def group_ranks(group: Any) -> Ranks:
    """Returns a process group's ranks, as the same object each time, so that comparing them is free."""
    if group not in _GROUP_RANKS:
        _GROUP_RANKS[group] = tuple(sorted(dist.get_process_group_ranks(group)))
    return _GROUP_RANKS[group]
