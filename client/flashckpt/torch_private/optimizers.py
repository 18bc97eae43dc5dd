"""The private names of `torch.optim.Optimizer`."""

from torch.optim import Optimizer

from flashckpt.torch_private.checks import LazyClass, require, require_used_by

ZERO_REDUNDANCY = LazyClass("torch.distributed.optim", "ZeroRedundancyOptimizer")
_STATE_DICT_HOOKS = (
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)

# Making an optimizer would import dynamo, so the names are looked for in the code that sets them.
require(Optimizer, "profile_hook_step", "_patch_step_function")
require_used_by(Optimizer._patch_step_function, "hooked")
for _name in _STATE_DICT_HOOKS:
    require_used_by(Optimizer.__init__, _name)

# The code of torch's wrapper around every `step`. A frame that runs it is inside a step.
STEP_WRAPPER_CODE = Optimizer.profile_hook_step(require).__code__


def has_state_dict_hooks(optimizer: Optimizer) -> bool:
    """Returns whether it has hooks on `state_dict` or `load_state_dict`.

    A subclass that never calls `Optimizer.__init__` has no tables of hooks, and so no hooks.
    """
    return any(getattr(optimizer, name, None) for name in _STATE_DICT_HOOKS)


def step_runs_hooks(optimizer: Optimizer) -> bool:
    """Returns whether torch has wrapped the optimizer's `step`, so that it calls the step hooks."""
    return bool(getattr(type(optimizer).step, "hooked", False))
