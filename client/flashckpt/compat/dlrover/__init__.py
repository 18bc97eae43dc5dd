"""DLRover's flash checkpoint classes: the names of its `ddp`, `fsdp`, `deepspeed` and `storage` modules."""

from flashckpt.compat.dlrover.checkpointers import (
    DdpCheckpointer,
    FsdpFullCheckpointer,
    FsdpShardCheckpointer,
)
from flashckpt.compat.dlrover.deepspeed import DeepSpeedCheckpointer
from flashckpt.compat.dlrover.strategies import KeepLatestStepStrategy, KeepStepIntervalStrategy
from flashckpt.options import StorageType

__all__ = [
    "DdpCheckpointer",
    "DeepSpeedCheckpointer",
    "FsdpFullCheckpointer",
    "FsdpShardCheckpointer",
    "KeepLatestStepStrategy",
    "KeepStepIntervalStrategy",
    "StorageType",
]
