"""Copies a save's deferred tensors beside the training.

The order is: the call copies everything else; the copy thread copies the deferred tensors; they are checked
for changes; only then may an optimizer step. On an accelerator the step needs the copies only to be queued,
because it is the optimizer's stream that waits for them, and not the host.
"""

import threading
from collections.abc import Callable
from functools import partial

from flashckpt.save.planner.save_plan import SavePlan
from flashckpt.save.staging.deferral import MutationDetector
from flashckpt.save.staging.device_copy import CopyStream
from flashckpt.save.staging.slot_copy import CopyWorkers, SlotCopy
from flashckpt_proto.errors import CheckpointError, DeadlineError
from flashckpt_proto.helper_threads import Latch


class AsyncCopy:
    """One save's copy, from the end of the call until its tensors are in the slot.

    The copy thread calls `run`, and the training calls `hold_step` and `wait_captured`.
    """

    def __init__(self, step: int, detector: MutationDetector, slot: memoryview, timeout: float) -> None:
        self._step, self._timeout = step, timeout
        self._find_change: Callable[[], str | None] | None = partial(detector.find_change, slot)
        self._takes_samples = detector.covers_samples
        self._changed_key: str | None = None
        self._streams: list[CopyStream] = []
        self._queued = Latch()  # the CPU's pieces are copied, and the devices' are in their streams
        self._captured = Latch()  # nothing reads the state any more
        self._lock = threading.Lock()

    def run(self, copy: SlotCopy, plan: SavePlan, workers: CopyWorkers) -> None:
        """Copies the deferred tensors. Raises CheckpointError if one of them has changed since the call."""
        try:
            if self._takes_samples:
                with copy.in_side_streams():
                    plan.take_samples()
            copy.later.run(plan.snapshot)
            self._streams = copy.streams
            self._queued.set()
            workers.drain()
            self._check_for_changes()
        except DeadlineError:  # draining would wait for the same device again
            raise
        except Exception:
            workers.drain()
            raise
        finally:
            self._find_change, self._streams = None, []  # a handle may outlive the state and the slot
            self._queued.set()
            self._captured.set()
        if self._changed_key:
            raise CheckpointError(
                f"{self._changed_key} changed while it was being copied. With overlap=True, call "
                "wait_captured() before anything but optimizer.step() changes a parameter or an optimizer's "
                "state."
            )
        copy.rewrite_frames()

    def hold_step(self) -> None:
        """Returns once an optimizer may step on the calling thread's streams."""
        if not self._captured.is_set:
            self._wait(self._queued)
            self._check_for_changes()
            for stream in self._streams:
                stream.hold_caller()

    def wait_captured(self) -> None:
        """Returns once anything may change the state."""
        self._wait(self._captured)

    def _check_for_changes(self) -> None:
        """Checks once, on whichever thread comes first. The step after that is a change, but a safe one."""
        with self._lock:
            if find_change := self._find_change:
                self._changed_key, self._find_change = find_change(), None

    def _wait(self, event: Latch) -> None:
        if not event.wait(self._timeout):
            raise DeadlineError(f"After {self._timeout:g} s, step {self._step} is still being copied.")
