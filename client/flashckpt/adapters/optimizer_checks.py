"""Refuses an optimizer's state that would fit in form, but belongs to another optimizer or parameter."""

import torch

from flashckpt.adapters.interfaces import SavedValue
from flashckpt.state.optimizers import KIND, PARAMS, SHAPE, OptimizerState
from flashckpt_proto.errors import some_of
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import dotted

_DEEPSPEED_ADAMS = {"FusedAdam", "DeepSpeedCPUAdam"}  # it picks one by whether the optimizer is offloaded
# What torch and its schedulers put into any optimizer's groups.
_COMMON_SETTINGS = {
    PARAMS,
    *(
        "param_names",
        "differentiable",
        "initial_lr",
        "max_lr",
        "min_lr",
        "max_momentum",
        "base_momentum",
        "swa_lr",
    ),
}


def check_kind(live: OptimizerState, saved: SavedValue, first_group: SavedValue) -> None:
    """Refuses another algorithm's save, whose settings would replace the live ones. A near one warns."""
    classes, settings = live.kind()
    if KIND in saved.notes:
        with parsing(dotted(saved.path)):
            saved_classes, saved_settings = (list(map(str.__str__, names)) for names in saved.notes[KIND])
        if saved_classes[:1] == classes[:1] or not (classes and saved_classes):
            return
        is_related = classes[0] in saved_classes or saved_classes[0] in classes
        is_related |= {classes[0], saved_classes[0]} == _DEEPSPEED_ADAMS
        differs = not is_related and bool((set(saved_settings) ^ set(settings)) - _COMMON_SETTINGS)
        message = f"was saved from {saved_classes[0]}, and is {classes[0]} here"
    else:  # other tools do not record the class. One version of it rarely both adds and drops settings.
        found = set(map(str, first_group.children()))
        lacking = sorted(set(settings) - found - _COMMON_SETTINGS)
        foreign = sorted(found - set(map(str, live.settings()[0])) - _COMMON_SETTINGS)
        if not (lacking and foreign and classes):
            return
        differs = min(len(lacking), len(foreign)) > 1
        message = f"was saved with {some_of(foreign)} and without {some_of(lacking)}, unlike {classes[0]}"
    if differs and saved.strict:
        saved.reject(f"{message}. Leave it out of the state or, to fill it all the same, pass strict=False")
    else:
        saved.warn(f"{message}. It now has the saved settings and state")


def check_parameter_shape(live: OptimizerState, parameter: torch.Tensor, saved: SavedValue) -> None:
    """Refuses the state of a parameter of another shape.

    State may have any shape, so that alone says little.
    """
    if torch.nn.parameter.is_lazy(parameter) or not saved.branch:
        return
    shape = list(parameter.shape)
    if SHAPE in saved.notes:
        if saved.notes[SHAPE] != shape:
            saved.refuse(f"that of one of {shape}", f"the state of a parameter of {saved.notes[SHAPE]}")
    elif type(saved.path[-1]) is int and _has_elementwise_state(live.optimizer):
        found = [
            child for child in saved.children().values() if child.tensor_type and child.tensor_type.shape
        ]
        if found and not any(child.tensor_type and list(child.tensor_type.shape) == shape for child in found):
            found[0].refuse(f"the state of a parameter of {shape}")


def _has_elementwise_state(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether it is one of torch's own classes that keep a tensor of each parameter's shape."""
    kind = type(optimizer)
    return kind.__module__.startswith("torch.optim") and kind not in (
        torch.optim.Adafactor,
        torch.optim.LBFGS,
    )
