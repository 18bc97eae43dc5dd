"""Tells which tensors have plain bytes, and gives direct access to those."""

import ctypes
import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from flashckpt.state.values import dtype_name
from flashckpt_proto.errors import MismatchError
from flashckpt_proto.formats.schema import ITEM_SIZES, MAX_DIMENSIONS, SMALL_BYTES, TensorType

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


_layout_of, _is_quantized = attrgetter("layout"), attrgetter("is_quantized")


def is_dense(value: Any) -> bool:
    """Returns whether it is a tensor that needs no adapter: of no subclass, not sparse and not quantized."""
    return type(value) in PLAIN and value.layout is torch.strided and not value.is_quantized


def are_dense(tensors: Collection[torch.Tensor]) -> bool:
    """Returns whether none of these plain tensors is sparse or quantized."""
    return set(map(_layout_of, tensors)) <= {torch.strided} and not any(map(_is_quantized, tensors))


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Returns whether two dense tensors of one shape and dtype have the same bytes. A NaN equals itself."""
    flat = [each.detach().resolve_conj().resolve_neg().contiguous().view(-1) for each in (one, other)]
    first, second = (each.as_strided(each.shape, (1,)).view(torch.uint8) for each in flat)
    return torch.equal(first, second.to(first.device))


def order_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Returns the dimensions from the outermost in memory to the innermost, or None if that is row order."""
    return None if tensor.is_contiguous() else order_of_strides(tensor.shape, tensor.stride())


def order_of_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    order = sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))
    long = [dim for dim in order if shape[dim] > 1]
    return None if long == sorted(long) or not all(strides[dim] for dim in long) else tuple(order)


def why_unsupported(tensor: torch.Tensor) -> str | None:
    """Returns why this tensor's bytes cannot be saved or filled, or None if they can."""
    if torch.nn.parameter.is_lazy(tensor):
        return "it is a lazy parameter that has no shape yet. Run the module once first"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"it is a {type(tensor).__name__}, which keeps its data in its own way"
    if tensor.is_meta:
        return "it is on the meta device and has no data"
    if tensor.is_nested:
        return "it is nested. Put `list(it.unbind())` in its place"
    if tensor.layout is not torch.strided:
        return f"it has the layout {tensor.layout}. Convert it with `to_dense`"
    if dtype_name(tensor.dtype) not in ITEM_SIZES:
        return f"its dtype {tensor.dtype} is not supported"
    if tensor.ndim > MAX_DIMENSIONS:
        return f"it has more than {MAX_DIMENSIONS} dimensions"
    return "its memory has been freed" if is_freed(tensor) else None


def is_freed(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's storage has been resized to nothing, as FSDP and offloading do."""
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def elements_overlap(tensor: torch.Tensor) -> bool:
    """Returns whether several elements share one address, as after `expand`.

    Such a tensor cannot be filled.
    """
    return not tensor.is_contiguous() and any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride()))


def dtype_of(kind: TensorType) -> torch.dtype:
    """Returns the torch dtype of a saved tensor."""
    if not isinstance(dtype := vars(torch).get(kind.dtype), torch.dtype):
        raise MismatchError(f"The checkpoint holds {kind.dtype} tensors, which need a newer torch.")
    return dtype


def is_saved_as_tensor(array: "np.ndarray[Any, Any]") -> bool:
    """Returns whether an array is large and has one of torch's dtypes. Any other is a plain value."""
    fits = array.dtype.isnative and array.dtype.name in ITEM_SIZES and array.dtype.kind in "biufc"
    return fits and array.nbytes >= SMALL_BYTES and array.ndim <= MAX_DIMENSIONS


@cache
def madvise() -> Callable[[int, int, int], int]:
    """Returns C's `madvise`. Unlike `mmap.madvise`, it takes any address and releases the GIL."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


@cache
def address_space() -> memoryview:
    """Returns all memory as one view. A slice of it costs a tenth of any view that torch can make."""
    return memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


def words_at(memory: memoryview, offsets: "np.ndarray[Any, Any]") -> "np.ndarray[Any, Any]":
    """Returns the eight bytes at each of these offsets, which need not be aligned."""
    count = min(len(memory) - 8, sys.maxsize // 16)  # NumPy multiplies it by the size of an item
    # The view starts at byte 1, because NumPy takes address 0 for no buffer.
    words: np.ndarray[Any, Any] = np.ndarray(count, np.uint64, memory[1:], strides=(1,))[offsets - 1]
    return words
