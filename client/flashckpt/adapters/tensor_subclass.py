"""The adapter for the subclasses of `torch.Tensor` that have none of their own."""

from typing import Any

import torch

from flashckpt.adapters.base import TensorAdapter
from flashckpt.state import tensors


class TensorSubclassAdapter(TensorAdapter):
    """Accepts a subclass of Parameter that keeps its data as a plain tensor does, and refuses any other."""

    priority = -1

    @classmethod
    def handles(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def read(self) -> torch.Tensor:
        if reason := tensors.why_unsupported(self.value):
            raise ValueError(reason)
        plain: torch.Tensor = self.value.detach().as_subclass(torch.Tensor)
        return plain
