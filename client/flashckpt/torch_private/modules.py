"""The private names of `nn.Module`, of its state dicts, and of the wrappers that add to its keys."""

from collections.abc import Callable, Mapping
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

require(nn.Module(), "_parameters", "_buffers", "_modules", *SAVE_HOOKS, *LOAD_HOOKS)
require(nn.Module().state_dict(), METADATA)
require(nn.modules.module, "_EXTRA_STATE_KEY_SUFFIX")

EXTRA_STATE_SUFFIX: str = nn.modules.module._EXTRA_STATE_KEY_SUFFIX

# A module's own tables, without its descendants'. The public iterators skip None and what is tied.
parameters_of: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")


def metadata_of(state_dict: Mapping[Any, Any]) -> Mapping[str, Any]:
    """Returns what `Module.state_dict` recorded of each submodule, by prefix. Other mappings have nothing."""
    return getattr(state_dict, METADATA, {})


def set_metadata(state_dict: Mapping[Any, Any], metadata: Mapping[str, Any]) -> None:
    setattr(state_dict, METADATA, metadata)
