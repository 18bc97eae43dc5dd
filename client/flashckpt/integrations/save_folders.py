"""Makes the folder of one save, and restores from it, for frameworks whose scripts handle such folders."""

import os
from collections.abc import Callable

from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations.user_errors import warn
from flashckpt.restore.records import Restored
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError
from flashckpt_proto.storage import open_folder

AnyPath = str | os.PathLike[str]
STOCK_FILE = "random_states_0.pkl"  # every checkpoint that Accelerate itself writes has this file


def make_folder(path: str) -> None:
    """Makes a save's folder now, and not when the agent writes it.

    Scripts and callbacks put files of their own into it as soon as the call to save has returned.
    """
    open_folder(path).make(parents=True)


def restore_folder(
    checkpointer: Checkpointer, restore: Callable[[str | None], Restored | None], name: str | None
) -> Restored | None:
    """Calls `restore` for the folder `name`, or with None for the newest save. Returns None without one.

    Scripts resume from the last folder that they find, and a crash may have left that one empty. The save
    before it is then restored, with a warning. If the folder has files, the error names that save.
    """
    try:
        return restore(name)
    except AbsentError:
        path, step = f"{checkpointer.directory}/{name}", catalog.step_in(name or "")
    if step is None or not os.path.isdir(path) or is_stock(path):
        return None
    newest = checkpointer.latest()
    if newest is None or newest.step >= step:
        return None
    if os.listdir(path):
        raise AbsentError(
            f"The save into {path} was never complete. The newest sound one is "
            f"{checkpointer.directory}/{newest.folder}: resume from that, or from the folder above it."
        )
    warn(f"The save into {path} was never complete. Resuming from {newest.folder}, the one before it.")
    return restore(None)


def is_stock(path: AnyPath) -> bool:
    """Returns whether Accelerate itself has written a checkpoint into this folder."""
    return os.path.exists(os.path.join(path, STOCK_FILE))
