"""Takes a tensor subclass apart into plain tensors and a description, and puts it together again.

A *wrapper* has its values in one plain tensor of its own shape and dtype, as torchao's float8 weights do.
It is saved as that tensor, and so reshards and loads as any other. A *composite*, such as a quantized tensor
with its scales, is saved as all its inner tensors.
"""

from typing import Any, NamedTuple

import torch

from flashckpt.state import tensors
from flashckpt.state.classes import ClassFinder, name_of


class Parts(NamedTuple):
    """What `__tensor_flatten__` says of one tensor."""

    inner: dict[str, Any]
    description: list[Any]  # the class, the context, the shape, the strides and the dtype


def can_flatten(tensor: torch.Tensor) -> bool:
    return _has_protocol(type(tensor)) and not tensor.is_nested


def flatten(tensor: Any) -> Parts:
    names, context = tensor.__tensor_flatten__()
    description = [name_of(type(tensor)), context, tuple(tensor.shape), tensor.stride(), tensor.dtype]
    return Parts({name: getattr(tensor, name) for name in names}, description)


def unflatten(inner: dict[str, Any], description: Any, classes: ClassFinder) -> torch.Tensor | None:
    """Returns the tensor that `flatten` took apart, or None if the program lacks its class."""
    name, context, shape, strides, _ = description
    if (kind := classes.find(name, _has_protocol)) is None:
        return None
    made: torch.Tensor = kind.__tensor_unflatten__(inner, context, torch.Size(shape), strides)
    return made


def unwrap(tensor: Any) -> tuple[torch.Tensor, list[Any] | None] | None:
    """Returns the plain tensor with a wrapper's values and what `wrap` needs, or None for a composite."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:  # it has memory of its own
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        if isinstance(tensor, torch.nn.Parameter):  # a state dict would have it as a plain tensor too
            return plain, None
        return plain, [name_of(type(tensor)), None, vars(tensor)]
    if not can_flatten(tensor):
        return None
    inner, (kind, context, *_) = flatten(tensor)
    alike = [name for name, part in inner.items() if _has_same_values(part, tensor)]
    # What `detach` drops is a cache, such as float8's precomputed scale. A state dict lacks it too.
    if len(alike) != 1 or (len(inner) > 1 and list(flatten(tensor.detach()).inner) != alike):
        return None
    return inner[alike[0]], [kind, alike[0], context]


def wrap(plain: torch.Tensor, description: Any, classes: ClassFinder) -> torch.Tensor:
    """Returns the wrapper that `unwrap` described, around `plain`. Without its class, it returns `plain`."""
    name, inner_name, context = description
    if inner_name is not None:
        made = unflatten({inner_name: plain}, [name, context, plain.shape, plain.stride(), None], classes)
        return plain if made is None else made
    if (kind := classes.find(name, _is_tensor_class)) is None:
        return plain
    view: torch.Tensor = plain.as_subclass(kind)
    vars(view).update(context)
    return view


def _has_same_values(part: Any, tensor: torch.Tensor) -> bool:
    return tensors.is_dense(part) and (part.shape, part.dtype) == (tensor.shape, tensor.dtype)


def _is_tensor_class(kind: type) -> bool:
    return issubclass(kind, torch.Tensor)


def _has_protocol(kind: type) -> bool:
    methods = ("__tensor_flatten__", "__tensor_unflatten__")
    return _is_tensor_class(kind) and all(hasattr(kind, name) for name in methods)
