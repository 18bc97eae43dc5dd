"""A writer for one folder. Planning makes the whole save; the later calls only follow it."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from flashckpt import path_runs as runs
from flashckpt.compat.notices import if_replicas_differ, no_effect
from flashckpt.compat.nvrx import planning
from flashckpt.dcp import FlashWriter
from flashckpt.options import whole_number
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.session.group import initialized
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.storage import Folder

_AGENT_THREADS = 4
_STOCK_DATA = re.compile(r".*__[0-9]+_[0-9]+\.distcp")


class Writing(NamedTuple):
    """Stands for the function that would write the files, and returns once the agent has."""

    run: runs.OpenRun
    handle: SaveHandle

    def __call__(self, *_: object) -> None:
        self.result()

    def done(self) -> bool:
        return self.handle.done()

    @if_replicas_differ("A plain tensor that differs by rank needs a key for each rank, or to be a DTensor.")
    def result(self) -> None:
        self.handle.wait()


class CheckpointMetadataCache:
    """Stands for NVRx's cache of plans. It holds nothing, because each run caches its own layout."""


class FileSystemWriterAsync:
    """Writes one save to `path`, which may be a URL. `allow_pickle` is the Checkpointer's."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int | None = None,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        *,
        separation_hint: str | None = None,
        use_msc: bool = False,
        use_cached_data_structure: bool = False,
        use_cpu_shm_for_gpu_tensors: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        if not single_file_per_rank:
            raise UsageError("single_file_per_rank must be True: each rank's slot becomes one file.")
        if whole_number("thread_count", thread_count, 1) > _AGENT_THREADS:
            no_effect("thread_count", thread_count, f"the agent writes with up to {_AGENT_THREADS} threads")
        if not sync_files:
            no_effect("sync_files", sync_files, "a save is always synced before it is committed")
        if per_thread_copy_ahead is not None:
            no_effect("per_thread_copy_ahead", per_thread_copy_ahead, "the whole state is copied at once")
        if separation_hint is not None:
            no_effect("separation_hint", separation_hint, "each rank writes one file")
        self.checkpoint_dir = path
        self.thread_count, self.use_msc, self.overwrite = thread_count, use_msc, overwrite
        self._directory, self._name = runs.place(path)
        self._allow_pickle = allow_pickle
        self._writing: Writing | None = None

    @property
    def checkpoint_id(self) -> str:
        return os.fspath(self.checkpoint_dir)

    def get_save_function_and_args(self) -> tuple[Writing, Any, list[Any]]:
        """Returns the save function, the preload function and the save function's arguments."""
        writing = self._planned()
        return writing, list, [writing.run.group.rank, [], None]

    def _make_save(self, state_dict: dict[str, Any], group: dist.ProcessGroup | None, planner: Any) -> None:
        """Makes the whole save."""
        run = runs.get(self._directory, "save", group, allow_pickle=self._allow_pickle)
        name, step = self._name, runs.step_of(self._name)

        def prepare(digests: list[str]) -> bool:
            self._clear(run.folder.child(name))
            run.make(name)
            return len(set(digests)) == 1

        what = f"save_state_dict_async_plan({name!r})"
        alike = run.group.agree(what, lambda: planning.digest(state_dict), prepare)
        if planning.is_stock(planner):
            state = planning.replicated(state_dict, run.replicas) if alike else state_dict
            self._writing = Writing(run, run.checkpointer.save_checkpoint(step, state, folder=name))
        else:
            writer = FlashWriter(run.checkpointer, step, folder=name)
            alone = not initialized()
            dcp.save(state_dict, storage_writer=writer, planner=planner, process_group=group, no_dist=alone)
            assert writer.handle is not None
            self._writing = Writing(run, writer.handle)

    def _clear(self, folder: Folder) -> None:
        """Removes another tool's checkpoint from the folder, which the agent would refuse to touch."""
        found = StepFolder.list(folder)
        if found.has_metadata and not self.overwrite:
            raise UsageError(f"{folder.location} holds a checkpoint already, and overwrite is False.")
        if found.has_metadata and not found.files:
            warnings.warn(f"Overwriting the checkpoint in {folder.location}.", stacklevel=1)
            for name in (names.METADATA, *filter(_STOCK_DATA.fullmatch, found.others)):
                folder.remove(name)

    def _planned(self) -> Writing:
        if self._writing is None:
            raise UsageError("Pass this writer to save_state_dict_async_plan first.")
        return self._writing


def save_state_dict_async_plan(
    state_dict: dict[str, Any],
    storage_writer: FileSystemWriterAsync,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    planner: Any = None,
    enable_cache: bool = False,
    metadata_cache: object = None,
) -> tuple[FileSystemWriterAsync, None, None]:
    """Copies `state_dict` to shared memory, and starts the write. Collective. Layouts are always cached."""
    if not isinstance(storage_writer, FileSystemWriterAsync):
        raise UsageError(
            f"storage_writer must be this module's FileSystemWriterAsync, not {storage_writer!r}."
        )
    if not isinstance(state_dict, Mapping):
        raise UsageError(f"state_dict must be a dict, not a {type(state_dict).__name__}.")
    if coordinator_rank:
        no_effect("coordinator_rank", coordinator_rank, "the agents write the metadata")
    if not isinstance(metadata_cache, CheckpointMetadataCache | None):
        no_effect("metadata_cache", type(metadata_cache), "each run caches its own layout")
    storage_writer._make_save(dict(state_dict), process_group, planner)
    return storage_writer, None, None


def save_state_dict_async_finalize(
    storage_writer: FileSystemWriterAsync, global_metadata: object = None, dist_wrapper: object = None
) -> None:
    """Returns once the folder is committed, and raises if it could not be."""
    storage_writer._planned().result()


def init_checkpoint_metadata_cache(cached_global_metadata: object = None) -> None:
    """Each run caches its layout from its first save on, so there is nothing to set up."""
    if cached_global_metadata is not None:
        no_effect("cached_global_metadata", type(cached_global_metadata), "the agents make the metadata")
