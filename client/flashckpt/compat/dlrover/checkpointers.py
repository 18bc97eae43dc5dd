"""The three checkpointers. They differ in what a state is; where it goes and comes from is shared."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Literal

from torch import nn
from torch.optim import Optimizer

from flashckpt import path_runs as runs
from flashckpt.checkpointer import Checkpointer
from flashckpt.compat.dlrover import paths
from flashckpt.compat.dlrover.paths import Path
from flashckpt.compat.dlrover.strategies import Strategy, retention
from flashckpt.compat.notices import if_replicas_differ, no_effect
from flashckpt.options import DISK, MEMORY, StorageType, seconds, whole_number
from flashckpt.restore.load import load
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.session.group import Group
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, UsageError
from flashckpt_proto.storage import open_folder

_EXTRA = "extra_sd"
_UNLIKE = (
    "If each rank has its own, set global_shard_num to their number. If only rank 0's state counts, pass "
    "process_group=flashckpt.LOCAL and save on that rank alone."
)


class BaseCheckpointer:
    """What DLRover's checkpointers share: where a state goes, and where it comes from."""

    def __init__(
        self,
        checkpoint_dir: Path,
        comm_backend: str,
        deletion_strategy: Strategy | None,
        process_group: runs.ProcessGroup,
        **options: Any,
    ) -> None:
        if comm_backend:
            no_effect("comm_backend", comm_backend, "no save or load uses a backend", depth=4)
        seconds("save_timeout", options["timeout"])
        self.checkpoint_dir = checkpoint_dir
        self._folder = open_folder(checkpoint_dir)
        keep_last, keep_every = retention(deletion_strategy, self._folder.location)
        self._process_group, self._options = process_group, options
        self._checkpointer = Checkpointer(
            checkpoint_dir, keep_last=keep_last, keep_every=keep_every, process_group=process_group, **options
        )
        self._group = Group(process_group, options["timeout"])
        self._unwaited: list[SaveHandle] = []
        self._others: dict[str, Checkpointer] = {}  # of the paths outside `checkpoint_dir`

    @if_replicas_differ(_UNLIKE)
    def wait_latest_checkpoint(self, timeout: float = 1800) -> None:
        """Waits for every save so far. Raises if one has failed, or after `timeout` seconds."""
        for handle in self._unwaited:
            if not handle.done():
                handle.wait(timeout)
        for checkpointer in (self._checkpointer, *self._others.values()):
            checkpointer.wait()  # raises what has failed, once

    @if_replicas_differ(_UNLIKE)
    def _save(self, step: int, state: Any, path: Path, storage: StorageType) -> None:
        self._unwaited = [handle for handle in self._unwaited if not handle.done()]
        name = None
        if path:
            paths.check_free(location := paths.folder_for(path, self._folder))
            if (name := paths.name_in(self._folder, location)) is None:
                # A run writes only inside its own folder. This one keeps a copy, for a load with no path.
                directory, elsewhere = runs.place(location)
                other = runs.get(directory, "save", self._process_group, **self._options).checkpointer
                self._others[directory] = other
                self._unwaited.append(other.save_checkpoint(step, state, storage, folder=elsewhere))
                storage = MEMORY
        self._unwaited.append(self._checkpointer.save_checkpoint(step, state, storage, folder=name))

    def _read(self, checkpointer: Checkpointer, state: Any, step: int | None, name: str | None) -> Any:
        """Returns the saved tree or the filled state, or None if nothing was ever saved."""
        if state is None:
            return checkpointer.load_checkpoint(step, folder=name) or None
        return state if checkpointer.restore(state, step, folder=name) else None

    def _resume(self, state: Any, resume_path: Path) -> Any:
        """Reads the save at `resume_path`. Raises AbsentError if no run has one there."""
        location = paths.folder_for(resume_path, self._folder)
        if (name := paths.name_in(self._folder, location)) is None:
            directory, name = catalog.split(location)
            if not catalog.is_run(directory):
                raise AbsentError(f"There is no checkpoint at {location}.")
            run = runs.get(directory, "load", self._process_group, **self._options)
            return self._read(run.checkpointer, state, None, name)
        if (step := paths.default_step(name)) is not None:
            with suppress(AbsentError):
                return self._read(self._checkpointer, state, None, name)
            return self._read(self._checkpointer, state, step, None)
        return self._read(self._checkpointer, state, None, name)

    def _load(self, state: Any, resume_path: Path, *, sharded: bool = False) -> Any:
        """Reads one of our saves, or else what DLRover has left or what was copied from elsewhere."""
        found: Path | None = resume_path
        if resume_path:
            with suppress(AbsentError):
                return self._resume(state, resume_path)
        elif (newest := self._read(self._checkpointer, state, None, None)) is not None:
            return newest
        else:
            found = paths.last_by_dlrover(self._folder, self._group.rank, self._group.size, sharded=sharded)
        return self._load_other(state, found) if found else None

    def _load_other(self, state: Any, path: Path) -> Any:
        return load(path, allow_pickle=self._options["allow_pickle"])


class DdpCheckpointer(BaseCheckpointer):
    """Saves any state dict. With one shard it is the same on all ranks; with more, each rank has its own.

    All ranks make the same calls. For saves under `if rank == 0:`, pass `process_group=flashckpt.LOCAL`.
    """

    def __init__(
        self,
        checkpoint_dir: Path,
        local_shard_num: int = 1,
        global_shard_num: int = 1,
        comm_backend: str = "",
        deletion_strategy: Strategy | None = None,
        save_timeout: float = 600,
        replica_count: int = 0,
        *,
        process_group: runs.ProcessGroup = None,
        allow_pickle: bool = False,
    ) -> None:
        local = whole_number("local_shard_num", local_shard_num, 1)
        self._sharded = max(local, whole_number("global_shard_num", global_shard_num, 1)) > 1
        replicated: Literal["auto", "all"] = "auto" if self._sharded else "all"
        super().__init__(
            checkpoint_dir,
            comm_backend,
            deletion_strategy,
            process_group,
            replicated=replicated,
            timeout=save_timeout,
            allow_pickle=allow_pickle,
            replicas=whole_number("replica_count", replica_count, 0),
        )

    def save_checkpoint(
        self, step: int, state_dict: Any, path: Path = "", storage_type: StorageType = DISK
    ) -> None:
        """Saves a state dict. `path` becomes the save's folder, by default `step-N` in `checkpoint_dir`."""
        self._save(step, state_dict, path, storage_type)

    def load_checkpoint(self, resume_path: Path = "") -> Any:
        """Returns the newest save or that of `resume_path`, as CPU tensors, or `{}` if nothing was saved."""
        tree = self._load(None, resume_path, sharded=self._sharded)
        return {} if tree is None else tree


class _FsdpCheckpointer(BaseCheckpointer):
    """Saves each rank's own pieces of the live model, and gathers nothing."""

    _optimizer_key: ClassVar[str]

    def __init__(
        self,
        checkpoint_dir: Path,
        comm_backend: str = "",
        deletion_strategy: Strategy | None = None,
        save_timeout: float = 600,
        *,
        allow_pickle: bool = False,
    ) -> None:
        super().__init__(
            checkpoint_dir,
            comm_backend,
            deletion_strategy,
            None,
            timeout=save_timeout,
            allow_pickle=allow_pickle,
        )

    def save_checkpoint(
        self,
        step: int,
        model: nn.Module,
        optimizer: Optimizer,
        extra_sd: Mapping[str, Any] | None = None,
        path: Path = "",
        storage_type: StorageType = DISK,
    ) -> None:
        """Saves the model and the optimizer. `path` becomes the save's folder, by default `step-N`."""
        if not isinstance(extra_sd, Mapping | None):
            raise UsageError(f"extra_sd must be a dict, not a {type(extra_sd).__name__}.")
        extra = {"step": whole_number("step", step, 0), **(extra_sd or {})}
        self._save(step, {"model": model, self._optimizer_key: optimizer, _EXTRA: extra}, path, storage_type)

    def load_checkpoint(
        self, model: nn.Module, optimizer: Optimizer, resume_path: Path = ""
    ) -> dict[str, Any]:
        """Fills both in place, and gives `extra_sd` with its "step". `{}` if nothing was ever saved."""
        state = self._load({"model": model, self._optimizer_key: optimizer, _EXTRA: None}, resume_path)
        return {} if state is None else dict(state[_EXTRA])

    def _load_other(self, state: Any, path: Path) -> Any:
        if os.path.isfile(path):  # DLRover's full checkpoint has the extras beside the other two
            tree = super()._load_other(None, path)
            extra = {key: tree.pop(key) for key in list(tree) if key not in state}
            del state[_EXTRA], tree
            load(path, state, allow_pickle=self._options["allow_pickle"])
            return {_EXTRA: extra}
        load(path, state, allow_pickle=self._options["allow_pickle"])
        return state


class FsdpShardCheckpointer(_FsdpCheckpointer):
    _optimizer_key = "optim"


class FsdpFullCheckpointer(_FsdpCheckpointer):
    """The same as FsdpShardCheckpointer, whose folders can be read whole on any number of ranks too."""

    _optimizer_key = "optimizer"
