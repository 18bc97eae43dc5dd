"""The private names of FSDP1 (`FullyShardedDataParallel`). Nothing here communicates."""

import importlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from flashckpt.torch_private import modules
from flashckpt.torch_private.checks import LazyClass, missing_name, require, require_used_by

WRAPPER = LazyClass("torch.distributed.fsdp", "FullyShardedDataParallel")
WRAPPED_CHILD = "_fsdp_wrapped_module"
FLAT_PARAMETER = "_flat_param"  # its name in the wrapped module, without `use_orig_params`
HOOKS = (*modules.SAVE_HOOKS, *modules.LOAD_HOOKS)
_HOOKS_MODULE = "torch.distributed.fsdp._state_dict_utils"
_MANAGED, _FLAT, _FLATTENED = "_is_fsdp_managed_module", "_is_flat_param", "_fsdp_flattened"
_OF_HANDLE = ("_training_state", "_sharding_strategy", "_prefetched", "_skipped_use_sharded_views")
_OF_FLAT_PARAMETER = (
    "_params",
    "_param_infos",
    "_shared_param_infos",
    "_shard_param_infos",
    "_param_extensions",
    "_shapes",
    "_strides",
)


class ParameterRange(NamedTuple):
    """This rank's range of one of the parameters that went into a flat parameter."""

    shape: torch.Size
    strides: tuple[int, ...]
    start: int  # in the parameter, in the order of its memory
    numel: int
    offset: int  # in this rank's shard of the flat parameter


class Handle:
    """The flat parameter of one wrapper, with what FSDP1 knows of it."""

    def __init__(self, wrapper: Any) -> None:
        require(wrapper._handle, "flat_param", "reshard", "uses_sharded_strategy", *_OF_HANDLE)
        require(wrapper._handle.flat_param, *_OF_FLAT_PARAMETER)
        self._wrapper = wrapper
        self.raw = wrapper._handle  # torch's own object, which lives as long as the wrapper
        self.flat_parameter = self.raw.flat_param
        self.is_sharded: bool = self.raw.uses_sharded_strategy
        self.original_parameters: list[nn.Parameter] | None = self.flat_parameter._params

    @property
    def is_summoned(self) -> bool:
        """Whether the script is inside `summon_full_params`."""
        return bool(self.raw._training_state.name == "SUMMON_FULL_PARAMS")

    @property
    def has_tensor_parallel_parameters(self) -> bool:
        return any(extension is not None for extension in self.flat_parameter._param_extensions)

    @property
    def shard_group(self) -> Any:
        return self.raw.process_group

    @property
    def replica_group(self) -> Any | None:
        """The process group across nodes, under hybrid sharding."""
        if "HYBRID" not in self.raw._sharding_strategy.name:
            return None
        require(self._wrapper, "_inter_node_pg")
        return self._wrapper._inter_node_pg

    def local_shard(self) -> torch.Tensor:
        """Returns this rank's shard, which is the flat parameter itself until the first forward pass."""
        flat = self.flat_parameter
        shard: torch.Tensor = flat._local_shard if hasattr(flat, "_local_shard") else flat.detach()
        return shard

    def is_gathered(self) -> bool:
        """Returns whether the original parameters are views of the gathered parameter, not of the shard."""
        return bool(
            self.raw._skipped_use_sharded_views or self.flat_parameter.shape != self.local_shard().shape
        )

    def ranges(self) -> Iterator[ParameterRange]:
        flat = self.flat_parameter
        for shape, strides, info in zip(flat._shapes, flat._strides, flat._shard_param_infos):
            if info.in_shard:
                start, numel, offset = info.intra_param_start_idx, info.numel_in_shard, info.offset_in_shard
                yield ParameterRange(shape, strides, start, numel, offset)
            else:
                yield ParameterRange(shape, strides, 0, 0, 0)

    def owners(self) -> Iterator[tuple[nn.Module, str, int]]:
        """Yields a module, a parameter's name in it, and that parameter's index. A tied one comes again."""
        indexes = {}
        for index, (name, module, _) in enumerate(self.flat_parameter._param_infos):
            indexes[module, name] = index
            yield module, name, index
        for name, module, _, first_name, first_module, _ in self.flat_parameter._shared_param_infos:
            yield module, name, indexes[first_module, first_name]

    def drop_gathered(self) -> None:
        """Makes the next forward pass gather the parameters again."""
        if hasattr(self.flat_parameter, "_local_shard"):
            self.raw.reshard(self.is_sharded)
            self.raw._prefetched = False


def handle_of(wrapper: Any) -> Handle | None:
    """Returns the wrapper's handle, or None if all its parameters are in wrappers below it."""
    require(wrapper, "_handle", WRAPPED_CHILD)
    return None if wrapper._handle is None else Handle(wrapper)


def any_managed(submodules: Sequence[nn.Module]) -> bool:
    """Returns whether FSDP1 or FSDP2 wraps any of them. Call it only once FSDP has been imported."""
    _check_marks()
    return any(_MANAGED in vars(module) for module in submodules)


def is_flat_parameter(tensor: torch.Tensor) -> bool:
    return _FLAT in vars(tensor)


def is_flattened_parameter(tensor: torch.Tensor) -> bool:
    """Returns whether it is an original parameter that went into a flat one."""
    return _FLATTENED in vars(tensor)


def uncast_buffer_dtypes(wrapper: Any) -> dict[int, torch.dtype]:
    """Returns, by the buffer's id, its dtype before mixed precision cast it in the first forward pass."""
    if (cast := wrapper.mixed_precision.buffer_dtype) is None:
        return {}
    require(wrapper, "_buffer_name_to_orig_dtype")
    before = wrapper._buffer_name_to_orig_dtype
    clean_name = _private("_common_utils", "clean_tensor_name")
    buffers = ((name, buffer) for name, buffer in wrapper.named_buffers() if buffer.dtype == cast)
    return {id(buffer): before.get(clean_name(name), cast) for name, buffer in buffers}


@contextmanager
def without_gathering_hooks(wrappers: Sequence[nn.Module]) -> Iterator[None]:
    """Takes off the hooks through which `state_dict` and `load_state_dict` would gather the parameters."""
    taken = [(vars(wrapper), name, vars(wrapper)[name]) for wrapper in wrappers for name in HOOKS]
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


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"torch.distributed.fsdp.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise missing_name(f"torch.distributed.fsdp.{module}.{name}") from error


@cache
def _check_marks() -> None:
    """Checks the names whose absence from an object has a meaning, and so would raise nothing."""
    _private("_state_dict_utils", "_post_state_dict_hook")
    require_used_by(_private("_dynamo_utils", "_annotate_modules_for_dynamo"), _MANAGED)
    flat_parameter = _private("_flat_param", "FlatParameter")
    require_used_by(flat_parameter.__new__, _FLAT)
    if "_local_shard" not in flat_parameter.__annotations__:
        raise missing_name("FlatParameter._local_shard")
    require(_private("_common_utils", "HandleTrainingState"), "SUMMON_FULL_PARAMS")
    for constant, value in (("FSDP_FLATTENED", _FLATTENED), ("FSDP_WRAPPED_MODULE", WRAPPED_CHILD)):
        if _private("_common_utils", constant) != value:
            raise missing_name(f"FSDP's {value}")
