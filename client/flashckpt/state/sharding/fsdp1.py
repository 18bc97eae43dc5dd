"""Describes FSDP1's flat parameters as boxes of the parameters that went into them.

Nothing here communicates.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from flashckpt.state.sharding.flat_ranges import Flat, Member, RankSets
from flashckpt.state.sharding.shard_spec import Sharded, group_ranks
from flashckpt.torch_private.fsdp1 import Handle, is_flat_parameter, is_flattened_parameter
from flashckpt.torch_private.modules import parameters_of
from flashckpt.torch_private.tensors import base_of
from flashckpt_proto.errors import UnsupportedValueError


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
_RANK_SETS: "weakref.WeakKeyDictionary[Any, dict[Any, RankSets]]" = weakref.WeakKeyDictionary()  # by group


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
    ranks = _rank_sets(handle)
    return [Member.of(*held, ranks) for held in handle.ranges()]


def _rank_sets(handle: Handle) -> RankSets:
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
