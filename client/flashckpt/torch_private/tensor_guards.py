"""Dynamo's tensor guard, which compares the properties of many tensors in one call."""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch

from flashckpt.torch_private.checks import require

require(torch._C, "_dynamo")
_dynamo: Any = torch._C._dynamo
require(_dynamo.guards, "TensorGuards")
_is_nested = attrgetter("is_nested")


class TensorGuard:
    """Tells whether a list of tensors is still like the list that the guard was made from.

    It compares each tensor's class, shape, strides, dtype, device and dispatch keys, in a third of the time
    that Python needs to read them, and whether repeats are still one tensor. It keeps no tensor alive.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        """Raises RuntimeError for a tensor that has no strided memory."""
        _addresses_if_strided(tensors)
        # Dynamo's guard fails on a tensor that it is given twice, so repeats are compared here.
        first_index: dict[int, int] = {}
        firsts = [first_index.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
        self._is_first = [index == first for index, first in enumerate(firsts)]
        self._repeats = [(index, first) for index, first in enumerate(firsts) if index != first]
        self._guard = _dynamo.guards.TensorGuards(
            *compress(tensors, self._is_first), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def addresses_if_alike(self, tensors: Sequence[torch.Tensor]) -> list[int] | None:
        """Returns the tensors' addresses, which may have changed, or None if anything else has."""
        if len(tensors) != len(self._is_first):
            return None
        try:
            addresses = _addresses_if_strided(tensors)
        except RuntimeError:
            return None
        if self._repeats:
            if any(tensors[index] is not tensors[first] for index, first in self._repeats):
                return None
            tensors = list(compress(tensors, self._is_first))
        return addresses if self._guard.check(*tensors) else None


def _addresses_if_strided(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Raises RuntimeError for a tensor without strides, on which Dynamo's guard would abort the process."""
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    if any(map(_is_nested, tensors)):
        raise RuntimeError("A nested tensor has no strides.")
    return addresses
