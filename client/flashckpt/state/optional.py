"""Tests for classes of torch that are slow to import. A process that has not imported one has no instance."""

import sys

DTENSOR = ("torch.distributed.tensor", "DTensor")
SHARDED_TENSOR = ("torch.distributed._shard.sharded_tensor", "ShardedTensor")
COMPILED = ("torch._dynamo.eval_frame", "OptimizedModule")
CHECKPOINTED = ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
LOADER = ("torchdata.stateful_dataloader", "StatefulDataLoader")
ZERO = ("torch.distributed.optim", "ZeroRedundancyOptimizer")
FSDP = ("torch.distributed.fsdp", "FullyShardedDataParallel")


def classes(*names: tuple[str, str]) -> tuple[type, ...]:
    """For `isinstance`."""
    return tuple(getattr(sys.modules[module], name) for module, name in names if module in sys.modules)
