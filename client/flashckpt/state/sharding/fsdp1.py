"""FSDP1's flat parameters, as boxes of the parameters that went into them. Nothing here communicates.

All of FSDP1's private names are here.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from flashckpt.state.sharding.boxes import Box, flat_boxes
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, ShardSpec, group_ranks
from flashckpt_proto.errors import UnsupportedValueError

WRAPPED, FLAT_PARAMETER = "_fsdp_wrapped_module", "_flat_param"
_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_HOOKS_MODULE = "torch.distributed.fsdp._state_dict_utils"
_Spread = tuple[Ranks, Ranks, Ranks]  # the sharers, replicas and holders


@dataclass(frozen=True, eq=False)
class Member:
    """One of the parameters in a flat parameter, and this rank's range of it."""

    cut: ShardSpec
    strides: tuple[int, ...]
    starts: tuple[int, ...]  # of each box, in the range
    offset: int  # of the range, in the rank's flat shard
    count: int

    def view(self, tensor: torch.Tensor, offset: int) -> Sharded:
        """The range lies in `tensor` from `offset` on."""
        if tensor.ndim != 1:  # NO_SHARD leaves parameters their shapes
            return Sharded(self.cut, tensor.dtype, [tensor.detach()] if self.count else [])
        step = tensor.stride(0)
        strides = self.strides if step == 1 else [stride * step for stride in self.strides]
        base = int(tensor.storage_offset()) + offset * step
        boxes = zip(self.cut.boxes, self.starts)
        parts = [tensor.as_strided(box.sizes, strides, base + start * step) for box, start in boxes]
        return Sharded(self.cut, tensor.dtype, parts)


class Flat(NamedTuple):
    """What an optimizer's parameter stands for: one member with `use_orig_params`, else all of a unit's."""

    members: Sequence[Member]
    offsets: Sequence[int]  # of their ranges, in the parameter and in state of its shape
    shape: tuple[int, ...]  # of the parameter on this rank
    original: bool

    def views(self, tensor: torch.Tensor) -> list[Sharded]:
        return [member.view(tensor, offset) for member, offset in zip(self.members, self.offsets)]


class Unit:
    """One FSDP1 wrapper that has parameters of its own."""

    def __init__(self, wrapper: Any, name: str) -> None:
        self._handle = wrapper._handle
        self.flat = flat = self._handle.flat_param
        if self._handle._training_state.name == "SUMMON_FULL_PARAMS":
            raise _refusal(name, "is inside `summon_full_params`. Leave that first")
        if self._handle not in _MEMBERS:
            _MEMBERS[self._handle] = _members(wrapper, name)
        self._members = _MEMBERS[self._handle]
        self._shard = flat._local_shard if hasattr(flat, "_local_shard") else flat.detach()
        self._strays: list[tuple[Member, Sharded]] = []
        if flat._params is None:
            self._values = [member.view(self._shard, member.offset) for member in self._members]
        else:
            self._values = list(map(self._original, self._members, flat._params))

    def places(self) -> Iterator[tuple[nn.Module, str, Member, Sharded]]:
        """Each module's parameter, by name. A tied one has several places."""
        found = {}
        for (name, module, _), member, value in zip(self.flat._param_infos, self._members, self._values):
            found[module, name] = member, value
            yield module, name, member, value
        for name, module, _, first_name, first_module, _ in self.flat._shared_param_infos:
            yield module, name, *found[first_module, first_name]

    def flats(self) -> dict[int, Flat]:
        """By the identity of what an optimizer may have."""
        if self.flat._params is None:
            offsets = [member.offset for member in self._members]
            return {id(self.flat): Flat(self._members, offsets, tuple(self._shard.shape), False)}
        whole = not self._handle.uses_sharded_strategy
        return {
            id(parameter): Flat([member], [0], member.cut.shape if whole else (member.count,), True)
            for parameter, member in zip(self.flat._params, self._members)
        }

    def settle(self) -> None:
        """After a restore. A forward pass may have left gathered parameters, which the next would reuse."""
        for member, value in self._strays:
            for ours, theirs in zip(member.view(self._shard, member.offset).parts, value.parts):
                ours.copy_(theirs)
        if hasattr(self.flat, "_local_shard"):
            self._handle.reshard(self._handle.uses_sharded_strategy)
            self._handle._prefetched = False

    def _original(self, member: Member, parameter: torch.Tensor) -> Sharded:
        """A parameter whose `data` was replaced is newer than the shard, until the next forward pass."""
        address = self._shard.data_ptr() + member.offset * self._shard.element_size()
        replaced = member.count and parameter.data_ptr() != address and not self._is_gathered()
        if replaced and (parameter.numel(), parameter.dtype) == (member.count, self._shard.dtype):
            self._strays.append((member, value := member.view(parameter.detach(), 0)))
            return value
        return member.view(self._shard, member.offset)

    def _is_gathered(self) -> bool:
        return bool(self._handle._skipped_use_sharded_views or self.flat.shape != self._shard.shape)


_MEMBERS: "weakref.WeakKeyDictionary[Any, list[Member]]" = weakref.WeakKeyDictionary()
_SPREADS: "weakref.WeakKeyDictionary[Any, dict[Any, _Spread]]" = weakref.WeakKeyDictionary()


def has_parameters(wrapper: Any) -> bool:
    return wrapper._handle is not None


def any_managed(modules: Sequence[nn.Module]) -> bool:
    """Both FSDPs mark the modules that they wrap."""
    return any("_is_fsdp_managed_module" in vars(module) for module in modules)


def check_whole(module: nn.Module, units: Sequence[Unit]) -> None:
    """Refuses a module from inside a wrapper, as `fsdp.module` is. Only the wrapper has its parameters."""
    known = {id(p) for unit in units for p in (unit.flat, *(unit.flat._params or ()))}
    strays, originals = [], {}
    for prefix, inner in module.named_modules():
        views = vars(inner) if torch.Tensor in map(type, vars(inner).values()) else {}
        for name, value in (*inner._parameters.items(), *views.items()):
            base = value._base if type(value) is torch.Tensor else value
            if isinstance(base, torch.Tensor) and id(base) not in known:
                if "_is_flat_param" in vars(base):
                    strays.append(f"{prefix}.{name}")
                elif "_fsdp_flattened" in vars(base):
                    originals[f"{prefix}.{name}"] = base.ndim
    # Originals have their own shapes, and are whole, under NO_SHARD and in `summon_full_params`.
    if strays := strays or (list(originals) if set(originals.values()) == {1} else []):
        raise UnsupportedValueError(
            f"{strays[0].lstrip('.')} of a {type(module).__name__} belongs to an FSDP wrapper around that "
            "module. Put the wrapper in the state, not its `.module` or a part of it."
        )


def buffer_dtypes(wrapper: Any) -> dict[int, torch.dtype]:
    """By identity, what the buffers were before mixed precision cast them in the first forward pass."""
    if (cast := wrapper.mixed_precision.buffer_dtype) is None:
        return {}
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    before = wrapper._buffer_name_to_orig_dtype
    buffers = ((name, buffer) for name, buffer in wrapper.named_buffers() if buffer.dtype == cast)
    return {id(buffer): before.get(clean_tensor_name(name), cast) for name, buffer in buffers}


@contextmanager
def muted(wrappers: Sequence[nn.Module]) -> Iterator[None]:
    """Takes off the hooks through which `state_dict` and `load_state_dict` would gather the parameters."""
    taken = [(vars(wrapper), name, vars(wrapper)[name]) for wrapper in wrappers for name in _HOOKS]
    try:
        for attributes, name, hooks in taken:
            attributes[name] = OrderedDict(
                (key, hook)
                for key, hook in hooks.items()
                if getattr(getattr(hook, "hook", hook), "__module__", None) != _HOOKS_MODULE
            )
        yield
    finally:
        for attributes, name, hooks in taken:
            attributes[name] = hooks


def _members(wrapper: Any, name: str) -> list[Member]:
    flat, ranks, members = wrapper._handle.flat_param, _spread(wrapper), []
    if any(extension is not None for extension in flat._param_extensions):
        raise _refusal(
            name, "wraps tensor-parallel parameters. Use its sharded `state_dict`, or `fully_shard`"
        )
    for shape, strides, info in zip(flat._shapes, flat._strides, flat._shard_param_infos):
        start, count = (info.intra_param_start_idx, info.numel_in_shard) if info.in_shard else (0, 0)
        boxes = _boxes(shape, strides, start, start + count)
        starts = tuple(sum(map(int.__mul__, box.offsets, strides)) - start for box in boxes)
        members.append(
            Member(ShardSpec(tuple(shape), boxes, *ranks), strides, starts, info.offset_in_shard or 0, count)
        )
    return members


def _boxes(shape: Sequence[int], strides: Sequence[int], start: int, end: int) -> tuple[Box, ...]:
    """A channels-last parameter is flattened in the order of its memory."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    back = [order.index(dim) for dim in range(len(shape))]
    boxes = flat_boxes(tuple(shape[dim] for dim in order), start, end)
    return tuple(Box(*(tuple(values[at] for at in back) for values in box)) for box in boxes)


def _spread(wrapper: Any) -> _Spread:
    """All units of a model get the same objects."""
    handle, rank = wrapper._handle, dist.get_rank()
    across = group_ranks(wrapper._inter_node_pg) if "HYBRID" in handle._sharding_strategy.name else (rank,)
    known = _SPREADS.setdefault(handle.process_group, {})
    if (key := (handle.uses_sharded_strategy, across)) not in known:
        group = group_ranks(handle.process_group)
        sharers, replicas = (group, across) if handle.uses_sharded_strategy else (across, group)
        # A rank knows only its own row and column of the grid.
        holders = sorted(sharer + replica - rank for sharer in sharers for replica in replicas)
        everyone = range(dist.get_world_size())
        known[key] = sharers, replicas, tuple(everyone if len(holders) == len(everyone) else holders)
    return known[key]


def _refusal(name: str, reason: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"The FSDP module {name.rstrip('.') or 'at the root'} {reason}.")
