"""Holds back the copy of an overlapped save, so that a test decides what comes before it."""

import copy
import threading

from flashckpt.save.completion.outcomes import Outcomes
from flashckpt.save.staging.async_copy import AsyncCopy
from flashckpt.save.staging.copy_thread import CopyThread


class HeldCopies:
    """A copy starts at `release`, or when an optimizer or a caller begins to wait for it.

    Whatever fails to wait therefore runs before the copy, every time.
    """

    def __init__(self, patch=setattr):
        self.started = 0
        self._go = threading.Semaphore(0)
        self._held = 0
        start, run, wait, join = AsyncCopy.__init__, AsyncCopy.run, AsyncCopy._wait, CopyThread.wait
        outcome = Outcomes.wait

        def counted(*arguments):
            self._held += 1
            start(*arguments)

        def held(*arguments):
            assert self._go.acquire(timeout=60), "nothing waited for this copy"
            self.started += 1
            run(*arguments)

        def waiting(*arguments):
            self.release()
            wait(*arguments)

        def joining(thread, timeout):
            self.release()
            return join(thread, timeout)

        def awaiting(outcomes, handles, timeout=None, **options):
            if timeout is None and not all(handle.done() for handle in handles):
                self.release()
            outcome(outcomes, handles, timeout, **options)

        patch(Outcomes, "wait", awaiting)
        patch(AsyncCopy, "__init__", counted)
        patch(AsyncCopy, "run", held)
        patch(AsyncCopy, "_wait", waiting)
        patch(CopyThread, "wait", joining)

    @property
    def holding(self):
        return bool(self._held)

    def release(self):
        if self._held:
            self._held -= 1
            self._go.release()


def frozen(model, *optimizers):
    """A copy of what a model and its optimizers hold now."""
    return copy.deepcopy([dict(model.state_dict()), *(each.state_dict() for each in optimizers)])
