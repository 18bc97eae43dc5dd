"""Which tensors have plain bytes, and direct access to those."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from flashckpt.state.values import dtype_name
from flashckpt_proto.formats.schema import ITEM_SIZES, MAX_DIMENSIONS, SMALL_BYTES

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why this tensor's bytes cannot be saved or filled, if there is a reason."""
    if torch.nn.parameter.is_lazy(tensor):
        return "it is a lazy parameter that has no shape yet. Run the module once first"
    if type(tensor) not in PLAIN and not isinstance(tensor, torch.nn.Parameter):
        return f"it is a {type(tensor).__name__}, a tensor subclass. Convert it to a plain tensor"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"it is a {type(tensor).__name__}, which keeps its data in its own way"
    if tensor.is_meta:
        return "it is on the meta device and has no data"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "it is sparse or nested. Convert it with `to_dense`, or save its parts"
    if dtype_name(tensor.dtype) not in ITEM_SIZES:
        return f"its dtype {tensor.dtype} is not supported"
    if tensor.ndim > MAX_DIMENSIONS:
        return f"it has more than {MAX_DIMENSIONS} dimensions"
    return "its memory has been freed" if is_freed(tensor) else None


def is_freed(tensor: torch.Tensor) -> bool:
    """Its address is then 0, or for a view its offset."""
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def is_piece(array: "np.ndarray[Any, Any]") -> bool:
    """Large arrays of torch's dtypes travel as tensors do. The others are plain values."""
    fits = array.dtype.isnative and array.dtype.name in ITEM_SIZES and array.dtype.kind in "biufc"
    return fits and array.nbytes >= SMALL_BYTES and array.ndim <= MAX_DIMENSIONS


def shares_with_torch(array: "np.ndarray[Any, Any]") -> bool:
    steps_forward = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return array.flags.writeable and steps_forward


@cache
def madvise() -> Callable[[int, int, int], int]:
    """By address. mmap's own also holds the GIL."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


@cache
def address_space() -> memoryview:
    """All memory, by address. A slice of it costs a tenth of any per-tensor view that torch can make."""
    return memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


def bytes_at(addresses: "np.ndarray[Any, Any]") -> "np.ndarray[Any, Any]":
    found: np.ndarray[Any, Any] = np.frombuffer(address_space()[1:], np.uint8)[addresses - 1]  # 0 is NULL
    return found
