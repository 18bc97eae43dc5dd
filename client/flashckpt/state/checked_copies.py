"""Watches the `copy_` calls of a `load_state_dict`, which is how every loader takes a tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flashckpt.state import tensors
from flashckpt.state.sharding import dtensors
from flashckpt_proto.errors import MismatchError, some_of


def resists_copy(tensor: torch.Tensor) -> bool:
    """Returns whether torch's `copy_` into this tensor may raise, or lose precision on the way."""
    local = dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else tensor
    return not tensors.is_dense(local) or local.is_inference() or tensors.elements_overlap(local)


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Does what `copy_` does, also for a target that is sparse, expanded, or from inference mode."""
    if type(target) not in tensors.PLAIN or not isinstance(source, torch.Tensor) or target.is_quantized:
        return target.copy_(source)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.layout is not torch.strided:
            if target.layout is not torch.sparse_coo and target.layout is source.layout:
                target.resize_as_sparse_(source.to(target.device))  # it may have more elements by now
            return target.copy_(source)
        if not tensors.elements_overlap(target) or target.shape != source.shape:
            return target.copy_(source)
        distinct = tuple(slice(None if stride else 1) for stride in target.stride())
        if tensors.same_bytes(source[distinct].expand_as(source), source):
            target[distinct].copy_(source[distinct])
        else:
            target.data = source.to(target)
        return target


class CheckedCopies(TorchFunctionMode):
    """In this mode, a tensor that is copied to itself is left alone, and other copies use `copy_into`.

    Leaving it raises if one of the `handed` tensors was cast. Those are given by `id`, each with its key.
    """

    def __init__(self, handed: Mapping[int, str]) -> None:
        super().__init__()
        self._handed = handed
        self._casts: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.Tensor.copy_ or len(args) < 2:
            return func(*args, **(kwargs or {}))
        target, source = args[:2]
        if target is source:  # it was filled in place
            torch.autograd.graph.increment_version(target)
            return target
        if id(source) in self._handed and source.dtype != target.dtype:
            self._casts.append(f"{self._handed[id(source)]} from {source.dtype} to {target.dtype}")
        return copy_into(target, source)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        if self._casts and error is None:
            raise MismatchError(f"Loading has cast {some_of(self._casts)}. Give them the saved dtypes.")
