"""A save whose deferred tensors are copied beside the training, and the hook that holds optimizers back.

The order is: the call copies all else; a thread copies the deferred tensors; they are checked for changes;
only then may an optimizer step. On an accelerator "copies" means "has put into the side stream", and it is
the optimizer's stream that waits for the rest.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from flashckpt import devices
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.staging.deferral import MutationDetector
from flashckpt.save.staging.slot_copy import CopyWorkers, SlotCopy
from flashckpt_proto.errors import CheckpointError, DeadlineError


class AsyncCopy:
    """One save from the end of its call to the end of its copy."""

    def __init__(self, step: int, detector: MutationDetector, slot: memoryview, timeout: float) -> None:
        self._step, self._timeout = step, timeout
        self._find_change: Callable[[], str | None] | None = partial(detector.changed, slot)
        self._changed: str | None = None
        self._events: dict[torch.device, torch.Event] = {}
        self._issued, self._captured = threading.Event(), threading.Event()
        self._lock = threading.Lock()

    def run(self, copy: SlotCopy, snapshot: Snapshot, workers: CopyWorkers) -> None:
        """Called on a thread of its own."""
        try:
            for lane in copy.lanes:
                devices.adopt(lane.stream)
            copy.later.run(snapshot)
            self._events = {lane.device: lane.stream.record_event() for lane in copy.lanes}
            self._issued.set()
            for event in self._events.values():
                devices.sleep_until(event)
            self._check()
        except DeadlineError:
            raise
        except Exception:
            workers.drain()
            raise
        finally:
            self._release()
        if self._changed:
            raise CheckpointError(
                f"{self._changed} changed while it was being copied. With overlap=True, call wait_captured() "
                "before anything but optimizer.step() changes a parameter or an optimizer's state."
            )
        copy.rewrite_frames()

    def _release(self) -> None:
        self._find_change = None  # a handle may outlive the state and the slot
        self._issued.set()
        self._captured.set()

    def hold_step(self) -> None:
        if not self._captured.is_set():
            self._wait(self._issued)
            self._check()
            for device, event in self._events.items():
                devices.current_stream(device).wait_event(event)

    def wait_captured(self) -> None:
        self._wait(self._captured)

    def _check(self) -> None:
        """Once, by whoever comes first: the step that follows is a change, but an ordered one."""
        with self._lock:
            if find_change := self._find_change:
                self._changed, self._find_change = find_change(), None

    def _wait(self, event: threading.Event) -> None:
        if not event.wait(self._timeout):
            raise DeadlineError(f"After {self._timeout:g} s, step {self._step} is still being copied.")


class Overlap:
    """One Checkpointer's saves in the background, one at a time."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._flight: AsyncCopy | None = None
        self._thread: threading.Thread | None = None
        self._hook: RemovableHandle | None = None
        self._pid = os.getpid()

    def hook(self) -> None:
        """Holds every optimizer of the process: one that is not in the state may share its parameters.

        A global hook also runs before the optimizers' own hooks, which may change them.
        """
        if self._hook is None:
            self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))

    def start(self, flight: AsyncCopy, work: Callable[[], None]) -> None:
        # No daemon: the interpreter must not free the tensors under it, nor end before the seal.
        thread = threading.Thread(target=work, name="flashckpt-overlap", daemon=False)
        self._flight, self._thread = flight, thread
        try:
            thread.start()
        except RuntimeError:  # no thread is to be had, as in an exit handler
            self._thread = None
            work()

    def wait_sealed(self) -> None:
        """Waits until the last save has been sealed or given up."""
        if self._thread:
            self._thread.join(self._timeout)
            if self._thread.is_alive():
                raise DeadlineError(f"After {self._timeout:g} s, the last save is still being copied.")
        self._flight = self._thread = None

    def close(self) -> None:
        self.wait_sealed()
        if self._hook:
            self._hook.remove()
            self._hook = None

    def _before_step(self, *_: Any) -> None:
        if (flight := self._flight) and os.getpid() == self._pid:
            flight.hold_step()
