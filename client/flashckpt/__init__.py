"""Checkpoints for PyTorch training at the speed of a memory copy.

Names load on first use, so that the command line starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from flashckpt.liveness import heartbeat
from flashckpt.options import DISK, LOCAL, MEMORY, StorageType
from flashckpt_proto.errors import (
    AbsentError,
    CheckpointError,
    CheckpointWarning,
    DamagedError,
    DeadlineError,
    MismatchError,
    NoSpaceError,
    NotReplicatedError,
    OutdatedAgentError,
    PeerError,
    SlotLostError,
    UnavailableError,
    UnsupportedValueError,
    UsageError,
)

if TYPE_CHECKING:
    from flashckpt.checkpointer import Checkpointer
    from flashckpt.restore.follow import follow
    from flashckpt.restore.load import load
    from flashckpt.restore.records import LatestSave, Restored
    from flashckpt.save.completion.handle import SaveHandle
    from flashckpt.state.rng import RngState

__all__ = [
    "DISK",
    "LOCAL",
    "MEMORY",
    "AbsentError",
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "DamagedError",
    "DeadlineError",
    "LatestSave",
    "MismatchError",
    "NoSpaceError",
    "NotReplicatedError",
    "OutdatedAgentError",
    "PeerError",
    "Restored",
    "RngState",
    "SaveHandle",
    "SlotLostError",
    "StorageType",
    "UnavailableError",
    "UnsupportedValueError",
    "UsageError",
    "follow",
    "heartbeat",
    "load",
]

_HOMES = {
    "Checkpointer": "checkpointer",
    "LatestSave": "restore.records",
    "Restored": "restore.records",
    "RngState": "state.rng",
    "SaveHandle": "save.completion.handle",
    "follow": "restore.follow",
    "load": "restore.load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flashckpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flashckpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
