"""`RngState` stands for the process's global random generators in a state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from flashckpt import user_warnings

_ALL_DEVICES = "accelerators"  # only on a machine with several: the current one's index, and every state


class RngState:
    """Python's, NumPy's and torch's global generators, and those of the accelerators.

    A restore sets them last, so that nothing it does draws from them afterwards.
    """

    def state_dict(self) -> dict[str, Any]:
        state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "accelerator": None,
        }
        # Asking an accelerator that is not in use would start it.
        if (module := _accelerator_module()) and getattr(module, "is_initialized", lambda: True)():
            state["accelerator"] = module.get_rng_state()
            # A script need not make its device the current one. A generator's state is on the host, so asking
            # for it opens no context on another rank's device.
            if (count := module.device_count()) > 1:
                states = [module.get_rng_state(index).numpy().tobytes() for index in range(count)]
                state[_ALL_DEVICES] = (module.current_device(), states)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["accelerator"] is None:
            return
        if (module := _accelerator_module()) is None:
            user_warnings.warn("There is no accelerator here for the saved random state.")
            return
        # Until it has started, torch only queues these calls, and then replays an earlier seed after them.
        getattr(module, "init", lambda: None)()
        if _ALL_DEVICES in state:
            _set_all_devices(module, *state[_ALL_DEVICES])
        module.set_rng_state(state["accelerator"])


@contextmanager
def unchanged() -> Iterator[None]:
    """Undoes what the block draws from the global generators.

    A block that gives torch a new seed has its way: an object that saves a seed does that on purpose.
    """
    generators, seed = RngState(), torch.initial_seed()
    before = generators.state_dict()
    try:
        yield
    finally:
        if torch.initial_seed() == seed:
            generators.load_state_dict(before)


def _set_all_devices(module: Any, saved_current: int, states: list[bytes]) -> None:
    """Sets each device's generator. If a restart has moved the rank to another device, those two swap."""
    current = module.current_device()
    for saved_index, state in enumerate(states):
        index = {saved_current: current, current: saved_current}.get(saved_index, saved_index)
        if index < module.device_count():
            module.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), index)


def _accelerator_module() -> Any:
    """Returns `torch.cuda` or its like, or None on a machine without an accelerator."""
    return torch.get_device_module() if torch.accelerator.is_available() else None
