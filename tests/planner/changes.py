"""Changes that a script can make to a model or an optimizer between two saves.

Each takes a `random.Random`, the model and the optimizer. None has to leave the model able to train.
"""

import copy
import types

import torch
from torch import nn

CHANGES = []


def change(function):
    CHANGES.append(function)
    return function


def some_module(rng, model):
    return rng.choice(list(model.modules()))


def some_owner(rng, model, table="_parameters"):
    """Returns a module and the name of one of its parameters or buffers."""
    found = [
        (m, name) for m in model.modules() for name, value in vars(m)[table].items() if value is not None
    ]
    return (
        rng.choice(found) if found else (nn.BatchNorm1d(1), "weight" if "param" in table else "running_var")
    )


def some_state(rng, optimizer):
    return optimizer.state[rng.choice(rng.choice(optimizer.param_groups)["params"])]


def fresh_name(rng):
    return f"n{rng.randrange(10**9)}"


@change
def write_in_place(rng, model, optimizer):
    getattr(*some_owner(rng, model)).data.add_(1)
    for value in some_state(rng, optimizer).values():
        if isinstance(value, torch.Tensor):
            value.data.add_(1)


@change
def replace_parameter(rng, model, optimizer):
    module, name = some_owner(rng, model)
    setattr(module, name, nn.Parameter(torch.randn_like(getattr(module, name))))


@change
def replace_data(rng, model, optimizer):
    parameter = getattr(*some_owner(rng, model))
    made = [torch.randn_like(parameter), torch.randn(rng.randint(1, 9), 3), torch.randn(3, 4).T]
    parameter.data = rng.choice([*made, parameter.data.double(), parameter.data.flatten()[:2]])


@change
def reshape_in_place(rng, model, optimizer):
    tensor = getattr(*some_owner(rng, model, "_buffers"))
    tensor.transpose_(0, -1) if rng.random() < 0.5 else tensor.unsqueeze_(0).squeeze_(-1)


@change
def swap_tensors(rng, model, optimizer):
    parameter = getattr(*some_owner(rng, model))
    torch.utils.swap_tensors(parameter, nn.Parameter(torch.randn_like(parameter)))


@change
def tie_parameters(rng, model, optimizer):
    setattr(*some_owner(rng, model), getattr(*some_owner(rng, model)))


@change
def tie_buffers(rng, model, optimizer):
    setattr(*some_owner(rng, model, "_buffers"), getattr(*some_owner(rng, model, "_buffers")))


@change
def swap_two_parameters(rng, model, optimizer):
    one, other = some_owner(rng, model), some_owner(rng, model)
    first, second = getattr(*one), getattr(*other)
    setattr(*one, second)
    setattr(*other, first)


@change
def add_parameter(rng, model, optimizer):
    value = rng.choice([None, nn.Parameter(torch.randn(3))])
    some_module(rng, model).register_parameter(fresh_name(rng), value)


@change
def remove_parameter(rng, model, optimizer):
    rng.choice([delattr, lambda module, name: setattr(module, name, None)])(*some_owner(rng, model))


@change
def add_buffer(rng, model, optimizer):
    some_module(rng, model).register_buffer(fresh_name(rng), torch.randn(2, 3), persistent=rng.random() < 0.7)


@change
def replace_buffer(rng, model, optimizer):
    module, name = some_owner(rng, model, "_buffers")
    value = rng.choice([torch.ones_like(getattr(module, name)) * rng.randrange(99), torch.randn(5), None])
    module.register_buffer(name, value, persistent=rng.random() < 0.7)


@change
def add_module(rng, model, optimizer):
    some_module(rng, model).add_module(fresh_name(rng), nn.Linear(2, 2))


@change
def swap_rename_or_move_module(rng, model, optimizer):
    parent = rng.choice([module for module in model.modules() if module._modules])
    name = rng.choice(list(parent._modules))
    child = parent._modules[name]
    if rng.random() < 0.5:
        parent._modules[name] = rng.choice([copy.deepcopy(child), nn.BatchNorm1d(3)])
    else:
        del parent._modules[name]
        rng.choice([parent, model])._modules[rng.choice([name, fresh_name(rng)])] = child


@change
def cast(rng, model, optimizer):
    some_module(rng, model).to(rng.choice([torch.bfloat16, torch.float64, torch.float32]))


@change
def change_version(rng, model, optimizer):
    some_module(rng, model)._version = rng.randint(1, 3)


@change
def add_hook(rng, model, optimizer):
    def add_key(module, state, prefix, metadata):
        state[f"{prefix}hooked"] = torch.tensor(len(state))

    def before(module, prefix, keep_vars):
        module.register_buffer("from_hook", torch.full((2,), 7.0))

    module = some_module(rng, model)
    if rng.random() < 0.5:
        return module.register_state_dict_post_hook(add_key).remove
    return module.register_state_dict_pre_hook(before).remove


@change
def override_state_dict(rng, model, optimizer):
    def state_dict(self, *arguments, **options):
        state = nn.Module.state_dict(self, *arguments, **options)
        state[options.get("prefix", "") + "overridden"] = torch.ones(1)
        return state

    module = some_module(rng, model)
    if rng.random() < 0.5:
        module.state_dict = types.MethodType(state_dict, module)
        return lambda: vars(module).pop("state_dict", None)
    methods = rng.choice([{"state_dict": state_dict}, {"get_extra_state": lambda self: {"extra": 1}}])
    stock, module.__class__ = type(module), type("Overriding", (type(module),), methods)
    return lambda: setattr(module, "__class__", stock)


@change
def add_group(rng, model, optimizer):
    parameter = nn.Parameter(torch.randn(4))
    if rng.random() < 0.7:
        some_module(rng, model).register_parameter(fresh_name(rng), parameter)
    optimizer.add_param_group({"params": [parameter], "lr": rng.random()})


@change
def change_setting(rng, model, optimizer):
    value = rng.choice([rng.random(), 1, 1.0, True, 0.0, -0.0, torch.tensor(rng.random()), (1, [2.0])])
    rng.choice(optimizer.param_groups)[rng.choice(["lr", "custom"])] = value


@change
def reorder_group(rng, model, optimizer):
    rng.shuffle(rng.choice(optimizer.param_groups)["params"])


@change
def set_state_entry(rng, model, optimizer):
    state = some_state(rng, optimizer)
    value = rng.choice([torch.randn(3), torch.tensor(rng.random()), rng.randrange(9), None, [torch.ones(1)]])
    state[rng.choice(["step", "exp_avg", "count"])] = value


@change
def remove_state(rng, model, optimizer):
    if state := some_state(rng, optimizer):
        state.popitem() if rng.random() < 0.5 else optimizer.state.pop(rng.choice(list(optimizer.state)))


@change
def swap_two_states(rng, model, optimizer):
    one, other = some_state(rng, optimizer), some_state(rng, optimizer)
    first, second = dict(one), dict(other)
    one.update(second)
    other.update(first)


@change
def add_optimizer_hook(rng, model, optimizer):
    return optimizer.register_state_dict_post_hook(lambda _, state: {**state, "hooked": 3}).remove
