"""The private names of `nn.Module`, of its state dicts, and of the wrappers that add to its keys."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from flashckpt.torch_private.checks import LazyClass, require

COMPILED = LazyClass("torch._dynamo.eval_frame", "OptimizedModule")
COMPILED_CHILD = "_orig_mod"
ACTIVATION_WRAPPER = LazyClass(
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"
)
METADATA = "_metadata"  # the attribute of a state dict that holds each submodule's version
SAVE_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks")
LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

ACTIVATION_WRAPPER_CHILD = "_checkpoint_wrapped_module"
BATCH_COUNTER = "num_batches_tracked"  # all that a norm layer's loader adds, to a state dict of version 1

require(nn.Module(), "_parameters", "_buffers", "_modules", *SAVE_HOOKS, *LOAD_HOOKS)
require(nn.Module(), "_load_from_state_dict", "_version", "_non_persistent_buffers_set")
_NORM_LOADERS = (nn.BatchNorm1d._load_from_state_dict, nn.InstanceNorm1d._load_from_state_dict)
_STOCK_LOADERS = (nn.Module._load_from_state_dict, *_NORM_LOADERS)
require(nn.Module().state_dict(), METADATA)
require(nn.modules.module, "_EXTRA_STATE_KEY_SUFFIX")

EXTRA_STATE_SUFFIX: str = nn.modules.module._EXTRA_STATE_KEY_SUFFIX

# A module's own tables, without its descendants'. The public iterators skip None and what is tied.
parameters_of: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")


version_of: Callable[[nn.Module], int] = attrgetter("_version")


def without_activation_wrappers(name: str) -> str:
    """Returns a submodule's name as it would be without activation checkpointing."""
    return f"{name}.".replace(f"{ACTIVATION_WRAPPER_CHILD}.", "")[:-1]


def persistent_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Returns the module's own parameters and buffers that torch's loader expects, with their names."""
    buffers = [pair for pair in module._buffers.items() if pair[0] not in module._non_persistent_buffers_set]
    return [(name, tensor) for name, tensor in (*module._parameters.items(), *buffers) if tensor is not None]


def is_batch_norm(module: nn.Module) -> bool:
    """Returns whether it has the loader of torch's norm layers."""
    return type(module)._load_from_state_dict in _NORM_LOADERS


def has_loading_logic(module: nn.Module) -> bool:
    """Returns whether the module itself has a loader or a load hook that may change what it is given.

    The hooks of torch's parallel wrappers do not.
    """
    if getattr(module._load_from_state_dict, "__func__", None) not in _STOCK_LOADERS:
        return True
    hooks = (getattr(hook, "hook", hook) for name in LOAD_HOOKS for hook in getattr(module, name).values())
    return any(not str(getattr(hook, "__module__", "")).startswith("torch.distributed.") for hook in hooks)


@contextmanager
def without_save_hook(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Takes one `state_dict` hook off the modules during the block."""
    tables = [(module, module._state_dict_hooks) for module in modules]
    try:
        for module, hooks in tables:
            vars(module)["_state_dict_hooks"] = {key: its for key, its in hooks.items() if its is not hook}
        yield
    finally:
        for module, hooks in tables:
            vars(module)["_state_dict_hooks"] = hooks


def metadata_of(state_dict: Mapping[Any, Any]) -> Mapping[str, Any]:
    """Returns what `Module.state_dict` recorded of each submodule, by prefix. Other mappings have nothing."""
    return getattr(state_dict, METADATA, {})


def set_metadata(state_dict: Mapping[Any, Any], metadata: Mapping[str, Any]) -> None:
    setattr(state_dict, METADATA, metadata)
