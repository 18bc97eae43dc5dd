"""The private names of `torch.Tensor`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from flashckpt.torch_private.checks import require

require(torch.Tensor, "_version", "_base", "_indices", "_values")
require(torch, "_foreach_copy_", "_make_per_tensor_quantized_tensor", "_make_per_channel_quantized_tensor")
require(torch._C, "_construct_storage_from_data_pointer")

# How often autograd has seen the tensor written. It raises RuntimeError for an inference tensor.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
# The tensor that this one is a view of.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")


def foreach_copy(
    targets: tuple[torch.Tensor, ...], sources: tuple[torch.Tensor, ...], *, non_blocking: bool
) -> None:
    """Copies each source into its target, all in one call."""
    torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a sparse tensor's indices and values. The public methods refuse one that is not coalesced."""
    return tensor._indices(), tensor._values()


def quantized_from_codes(codes: torch.Tensor, scale: Any, zero_point: Any, axis: int | None) -> torch.Tensor:
    """Returns the quantized tensor with these codes. With an `axis`, each channel has its own scale."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(codes, scale, zero_point, axis)


def borrowed_view(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor over the same elements that does not own them.

    It dangles once the real tensor's memory is freed. Read it only while you hold that memory.
    """
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), owner.device, owner.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
