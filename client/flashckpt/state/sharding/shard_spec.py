"""How a tensor is spread over ranks, in terms that no kind of parallelism owns."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from flashckpt.state.sharding.boxes import Box

Ranks = tuple[int, ...]  # in the world


@dataclass(frozen=True)
class ShardSpec:
    """A tensor's spread as one rank sees it. For a rank outside its mesh, all but the shape is empty."""

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]  # none is empty
    sharers: Ranks  # they hold one copy between them
    replicas: Ranks  # they hold the same boxes as this rank
    holders: Ranks  # all of both kinds


class Sharded(NamedTuple):
    cut: ShardSpec
    dtype: torch.dtype
    parts: list[torch.Tensor]  # one for each box, in the live tensor's memory


_GROUP_RANKS: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


def group_ranks(group: Any) -> Ranks:
    """The same object each time, so that comparing two layouts does not grow with the world."""
    if group not in _GROUP_RANKS:
        _GROUP_RANKS[group] = tuple(sorted(dist.get_process_group_ranks(group)))
    return _GROUP_RANKS[group]
