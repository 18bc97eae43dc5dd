"""DLRover's flash checkpoint classes: the names of its `ddp`, `fsdp` and `storage` modules are all here."""

from flashckpt.compat.dlrover.checkpointers import (
    DdpCheckpointer,
    FsdpFullCheckpointer,
    FsdpShardCheckpointer,
)
from flashckpt.compat.dlrover.strategies import KeepLatestStepStrategy, KeepStepIntervalStrategy
from flashckpt.options import StorageType

__all__ = [
    "DdpCheckpointer",
    "FsdpFullCheckpointer",
    "FsdpShardCheckpointer",
    "KeepLatestStepStrategy",
    "KeepStepIntervalStrategy",
    "StorageType",
]
