"""Decides for each save what `overlap=True` leaves until after the call, and starts that copy."""

from collections.abc import Callable

import torch

from flashckpt import user_warnings
from flashckpt.adapters.base import Stepped
from flashckpt.save.planner.layout import Layout
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.staging.async_copy import AsyncCopy
from flashckpt.save.staging.copy_thread import CopyThread
from flashckpt.save.staging.deferral import Deferral, MutationDetector
from flashckpt.save.staging.step_hook import StepHook

_NO_OPTIMIZER = "the state has no optimizer, or none of its tensors. Put the model and the optimizer in it"


class Overlap:
    """One Checkpointer's copy thread and step hook. It has one save under way at a time."""

    def __init__(self) -> None:
        self.thread = CopyThread()
        self._hook = StepHook()  # it is there from the start, to see how the first steps are run
        self._deferral: Deferral | None = None
        self._warned_of: set[str] = set()

    def prepare(self, snapshot: Snapshot, layout: Layout) -> None:
        """Works out ahead of the first save which tensors it will defer."""
        self._deferral_for(snapshot, layout, _stepped_in(snapshot))

    def defer(self, snapshot: Snapshot, layout: Layout) -> MutationDetector | None:
        """Returns the detector for this save's deferred tensors, or None if the call should finish the save.

        On an accelerator it is worth going on in the background even with none, since the host need not wait.
        """
        held = []
        reasons = [
            reason for adapter in snapshot.live.adapters.values() if (reason := adapter.why_no_overlap)
        ]
        for stepped in _stepped_in(snapshot):
            if reason := self._hook.why_not_held(stepped.optimizer):
                reasons.append(reason)
            else:
                held.append(stepped)
        self._hook.note_save(None)
        deferral, tensors = self._deferral_for(snapshot, layout, held)
        if not (reasons or deferral.found_any):
            reasons.append(_NO_OPTIMIZER)
        for reason in reasons:
            if reason not in self._warned_of:
                self._warned_of.add(reason)
                user_warnings.warn(f"overlap=True cannot leave this copy until after the call: {reason}.")
        if not deferral.deferred and not layout.accelerator:
            return None
        return MutationDetector(snapshot, deferral, tensors)

    def start(self, copy: AsyncCopy, job: Callable[[], None], device: torch.device | None) -> None:
        """Holds the optimizers back for `copy`, and has the thread run `job`, which carries it out."""
        try:
            self._hook.note_save(copy)
            self.thread.submit(job, device)
        except BaseException:  # after an interrupt, no step may wait for a copy that was never started
            if not self.thread.has(job):
                self._hook.note_save(None)
            self.thread.wake()
            raise

    def forget(self) -> None:
        """Drops what it keeps from save to save."""
        self._deferral = None

    def close(self, timeout: float) -> None:
        self.thread.stop(timeout)
        self._hook.remove()

    def _deferral_for(
        self, snapshot: Snapshot, layout: Layout, optimizers: list[Stepped]
    ) -> tuple[Deferral, list[torch.Tensor]]:
        """Returns the last deferral if it still holds or else a new one, and the stepped tensors."""
        tensors: list[torch.Tensor] = []
        for stepped in optimizers:
            tensors += stepped.tensors
        if self._deferral is None or not self._deferral.fits(snapshot, layout, tensors):
            self._deferral = Deferral(snapshot, layout, tensors)
        return self._deferral, tensors


def _stepped_in(snapshot: Snapshot) -> list[Stepped]:
    return [stepped for adapter in snapshot.live.adapters.values() if (stepped := adapter.stepped())]
