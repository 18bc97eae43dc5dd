"""The adapter for torchtitan's container of optimizers."""

from typing import Any

import torch

from flashckpt.adapters.base import Stepped
from flashckpt.adapters.optimizer import OptimizerAdapter
from flashckpt.torch_private.checks import LazyClass

_CONTAINER = LazyClass(
    "torchtitan.components.optimizer.optimizer", "OptimizersContainer", works_with="torchtitan 0.3"
)


class OptimizersContainerAdapter(OptimizerAdapter):
    """Saves the container's own flat `state_dict`, and lets its tensors be copied with overlap."""

    priority = 1

    @classmethod
    def handles(cls, value: Any) -> bool:
        return isinstance(value, _CONTAINER.if_imported())

    def stepped(self) -> Stepped:
        parameters = [parameter for group in self.value.param_groups for parameter in group["params"]]
        states = (state for optimizer in self.value.optimizers for state in optimizer.state.values())
        moments = [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]
        return Stepped(self.value, parameters + moments)
