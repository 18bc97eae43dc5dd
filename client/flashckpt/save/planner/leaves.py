"""The flat lists that the leaves of a save's tree point into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from flashckpt.adapters.interfaces import TensorEntry

_shape, _dtype, _device = attrgetter("shape"), attrgetter("dtype"), attrgetter("device")


@dataclass
class Leaves:
    """All that a walk of the state has collected. Leaf n is `entries[n]`, and leaf -n is `values[n - 1]`."""

    entries: list[TensorEntry] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)  # one for each entry, or for each box of one
    values: list[Any] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)  # of each branch, since trees compare equal in any order
    # The memory of those `tensors` that came from the cache, and do not keep it alive themselves.
    borrowed: list[torch.UntypedStorage] = field(default_factory=list)


class TensorProperties(NamedTuple):
    """What a save reads of each tensor, column by column."""

    shapes: list[torch.Size]
    dtypes: list[torch.dtype]
    devices: list[torch.device]
    contiguous: list[bool]
    addresses: list[int]  # a layout outlasts a change of these

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> "TensorProperties":
        """Raises RuntimeError for a sparse or nested tensor."""
        readers: Any = (_shape, _dtype, _device, torch.Tensor.is_contiguous, torch.Tensor.data_ptr)
        return cls._make(list(map(read, tensors)) for read in readers)

    def extend(self, other: "TensorProperties") -> None:
        columns: Any = zip(self, other)
        for column, more in columns:
            column += more

    def between(self, start: int, end: int) -> "TensorProperties":
        columns: Any = self
        return TensorProperties(*(column[start:end] for column in columns))
