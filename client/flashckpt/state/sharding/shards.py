"""Which boxes of a DTensor or a ShardedTensor this rank holds. Nothing here communicates."""

from typing import Any

import torch.distributed as dist

from flashckpt.state import optional
from flashckpt.state.sharding import dtensors
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Sharded, ShardSpec, group_ranks


def sharded(value: Any) -> Sharded | None:
    """None for anything but a sharded tensor. Raises ValueError for one that cannot be placed."""
    if isinstance(value, Sharded):
        return value
    if isinstance(value, optional.classes(optional.DTENSOR)):
        return dtensors.sharded(value)
    if isinstance(value, optional.classes(optional.SHARDED_TENSOR)):
        return _sharded_tensor(value)
    return None


def _sharded_tensor(tensor: Any) -> Sharded:
    shards = [shard for shard in tensor.local_shards() if shard.tensor.numel()]
    boxes = tuple(Box(tuple(s.metadata.shard_offsets), tuple(s.metadata.shard_sizes)) for s in shards)
    for shard, box in zip(shards, boxes):
        if shard.tensor.shape != box.sizes:
            raise ValueError(f"its shard of sizes {box.sizes} holds {tuple(shard.tensor.shape)}")
    ranks = group_ranks(tensor._process_group)
    cut = ShardSpec(tuple(tensor.size()), boxes, ranks, (dist.get_rank(),), ranks)
    return Sharded(cut, tensor.dtype, [shard.tensor for shard in shards])
