"""A call on a thread of its own, which the launcher may leave unfinished."""

import threading
from collections.abc import Callable


class Task(threading.Thread):
    """Starts a call at once on a daemon thread, and keeps its `error`."""

    def __init__(self, call: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._call = call
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._call()
        except BaseException as error:
            self.error = error
