"""Provides `save` and `load` in place of those of `megatron.core.dist_checkpointing`.

Each call names one save's folder, as Megatron's do. The folder above it is the run, which stays open.
"""

import os
import tempfile
import time
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor, validation
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncRequest

from flashckpt import options, path_runs
from flashckpt.adapters.interfaces import SavedValue
from flashckpt.adapters.megatron import MegatronState
from flashckpt.integrations.save_folders import AnyPath
from flashckpt.integrations.stock_saves import StockSaves
from flashckpt.integrations.user_errors import checked_options, warn
from flashckpt.options import DISK, StorageType
from flashckpt.restore.load import load as load_without_agent
from flashckpt.restore.records import Request, Restored
from flashckpt.restore.restorer import Restorer
from flashckpt.session.group import initialized
from flashckpt.torch_private.megatron import sharded_classes
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, MismatchError, UsageError, some_of
from flashckpt_proto.formats.names import MEGATRON_COMMON_KEY
from flashckpt_proto.storage import open_folder

__all__ = [
    "check_is_distributed_checkpoint",
    "close",
    "configure",
    "last_restored",
    "latest",
    "load",
    "load_common_state_dict",
    "load_content_metadata",
    "save",
    "wait",
]

_CONTENT_METADATA = "content_metadata"
_LEGACY_COMMON_FILE = "common.pt"  # where earlier versions of Megatron kept the plain values
_options: dict[str, Any] = {}
_restored: list[Restored] = []
_runs: dict[str, path_runs.OpenRun] = {}  # those that these calls have opened, by folder
_stock_saves: dict[str, StockSaves] = {}  # of each of those


def __getattr__(name: str) -> Any:
    """Gives Megatron's own for the names that are not replaced here, such as `ShardedObject`."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(dist_checkpointing, name)


def configure(**checkpointer_options: Any) -> None:
    """Sets the keywords of `flashckpt.Checkpointer`, such as `keep_last`, for all later calls."""
    checked = checked_options(checkpointer_options)
    _options.clear()
    _options.update(checked)


def save(
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: AnyPath,
    sharded_strategy: object = None,
    validate_access_integrity: bool = True,
    async_sharded_save: bool = False,
    preprocess_common_before_consistancy_check: Callable[[Any], Any] | None = None,
    content_metadata: dict[str, Any] | None = None,
    async_strategy: str | None = None,
    verify_integrity: bool = False,
    *,
    storage: StorageType = DISK,
) -> Any:
    """Copies the state to shared memory, and returns. A DISK save is then written to `checkpoint_dir`.

    With `async_sharded_save` it returns an `AsyncRequest`, which ends with the save. The sharding is
    validated at a run's first save only, because that is collective. The other arguments of Megatron have no
    use here.
    """
    storage = options.storage_type(storage)
    directory, name = _place(checkpoint_dir)
    is_first = not (directory in _runs and _runs[directory].has_saved)
    if is_first and validate_access_integrity and initialized():
        _validate_sharding(sharded_state_dict)
    run, state = _open(directory, "save"), dict(sharded_state_dict)
    if content_metadata is not None:
        state[_CONTENT_METADATA] = {
            k: v for k, v in content_metadata.items() if not isinstance(v, dist.ProcessGroup)
        }
    _stock_saves[directory].make_way(name)
    if storage is DISK:
        run.make(name)
    iteration = state.get("iteration")
    step = path_runs.step_of(name, iteration if type(iteration) is int and iteration >= 0 else None)
    handle = run.checkpointer.save_checkpoint(step, _StockState(state), storage, folder=name)
    if not async_sharded_save:
        return None
    if storage is not DISK:
        return AsyncRequest(None, (), [handle.wait])
    # Megatron's queue polls only a process. So one waits for a file to go, which the save's end removes.
    descriptor, flag = tempfile.mkstemp(prefix="flashckpt-saving-")
    os.close(descriptor)
    handle.add_done_callback(lambda _: os.remove(flag))
    return AsyncRequest(_wait_until_gone, (flag,), [handle.wait])


def load(
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: AnyPath,
    sharded_strategy: object = None,
    validate_access_integrity: bool = True,
    strict: Any = "assume_ok_unexpected",
    verify_integrity: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """Returns the loaded state, as Megatron's `load` does, from memory if it is there. Collective.

    `checkpoint_dir` is a save's folder, which Megatron itself may have written, or a run's for its newest.
    """
    if process_group is not None and dist.get_world_size(process_group) < dist.get_world_size():
        raise UsageError(
            "All ranks take part in `load`. For some of them, call Megatron's own on the folder."
        )
    handling = validation.parse_strict_flag(strict).value
    action, _, scope = handling.partition("_")
    state = _StockState(_sharded_part(sharded_state_dict))
    if scope == "all" and action != "ignore":
        state.asked_for = _keys_of_all_ranks(state, process_group)
    try:
        restored = _restore(state, checkpoint_dir, strict=action in ("assume", "raise"))
    except MismatchError as error:
        raise MismatchError(str(error).replace("strict=False", 'strict="log_all"')) from None
    # Megatron calls a key missing if only the checkpoint has it, and unexpected if only the state does.
    missing, unexpected = (
        {key.partition("/")[0] for key in keys} for keys in (restored.unexpected, restored.missing)
    )
    if action == "log" and (missing or unexpected):
        warn(f"{checkpoint_dir} and the state differ in {some_of(sorted(missing | unexpected))}.")
    return (state.value, missing, unexpected) if action == "return" else state.value


def load_common_state_dict(checkpoint_dir: AnyPath) -> dict[str, Any]:
    """Returns a save's plain values. Unlike Megatron's, it is collective."""
    common: dict[str, Any] = load({}, checkpoint_dir)
    return common


def load_content_metadata(
    checkpoint_dir: AnyPath | None = None, *, preloaded_state_dict: dict[str, Any] | None = None
) -> Any:
    """Returns the `content_metadata` that `save` was given."""
    if preloaded_state_dict is None:
        preloaded_state_dict = load_common_state_dict(checkpoint_dir or "")
    return preloaded_state_dict.get(_CONTENT_METADATA)


def check_is_distributed_checkpoint(checkpoint_dir: AnyPath) -> bool:
    """Returns what Megatron's does, and True for a save of an open run that is only in memory."""
    if dist_checkpointing.check_is_distributed_checkpoint(os.fspath(checkpoint_dir)):
        return True
    directory, name = catalog.split_by_name(checkpoint_dir)
    return directory in _runs and _runs[directory].checkpointer.internals.has_save(name)


def latest(directory: AnyPath) -> str | None:
    """Returns the folder of the newest save below `directory`, or None if there is none. Collective.

    That of a MEMORY save does not exist, and `load` takes it all the same.
    """
    run = _open(open_folder(directory).location, "load")
    stock = _stock_saves[run.folder.location] = StockSaves(run.checkpointer)
    if stock.newest_above(-1):  # so it is no fresh start, of which `latest` would warn
        newest = run.checkpointer.internals.with_restorer(Request(template=False), Restorer.latest)
    else:
        newest = run.checkpointer.latest()
    name = stock.newest_above(newest.step if newest else -1) or (newest and newest.folder)
    return run.folder.path(name) if name else None


def last_restored() -> Restored | None:
    """Returns the step and the source of what `load` has read last."""
    return _restored[-1] if _restored else None


def wait() -> None:
    """Waits until the DISK saves are committed, and raises if a save has failed."""
    for run in _runs.values():
        run.checkpointer.wait()


def close() -> None:
    """Puts the newest save on disk, and frees the memory."""
    _stock_saves.clear()
    while _runs:
        path_runs.close(_runs.popitem()[1])


class _StockState(MegatronState):
    """A state whose plain tensors are saved as Megatron would, and whose unknown keys are its to judge."""

    asked_for: Collection[str] | None = None  # by any rank, if a key that none asks for is to be reported
    folder = ""
    casts = True

    @classmethod
    def handles(cls, value: Any) -> bool:
        return False

    def is_saved_apart(self, value: Any) -> bool:
        return not isinstance(value, torch.Tensor) and super().is_saved_apart(value)

    def ignored_keys(self, unwanted: Collection[str]) -> list[str]:
        return [key for key in unwanted if self.asked_for is None or key in self.asked_for]

    def report_unsaved(self, absent: SavedValue) -> None:
        pass

    def saved_common(self, saved: SavedValue) -> Any:
        if (
            MEGATRON_COMMON_KEY in saved.children()
            or _LEGACY_COMMON_FILE not in open_folder(self.folder).list()
        ):
            return super().saved_common(saved)
        return load_without_agent(f"{self.folder}/{_LEGACY_COMMON_FILE}", allow_pickle=_allows_pickle())


def _open(directory: str, purpose: Any) -> path_runs.OpenRun:
    run = path_runs.get(directory, purpose, **_options)
    if _runs.get(directory) is not run:
        _runs[directory], _stock_saves[directory] = run, StockSaves(run.checkpointer)
    return run


def _wait_until_gone(path: str) -> None:
    parent = os.getppid()
    while os.path.exists(path) and os.getppid() == parent:
        time.sleep(0.01)


def _place(path: AnyPath) -> catalog.SavePath:
    """Returns a save's run and its name there. The next save of an open run asks the storage nothing."""
    save = catalog.split_by_name(path)
    return save if catalog.is_numbered(save.name) and save.run in _runs else path_runs.place(path)


def _restore(state: _StockState, path: AnyPath, *, strict: bool) -> Restored:
    state.folder = location = open_folder(path).location
    directory, name = (location, None) if catalog.is_run(location) else catalog.split(location)
    if name is None and _open(directory, "load") and _stock_saves[directory].newest_above(-1):
        state.folder = latest(directory) or location
        name = state.folder.removeprefix(f"{directory}/")
    if catalog.is_run(directory):
        restored = _open(directory, "load").checkpointer.restore(state, strict=strict, folder=name)
    else:  # to open the folder above would make it a run
        restored = load_without_agent(location, state, strict=strict, allow_pickle=_allows_pickle())
    if restored is None:
        raise AbsentError(f"{location} has no save. `latest` tells that beforehand.")
    _restored[:] = [restored]
    return restored


def _allows_pickle() -> bool:
    return bool(_options.get("allow_pickle"))


def _sharded_part(value: Any) -> Any:
    """Returns new containers with the sharded values. A list stays whole, so that its positions do."""
    if isinstance(value, list):
        return list(map(_sharded_part, value))
    if not isinstance(value, dict):
        return value
    classes = sharded_classes()
    return {
        key: _sharded_part(item)
        for key, item in value.items()
        if any(isinstance(leaf, classes) for leaf in nested_values([item]))
    }


def _keys_of_all_ranks(state: _StockState, group: dist.ProcessGroup | None) -> set[str]:
    keys: list[Any] = [state.keys()] * (dist.get_world_size(group) if initialized() else 1)
    if initialized():
        dist.all_gather_object(keys, keys[0], group)
    return set().union(*keys)


def _validate_sharding(sharded_state_dict: dict[str, Any]) -> None:
    """Has Megatron check that the ranks' shards cover each tensor exactly once. Collective."""
    built = load_preprocess(sharded_state_dict)[0]
    found = [value for value in nested_values(built) if isinstance(value, ShardedTensor)]
    validation.validate_sharding_integrity(validation.determine_global_metadata(found)[1])
