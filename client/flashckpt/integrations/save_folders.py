"""Makes the folder of one save, and restores from it, for frameworks whose scripts handle such folders."""

import os
from typing import Any

from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations.user_errors import warn
from flashckpt.restore.restorer import Restored
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError
from flashckpt_proto.storage import open_folder

AnyPath = str | os.PathLike[str]


def make_folder(path: str) -> None:
    """Makes a save's folder now, and not when the agent writes it.

    Scripts and callbacks put files of their own into it as soon as the call to save has returned.
    """
    open_folder(path).make(parents=True)


def restore_folder(
    checkpointer: Checkpointer, state: Any, name: str | None, strict: bool = True
) -> Restored | None:
    """Restores the save in the folder `name`, or with None the newest. Returns None if there is no such save.

    Scripts resume from the last folder that they find, and a crash may have left that one empty. The save
    before it is then restored, with a warning.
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
