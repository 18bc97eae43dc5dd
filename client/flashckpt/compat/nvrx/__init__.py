"""The calls of `nvidia_resiliency_ext.checkpointing.async_ckpt`: all of its modules' names are here."""

from flashckpt.compat.nvrx.calls import AsyncCallsQueue, AsyncRequest
from flashckpt.compat.nvrx.writer import (
    FileSystemWriterAsync,
    init_checkpoint_metadata_cache,
    save_state_dict_async_finalize,
    save_state_dict_async_plan,
)

__all__ = [
    "AsyncCallsQueue",
    "AsyncRequest",
    "FileSystemWriterAsync",
    "init_checkpoint_metadata_cache",
    "save_state_dict_async_finalize",
    "save_state_dict_async_plan",
]
