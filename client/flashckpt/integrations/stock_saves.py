"""The checkpoints that a framework's own code has written into a run's folder, beside ours.

A save of ours first moves those at or above its step aside. So one with a higher step than our newest save
was written after it, and no clock is needed to tell.
"""

import os

from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations.user_errors import warn
from flashckpt_proto import catalog
from flashckpt_proto.errors import UsageError, some_of
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.helper_threads import in_parallel, within
from flashckpt_proto.storage import open_folder
from flashckpt_proto.storage.local import LocalFolder

REPLACED = "replaced"  # the folder in the run's to which they move


class StockSaves:
    """Lists them once. That is collective, and so is `make_way` if it moves any."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._internals, self._run = checkpointer.internals, open_folder(checkpointer.directory)
        group = self._internals.group
        self.names: list[str] = self._internals.collective(
            lambda: group.agree(
                "listing", lambda: None, lambda _: within(group.timeout, self._run.location, self._list)
            )
        )

    def newest_above(self, step: int) -> str | None:
        """Returns the folder of the one with the highest step, if that is above `step`."""
        return max((name for name in self.names if _step_of(name) > step), key=_step_of, default=None)

    def make_way(self, name: str) -> None:
        """Moves aside what the framework would overwrite with a save to `name`, and the steps after that."""
        step = _step_of(name)
        in_the_way = [other for other in self.names if other == name or 0 <= step <= _step_of(other)]
        if not (in_the_way and isinstance(self._run, LocalFolder)):
            return
        group = self._internals.group
        self._internals.collective(
            lambda: group.agree("save", lambda: None, lambda _: self._move(in_the_way))
        )
        self.names = [other for other in self.names if other not in in_the_way]
        warn(f"The job saves {name}, so {some_of(in_the_way)} moved to {self._run.path(REPLACED)}.")

    def _list(self) -> list[str]:
        def is_stock(name: str) -> bool:
            return catalog.examine(StepFolder.list(self._run.child(name))).state is catalog.State.FOREIGN

        folders = catalog.RunFolders.of(self._run)
        names = sorted((folders.names | folders.others).difference(folders.records))
        names = [name for name in names if not os.path.isfile(self._run.path(name))]
        return [
            name
            for name, is_one in zip(names, in_parallel(is_stock, names, catalog.REQUESTS_AT_ONCE))
            if is_one
        ]

    def _move(self, names: list[str]) -> None:
        for name in names:
            try:
                os.renames(self._run.path(name), self._run.child(REPLACED).path(name))
            except OSError as error:
                raise UsageError(
                    f"Cannot move {self._run.path(name)} to {REPLACED}: {error.strerror}."
                ) from None


def _step_of(name: str) -> int:
    return (catalog.step_in(name) or 0) if catalog.is_numbered(name) else -1
