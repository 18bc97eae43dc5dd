"""The hook that holds optimizers back until an overlapped save has read their tensors."""

import os
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from flashckpt import devices
from flashckpt.save.staging.async_copy import AsyncCopy
from flashckpt.torch_private.optimizers import STEP_WRAPPER_CODE, step_runs_hooks


class StepHook:
    """Holds every optimizer step of the process until the current save's copy allows it.

    The hook is global because an optimizer that is not in the state may share its parameters, and because a
    global hook runs before the optimizers' own hooks, which may change them. It also notes how steps are run:
    a step that is replayed from a CUDA graph runs no Python, and so cannot be held.
    """

    def __init__(self) -> None:
        self._copy: AsyncCopy | None = None
        self._stepped_since_save: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._saw_capture = False
        self._pid = os.getpid()
        self._registration = register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))

    def why_not_held(self, optimizer: Optimizer) -> str | None:
        """Returns why the optimizer's next step might not wait for a copy, or None if it will."""
        if not step_runs_hooks(optimizer):
            return (
                f"the step of {type(optimizer).__name__} runs no hooks; put the inner optimizer in the state"
            )
        if self._saw_capture:
            return "an optimizer step has been captured into a CUDA graph, and a replay cannot be held back"
        # The flag alone does not tell: on a GPU, torch.compile sets it on optimizers that no graph replays.
        capturable = any(group.get("capturable") for group in optimizer.param_groups)
        if capturable and optimizer not in self._stepped_since_save:
            return (
                "the optimizer is capturable and has not stepped from Python since the last save, so a CUDA "
                "graph may be replaying it"
            )
        if _inside_a_step():
            return "the save was made inside optimizer.step(), which can no longer be held back"
        return None

    def note_save(self, copy: AsyncCopy | None) -> None:
        """Makes steps wait for this copy from now on. None stands for a save that was copied in its call."""
        self._copy = copy
        self._stepped_since_save.clear()

    def remove(self) -> None:
        self._registration.remove()
        self._copy = None

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if os.getpid() != self._pid:
            return
        if devices.is_capturing():
            self._saw_capture = True
            # A stream that is being captured cannot wait for one that is not, so the host does.
            if self._copy:
                self._copy.wait_captured()
        else:
            self._stepped_since_save.add(optimizer)
            if self._copy:
                self._copy.hold_step()


def _inside_a_step() -> bool:
    """Returns whether the caller is a closure or a hook of an optimizer's step."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not STEP_WRAPPER_CODE:
        frame = frame.f_back
    return frame is not None
