"""The private names of process groups, DTensor and ShardedTensor."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from flashckpt.torch_private.checks import LazyClass, missing_name, require

DTENSOR = LazyClass("torch.distributed.tensor", "DTensor")
SHARDED_TENSOR = LazyClass("torch.distributed._shard.sharded_tensor", "ShardedTensor")
STRIDED_SHARD = "_StridedShard"  # the name of the placement's class
_HAS_SHARD_ORDER = torch.__version__ >= "2.10"
_spec_of, _local_of, _mesh_of = attrgetter("_spec"), attrgetter("_local_tensor"), attrgetter("mesh")
_layout_of = attrgetter("placements", "tensor_meta", *(["shard_order"] if _HAS_SHARD_ORDER else []))


class DTensorLayout(NamedTuple):
    """How a DTensor is laid out on its mesh."""

    placements: tuple[Any, ...]
    shape: torch.Size
    shard_order: Any  # which mesh dimensions cut each tensor dimension, in order; None for left to right


def store_of(group: "dist.ProcessGroup") -> "dist.Store":
    """Returns the c10d store that the group was made with."""
    require(dist.distributed_c10d, "_get_process_group_store")
    return dist.distributed_c10d._get_process_group_store(group)


def dtensor_parts(tensor: Any) -> tuple[Any, DTensorLayout, torch.Tensor]:
    """Returns a DTensor's mesh, layout and local tensor. `to_local` would cost many times as much."""
    try:
        spec = tensor._spec
        order = spec.shard_order if _HAS_SHARD_ORDER else None
        return spec.mesh, DTensorLayout(spec.placements, spec.shape, order), tensor._local_tensor
    except AttributeError as error:
        raise missing_name(f"DTensor's {error.name}") from error


def same_placements_and_shape(one: Any, other: Any) -> bool:
    """Compares two DTensors.

    Their meshes are taken to be equal: comparing those would grow with the world.
    """
    try:
        a, b = one._spec, other._spec
        return a is b or (a.placements, a.shape) == (b.placements, b.shape)
    except AttributeError as error:
        raise missing_name(f"DTensor's {error.name}") from error


def sharded_tensor_group(tensor: Any) -> Any:
    """Returns the process group that a ShardedTensor is spread over."""
    require(tensor, "_process_group")
    return tensor._process_group


def dtensor_columns(tensors: list[Any]) -> tuple[list[Any], list[Any], list[torch.Tensor]]:
    """Returns the meshes, the layouts and the local tensors of many DTensors, without a Python loop.

    The layouts are only good for comparing.
    """
    try:
        specs = list(map(_spec_of, tensors))
        return list(map(_mesh_of, specs)), list(map(_layout_of, specs)), list(map(_local_of, tensors))
    except AttributeError as error:
        raise missing_name(f"DTensor's {error.name}") from error
