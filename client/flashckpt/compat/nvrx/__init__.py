"""The calls of `nvidia_resiliency_ext.checkpointing.async_ckpt`: all of its modules' names are here."""

from flashckpt.compat.nvrx.calls import AsyncCallsQueue, AsyncRequest
from flashckpt.compat.nvrx.modules import CachedMetadataFileSystemReader, get_write_results_queue, install
from flashckpt.compat.nvrx.writer import (
    CheckpointMetadataCache,
    FileSystemWriterAsync,
    init_checkpoint_metadata_cache,
    save_state_dict_async_finalize,
    save_state_dict_async_plan,
)

_results_queue = None  # Megatron imports this name, and resets it

__all__ = [
    "AsyncCallsQueue",
    "AsyncRequest",
    "CachedMetadataFileSystemReader",
    "CheckpointMetadataCache",
    "FileSystemWriterAsync",
    "get_write_results_queue",
    "init_checkpoint_metadata_cache",
    "install",
    "save_state_dict_async_finalize",
    "save_state_dict_async_plan",
]
