"""The classes of Megatron-Core's sharded state dicts, and what its global state says of the ranks."""

import sys
from typing import Any

import torch.distributed as dist

from flashckpt.torch_private.checks import LazyClass

SUPPORTED = "Megatron-Core 0.19"
SHARDED_TENSOR, SHARDED_OBJECT, FACTORY, NONPERSISTENT = (
    LazyClass("megatron.core.dist_checkpointing.mapping", name, works_with=SUPPORTED)
    for name in ("ShardedTensor", "ShardedObject", "ShardedTensorFactory", "LocalNonpersistentObject")
)


def sharded_classes() -> tuple[type, ...]:
    """Returns all four classes, or none if Megatron has not been imported."""
    return sum((kind.if_imported() for kind in (SHARDED_TENSOR, SHARDED_OBJECT, FACTORY, NONPERSISTENT)), ())


def is_main_replica(shard: Any) -> bool:
    return not (any(shard.replica_id) if isinstance(shard.replica_id, tuple) else shard.replica_id)


class Topology:
    """This rank and the world, as tuples that stay the same objects from save to save."""

    _last: "Topology | None" = None

    def __init__(self, rank: int, world_size: int, groups: tuple[Any, Any]) -> None:
        self._identity = (rank, world_size, *map(id, groups))
        self.own, self.everyone = (rank,), tuple(range(world_size))
        self._dense, self._expert = (
            tuple(sorted(dist.get_process_group_ranks(group))) if group else () for group in groups
        )

    @classmethod
    def current(cls) -> "Topology":
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        state, groups = sys.modules.get("megatron.core.parallel_state"), (None, None)
        if state and state.is_initialized():
            groups = (state.get_data_parallel_group(True), state.get_expert_data_parallel_group(False))
        if cls._last is None or cls._last._identity != (rank, world_size, *map(id, groups)):
            cls._last = cls(rank, world_size, groups)
        return cls._last

    def likely_replicas(self, key: str) -> tuple[int, ...]:
        """Returns the ranks that probably hold the same shards of a key. A wrong guess costs only speed."""
        return self._expert if ".experts." in key else self._dense
