"""Limits the runs that a framework's object keeps open, because each has shared memory of its own."""

from collections.abc import Callable

from flashckpt.checkpointer import Checkpointer

_MAX_OPEN = 4
_MAX_USED_ONCE = 2


class OpenRuns:
    """The Checkpointers of the folders that a script has used lately.

    A script that gives each save a new name with no step in it opens a run each time, and never returns to
    it. So runs that were used only once are closed sooner. All ranks open and close at the same calls.
    """

    def __init__(self, open_run: Callable[[str], Checkpointer]) -> None:
        self._open_run = open_run
        self._runs: dict[str, Checkpointer] = {}  # from the least to the most recently used
        self._used_again: set[str] = set()

    def __contains__(self, directory: str) -> bool:
        return directory in self._runs

    def get(self, directory: str) -> Checkpointer:
        """Returns the run in `directory`. Opening one is collective, and may close another."""
        if directory in self._runs:
            self._used_again.add(directory)
            self._runs[directory] = self._runs.pop(directory)
        else:
            self._make_room()
            self._runs[directory] = self._open_run(directory)
        return self._runs[directory]

    def wait(self) -> None:
        for checkpointer in self._runs.values():
            checkpointer.wait()

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].close()

    def _make_room(self) -> None:
        used_once = [directory for directory in self._runs if directory not in self._used_again]
        if len(used_once) >= _MAX_USED_ONCE:
            self._runs.pop(used_once[0]).close()
        elif len(self._runs) >= _MAX_OPEN:
            self._runs.pop(next(iter(self._runs))).close()
