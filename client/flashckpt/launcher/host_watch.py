"""A deadline for the rendezvous host.

c10d's timeout covers the wait for a key, not the wait for an answer. If the host vanishes without closing
its connections, every call to its store blocks for as long as TCP keeps trying.
"""

import time
from datetime import timedelta

from torch.distributed import Store

from flashckpt.launcher.task import Task

_BETWEEN_PROBES = 2.0


class HostWatch:
    """Probes the rendezvous store from another thread, to notice that its host has vanished."""

    def __init__(self) -> None:
        self.probe: Task | None = None
        self.seconds = 0.0  # since the last probe was sent
        self._looked = time.monotonic()

    def is_silent(self, store: Store) -> bool:
        """Returns whether `store` has given no answer within its own timeout.

        It never blocks, so call it often.
        """
        before, self._looked = self._looked, time.monotonic()
        self.seconds += min(self._looked - before, 1.0)  # a pause of this launcher is not the host's fault
        if self.probe and self.probe.is_alive():
            timeout: timedelta = store.timeout  # type: ignore[attr-defined]
            return self.seconds > timeout.total_seconds()
        if self.seconds > _BETWEEN_PROBES and not (self.probe and self.probe.error):
            self.probe, self.seconds = Task(lambda: store.check(["flashckpt/probe"])), 0.0
        return False
