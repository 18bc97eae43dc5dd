"""Puts a saved plain value into the live one, because the script may hold that under another name."""

import argparse
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from flashckpt.state import generators
from flashckpt.state.containers import MAPPINGS, SCALARS

_TRAINED = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer)
_DEPTH = 3


def refill(live: Any, value: Any, actions: list[Callable[[], object]]) -> Any:
    """Adds the actions that put `value` into `live`, and returns what should then stand where `live` does."""
    kind = type(live)
    if not (kind is type(value) or (kind in MAPPINGS and type(value) in MAPPINGS)):
        return value
    if kind in (list, bytearray) or (kind is deque and live.maxlen == value.maxlen):
        actions += [live.clear, partial(live.extend, value)]
    elif kind is set or kind in MAPPINGS:
        actions += [live.clear, partial(live.update, value)]
        return live if kind is type(value) or kind is not dict else value
    elif kind in generators.KINDS and generators.algorithm(live) == generators.algorithm(value):
        actions.append(partial(generators.set_state, live, generators.state_of(value)))
    elif kind in (argparse.Namespace, SimpleNamespace) or _is_mutable_record(live):
        refill(vars(live), vars(value), actions)
    else:
        return value
    return live


def hides_trained(live: Any, depth: int = _DEPTH) -> bool:
    """Returns whether a module, parameter or optimizer lies inside, where a restore cannot fill it."""
    if type(live) in SCALARS or isinstance(live, _TRAINED):
        return isinstance(live, _TRAINED)
    if isinstance(live, dict | UserDict):
        items: Any = live.values()
    elif isinstance(live, list | tuple):
        items = live
    elif dataclasses.is_dataclass(type(live)):
        items = [getattr(live, field.name, None) for field in dataclasses.fields(live)]
    else:
        items = getattr(live, "__dict__", {}).values()
    return depth > 0 and any(hides_trained(item, depth - 1) for item in items)


def _is_mutable_record(live: Any) -> bool:
    """Returns whether it is a dataclass that is not frozen, and keeps all it has in its `__dict__`."""
    kind = type(live)
    if not dataclasses.is_dataclass(kind) or vars(kind).get("__slots__") or isinstance(live, dict | list):
        return False
    return hasattr(live, "__dict__") and not getattr(kind, "__dataclass_params__").frozen  # noqa: B009
