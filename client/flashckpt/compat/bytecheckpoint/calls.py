"""`save` and `load`. Each folder's run opens at its first call, and stays open until the script ends."""

import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from flashckpt import path_runs as runs
from flashckpt.options import whole_number
from flashckpt.restore.load import load as load_folder
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, UsageError
from flashckpt_proto.storage import Folder, open_folder

TRACKER = "latest_checkpointed_iteration.txt"
_MODEL, _OPTIMIZER, _EXTRA = _PARTS = ("model", "optimizer", "extra_state")
_FRAMEWORKS = ("ddp", "fsdp", "fsdp2")


def save(
    ckpt_path: str | os.PathLike[str],
    checkpoint_state: Mapping[str, Any],
    framework: str,
    fast_saving: bool = False,
    global_steps: int | None = None,
    callback: Callable[[], object] | None = None,
    role: str | None = None,
    ignore_append_global_steps_to_folder: bool | None = False,
    *,
    save_decomposed_model_optimizer: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Saves to `ckpt_path/global_step_N`, or with no step to `ckpt_path` itself. All ranks call it.

    With `fast_saving` it returns after the copy to memory. Once the folder is committed, rank 0 writes the
    step to the tracker file in `ckpt_path` and calls `callback`. FSDP is always saved in its local pieces.
    """
    state, root = _parts(checkpoint_state, framework), open_folder(ckpt_path)
    step = None if global_steps is None else whole_number("global_steps", global_steps, 0)
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function, not {callback!r}.")
    if step is None or ignore_append_global_steps_to_folder:
        directory, name = runs.place(ckpt_path)
    else:
        directory, name = root.location, f"global_step_{step}"
    run = runs.get(directory, "save", allow_pickle=allow_pickle)
    _check_role(run, name, step, role)
    run.make(name)
    handle = run.checkpointer.save_checkpoint(runs.step_of(name, step), state, folder=name)

    def announce() -> None:
        if run.group.rank == 0 and not handle.error:
            _announce(root, step, callback)

    if fast_saving:
        handle.add_done_callback(lambda _: announce())
    else:
        run.checkpointer.wait()
        run.group.agree("save()", announce)  # so that every rank can read the tracker next


def load(
    ckpt_path: str | os.PathLike[str],
    checkpoint_state: dict[str, Any],
    framework: str,
    fast_loading: bool = False,
    strict: bool = True,
    role: str | None = None,
    *,
    load_decomposed_model_optimizer: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Fills the model and the optimizer from one step's folder, and sets `extra_state`. All ranks call it.

    It reads from memory if that save is still there, and always with several threads.
    """
    state = _parts(checkpoint_state, framework)
    if _EXTRA in state:
        state[_EXTRA] = None  # takes whatever was saved
    folder = open_folder(ckpt_path)
    if TRACKER in (listed := folder.list()) and any(name.startswith("global_step_") for name in listed):
        raise UsageError(
            f"{folder.location} holds several steps. Name the global_step_N that {TRACKER} tells."
        )
    if not _restore(folder, state, strict, allow_pickle):
        load_folder(folder.location, state, strict=strict, allow_pickle=allow_pickle)
    if state.get(_EXTRA) is not None:
        checkpoint_state[_EXTRA] = _filled(checkpoint_state[_EXTRA], state[_EXTRA])


class _Checkpointer:
    """The base of ByteCheckpoint's three classes, which differ only in their `framework`."""

    _framework: ClassVar[str]

    @classmethod
    def save(cls, ckpt_path: str, checkpoint_state: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        save(ckpt_path, checkpoint_state, cls._framework, *args, **kwargs)

    @classmethod
    def load(cls, ckpt_path: str, checkpoint_state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        load(ckpt_path, checkpoint_state, cls._framework, *args, **kwargs)


class DDPCheckpointer(_Checkpointer):
    _framework = "ddp"


class FSDPCheckpointer(_Checkpointer):
    _framework = "fsdp"


class FSDP2Checkpointer(_Checkpointer):
    _framework = "fsdp2"


def _parts(checkpoint_state: Mapping[str, Any], framework: str) -> dict[str, Any]:
    """Checks the framework and the state, and returns the state's parts.

    The model shows how it is sharded.
    """
    if framework not in _FRAMEWORKS:
        raise UsageError(f'framework must be "ddp", "fsdp" or "fsdp2", not {framework!r}.')
    if not isinstance(checkpoint_state, Mapping) or checkpoint_state.get(_MODEL) is None:
        raise UsageError('checkpoint_state must be a dict that has a "model".')
    if unknown := [key for key in checkpoint_state if key not in _PARTS]:
        raise UsageError(f'checkpoint_state has {unknown[0]!r}. Put that into "extra_state".')
    return {key: value for key, value in checkpoint_state.items() if value is not None}


def _check_role(run: runs.OpenRun, name: str, step: int | None, role: str | None) -> None:
    """Refuses a second role at one step.

    A role is not in the folder's name, so it would replace the first.
    """
    earlier = run.roles.setdefault((name, step), role or "")
    if earlier != (role or ""):
        raise UsageError(
            f"{run.folder.path(name)} was saved for the role {earlier!r}, and {role!r} would replace "
            "that. Give each role its own ckpt_path."
        )


def _announce(root: Folder, step: int | None, callback: Callable[[], object] | None) -> None:
    if step is not None:
        root.publish(TRACKER, [str(step).encode()])
    if callback:
        callback()


def _restore(folder: Folder, state: dict[str, Any], strict: bool, allow_pickle: bool) -> bool:
    """Restores from a run. Returns False for a folder that was copied here, or that ByteCheckpoint wrote."""
    directory, name = catalog.split(folder.location)
    if not catalog.is_run(directory):
        return False
    try:
        run = runs.get(directory, "load", allow_pickle=allow_pickle)
        run.checkpointer.restore(state, strict=strict, folder=name)
    except AbsentError:
        return False
    return True


def _filled(given: Any, saved: Any) -> Any:
    """Returns the saved extra state. An empty dict is filled in place, and objects load themselves."""
    if not (isinstance(given, dict) and isinstance(saved, dict)):
        return saved
    if not given:
        given.update(saved)
        return given
    for key, value in given.items():
        if key in saved and hasattr(value, "load_state_dict"):
            value.load_state_dict(saved[key])
            saved[key] = value
    return saved
