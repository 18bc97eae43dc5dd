"""The adapter for `ShardedTensor`, which FSDP1's sharded state dicts and TorchRec use."""

from typing import Any

import torch.distributed as dist

from flashckpt.adapters.base import TensorAdapter
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Sharded, ShardSpec, group_ranks
from flashckpt.torch_private.distributed import SHARDED_TENSOR, sharded_tensor_group


class ShardedTensorAdapter(TensorAdapter):
    """Describes a ShardedTensor as its local shards. It does not communicate."""

    @classmethod
    def handles(cls, value: Any) -> bool:
        return isinstance(value, SHARDED_TENSOR.if_imported())

    def read(self) -> Sharded:
        shards = [shard for shard in self.value.local_shards() if shard.tensor.numel()]
        boxes = tuple(Box(tuple(s.metadata.shard_offsets), tuple(s.metadata.shard_sizes)) for s in shards)
        for shard, box in zip(shards, boxes):
            if shard.tensor.shape != box.sizes:
                raise ValueError(f"its shard of sizes {box.sizes} holds {tuple(shard.tensor.shape)}")
        ranks = group_ranks(sharded_tensor_group(self.value))
        spec = ShardSpec(tuple(self.value.size()), boxes, ranks, (dist.get_rank(),), ranks)
        return Sharded(spec, self.value.dtype, [shard.tensor for shard in shards])
