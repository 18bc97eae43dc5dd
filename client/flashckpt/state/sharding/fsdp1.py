"""Describes FSDP1's flat parameters as boxes of the parameters that went into them.

Nothing here communicates.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from flashckpt.state.sharding.boxes import Box, flat_boxes
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, ShardSpec, group_ranks
from flashckpt.torch_private.fsdp1 import Handle, is_flat_parameter, is_flattened_parameter
from flashckpt.torch_private.modules import parameters_of
from flashckpt.torch_private.tensors import base_of
from flashckpt_proto.errors import UnsupportedValueError

_RankSets = tuple[Ranks, Ranks, Ranks]  # the last three fields of a ShardSpec


@dataclass(frozen=True, eq=False)
class Member:
    """One of the parameters in a flat parameter, and this rank's range of it."""

    spec: ShardSpec
    strides: tuple[int, ...]
    starts: tuple[int, ...]  # of each box, in the range
    offset: int  # of the range, in the rank's flat shard
    count: int  # of the range's elements

    def view(self, tensor: torch.Tensor, offset: int) -> Sharded:
        """Returns the boxes of the range as views of `tensor`, in which the range starts at `offset`."""
        if tensor.ndim != 1:  # NO_SHARD leaves parameters their shapes
            return Sharded(self.spec, tensor.dtype, [tensor.detach()] if self.count else [])
        step = tensor.stride(0)
        strides = self.strides if step == 1 else [stride * step for stride in self.strides]
        base = int(tensor.storage_offset()) + offset * step
        boxes = zip(self.spec.boxes, self.starts)
        parts = [tensor.as_strided(box.sizes, strides, base + start * step) for box, start in boxes]
        return Sharded(self.spec, tensor.dtype, parts)


class Flat(NamedTuple):
    """What an optimizer's parameter stands for: one member with `use_orig_params`, else all of a unit's."""

    members: Sequence[Member]
    offsets: Sequence[int]  # of their ranges, in the parameter and in state of its shape
    shape: tuple[int, ...]  # of the parameter on this rank
    original: bool  # `use_orig_params` is on

    def views(self, tensor: torch.Tensor) -> list[Sharded]:
        """Returns each member's boxes in a tensor that is laid out like the parameter."""
        return [member.view(tensor, offset) for member, offset in zip(self.members, self.offsets)]


class Unit:
    """One FSDP1 wrapper that has parameters of its own. `name` is its prefix, for messages."""

    def __init__(self, handle: Handle, name: str) -> None:
        if handle.is_summoned:
            raise _refusal(name, "is inside `summon_full_params`. Leave that first")
        if handle.raw not in _MEMBERS:
            _MEMBERS[handle.raw] = _members(handle, name)
        self.handle, self._members, self._shard = handle, _MEMBERS[handle.raw], handle.local_shard()
        self._replaced: list[tuple[Member, Sharded]] = []  # originals that are no longer views of the shard
        if handle.original_parameters is None:
            self._views = [member.view(self._shard, member.offset) for member in self._members]
        else:
            self._views = list(map(self._view_of_original, self._members, handle.original_parameters))

    def parameters(self) -> Iterator[tuple[nn.Module, str, Member, Sharded]]:
        """Yields each flattened parameter with its module and its name there. A tied one comes again."""
        for module, name, index in self.handle.owners():
            yield module, name, self._members[index], self._views[index]

    def flats(self) -> dict[int, Flat]:
        """Returns what each parameter that an optimizer may have stands for, by its `id`."""
        handle = self.handle
        if handle.original_parameters is None:
            offsets = [member.offset for member in self._members]
            return {id(handle.flat_parameter): Flat(self._members, offsets, tuple(self._shard.shape), False)}
        return {
            id(parameter): Flat(
                [member], [0], (member.count,) if handle.is_sharded else member.spec.shape, True
            )
            for parameter, member in zip(handle.original_parameters, self._members)
        }

    def finish_restore(self) -> None:
        """Brings the shard up to date, and drops the gathered parameters that a forward pass would reuse."""
        for member, view in self._replaced:
            for in_shard, filled in zip(member.view(self._shard, member.offset).parts, view.parts):
                in_shard.copy_(filled)
        self.handle.drop_gathered()

    def _view_of_original(self, member: Member, parameter: torch.Tensor) -> Sharded:
        """Returns a parameter's boxes. If its `data` was replaced, it is newer than the shard for now."""
        address = self._shard.data_ptr() + member.offset * self._shard.element_size()
        replaced = member.count and parameter.data_ptr() != address and not self.handle.is_gathered()
        if replaced and (parameter.numel(), parameter.dtype) == (member.count, self._shard.dtype):
            self._replaced.append((member, view := member.view(parameter.detach(), 0)))
            return view
        return member.view(self._shard, member.offset)


_MEMBERS: "weakref.WeakKeyDictionary[Any, list[Member]]" = weakref.WeakKeyDictionary()  # by torch's handle
_RANK_SETS: "weakref.WeakKeyDictionary[Any, dict[Any, _RankSets]]" = weakref.WeakKeyDictionary()  # by group


def check_not_inside_wrapper(module: nn.Module, units: Sequence[Unit]) -> None:
    """Refuses a module from inside a wrapper, as `fsdp.module` is. Only the wrapper has its parameters."""
    handles = [unit.handle for unit in units]
    known = {
        id(p) for handle in handles for p in (handle.flat_parameter, *(handle.original_parameters or ()))
    }
    outside, original_ndims = [], {}
    for prefix, inner in module.named_modules():
        views = vars(inner) if torch.Tensor in map(type, vars(inner).values()) else {}
        for name, value in (*parameters_of(inner).items(), *views.items()):
            base = base_of(value) if type(value) is torch.Tensor else value
            if isinstance(base, torch.Tensor) and id(base) not in known:
                if is_flat_parameter(base):
                    outside.append(f"{prefix}.{name}")
                elif is_flattened_parameter(base):
                    original_ndims[f"{prefix}.{name}"] = base.ndim
    # Originals have their own shapes, and are whole, under NO_SHARD and in `summon_full_params`.
    if not outside and set(original_ndims.values()) == {1}:
        outside = list(original_ndims)
    if outside:
        raise UnsupportedValueError(
            f"{outside[0].lstrip('.')} of a {type(module).__name__} belongs to an FSDP wrapper around that "
            "module. Put the wrapper in the state, not its `.module` or a part of it."
        )


def _members(handle: Handle, name: str) -> list[Member]:
    if handle.has_tensor_parallel_parameters:
        raise _refusal(
            name, "wraps tensor-parallel parameters. Use its sharded `state_dict`, or `fully_shard`"
        )
    ranks, members = _rank_sets(handle), []
    for shape, strides, start, count, offset in handle.ranges():
        boxes = _boxes(shape, strides, start, start + count)
        starts = tuple(sum(map(int.__mul__, box.offsets, strides)) - start for box in boxes)
        members.append(Member(ShardSpec(tuple(shape), boxes, *ranks), strides, starts, offset, count))
    return members


def _boxes(shape: Sequence[int], strides: Sequence[int], start: int, end: int) -> tuple[Box, ...]:
    """Returns the boxes of a range. A channels-last parameter is flattened in the order of its memory."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    back = [order.index(dim) for dim in range(len(shape))]
    boxes = flat_boxes(tuple(shape[dim] for dim in order), start, end)
    return tuple(Box(*(tuple(values[at] for at in back) for values in box)) for box in boxes)


def _rank_sets(handle: Handle) -> _RankSets:
    """Returns the ranks that shard a unit, replicate it and hold it. All units get the same objects."""
    rank, replica_group = dist.get_rank(), handle.replica_group
    across = (rank,) if replica_group is None else group_ranks(replica_group)
    known = _RANK_SETS.setdefault(handle.shard_group, {})
    if (key := (handle.is_sharded, across)) not in known:
        group = group_ranks(handle.shard_group)
        shard_ranks, replica_ranks = (group, across) if handle.is_sharded else (across, group)
        # A rank knows only its own row and column of the grid.
        grid = sorted(one + other - rank for one in shard_ranks for other in replica_ranks)
        world = range(dist.get_world_size())
        known[key] = shard_ranks, replica_ranks, tuple(world if len(grid) == len(world) else grid)
    return known[key]


def _refusal(name: str, reason: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"The FSDP module {name.rstrip('.') or 'at the root'} {reason}.")
