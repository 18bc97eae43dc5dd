"""What the frameworks' layers have in common: their options, their warnings, and resuming from a folder."""

import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

from flashckpt.checkpointer import Checkpointer
from flashckpt.restore.restorer import Restored
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, CheckpointWarning, UsageError
from flashckpt_proto.storage import open_folder

Path = str | os.PathLike[str]


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Checkpointer's keywords. A wrong one should not wait for the first save to show."""
    known = list(inspect.signature(Checkpointer).parameters)[1:]
    if unknown := [name for name in options or {} if name not in known]:
        raise UsageError(f"Checkpointer has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
    return dict(options or {})


def restore(checkpointer: Checkpointer, state: Any, name: str | None, strict: bool = True) -> Restored | None:
    """The save in the folder `name`, or the newest. None if there is no such save.

    Scripts resume from the last folder that they find, which a crash may have left without a save.
    """
    try:
        return checkpointer.restore(state, strict=strict, folder=name)
    except AbsentError:
        path, step = f"{checkpointer.directory}/{name}", catalog.step_in(name or "")
    if step is None or not os.path.isdir(path) or os.listdir(path):
        return None
    newest = checkpointer.restore({})
    if newest is None or newest.step >= step:
        return None
    warn(f"The save into {path} was never complete. Resuming from {newest.folder}, the one before it.")
    return checkpointer.restore(state, strict=strict)


def check_pickle_allowed(writer: str, folder: Path, options: Mapping[str, Any]) -> None:
    if not options.get("allow_pickle"):
        raise UsageError(
            f"{writer} wrote {folder} with pickle, and reading that runs code. If you trust it, pass "
            'checkpointer_options={"allow_pickle": True}.'
        )


def make_folder(path: str) -> None:
    """Scripts and callbacks put files of their own into a save's folder as soon as the call returns."""
    open_folder(path).make(parents=True)


def leave(checkpointer: Checkpointer) -> None:
    """As after a crash: nothing waits for the other ranks, and the memory stays for the restart."""
    checkpointer.abort()


def warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, 3)
