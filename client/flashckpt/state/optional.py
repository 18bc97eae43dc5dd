"""Tests for classes of torch that are slow to import. A process that has not imported one has no instance."""

import sys

DTENSOR = ("torch.distributed.tensor", "DTensor")
SHARDED_TENSOR = ("torch.distributed._shard.sharded_tensor", "ShardedTensor")
COMPILED = ("torch._dynamo.eval_frame", "OptimizedModule")
CHECKPOINTED = ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
LOADER = ("torchdata.stateful_dataloader", "StatefulDataLoader")
ZERO = ("torch.distributed.optim", "ZeroRedundancyOptimizer")
FSDP = ("torch.distributed.fsdp", "FullyShardedDataParallel")


def classes(name: tuple[str, str]) -> tuple[type, ...]:
    """For `isinstance`: the class, or nothing."""
    module = sys.modules.get(name[0])
    return (getattr(module, name[1]),) if module else ()
