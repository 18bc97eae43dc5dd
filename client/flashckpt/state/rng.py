"""The process's random generators as one stateful value."""

import random
import warnings
from typing import Any

import numpy as np
import torch

from flashckpt_proto.errors import CheckpointWarning


class RngState:
    """Python's, NumPy's and torch's global generators, and that of this rank's accelerator.

    A restore sets them last, so that nothing it does draws from them afterwards.
    """

    def state_dict(self) -> dict[str, Any]:
        device = _accelerator()
        # Asking an accelerator that is not in use would start it, on every rank's device 0.
        in_use = device is not None and getattr(device, "is_initialized", lambda: True)()
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "accelerator": device.get_rng_state() if in_use else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["accelerator"] is None:
            return
        if (device := _accelerator()) is None:
            warnings.warn("There is no accelerator here for the saved random state.", CheckpointWarning, 2)
        else:
            device.set_rng_state(state["accelerator"])


def _accelerator() -> Any:
    return torch.get_device_module() if torch.accelerator.is_available() else None
