"""Asks every object in a state for its contents, once: a `state_dict` may be collective, or costly."""

from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from flashckpt.state import optimizers, values
from flashckpt.state.loaders import LoaderState, is_stateful_loader
from flashckpt.state.modules import ModuleState
from flashckpt.state.sharding.shard_spec import Ranks, Sharded
from flashckpt_proto.errors import UnsupportedValueError, UsageError
from flashckpt_proto.formats.tree import MAX_DEPTH, KeyPath, dotted

MAPPINGS: dict[type, str] = {kind: kind.__name__ for kind in (dict, OrderedDict, defaultdict, Counter)}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple"}
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_LEAVES = SCALARS | {torch.Tensor, nn.Parameter, np.ndarray}


class StateDictCache:
    def __init__(self, state: Any) -> None:
        self.state = state
        self.contents: dict[int, Any] = {}  # by the object's identity
        self.replicas: dict[int, Ranks] = {}  # by the parameter's
        self._objects: list[Any] = []  # so that no identity is used twice
        self._modules: list[tuple[KeyPath, ModuleState]] = []
        self._scan(state, ())
        for content in self.contents.values():
            if isinstance(content, optimizers.OptimizerState):
                content.name_parameters(self._modules)

    def holds(self, value: Any, kinds: Any) -> bool:
        """Whether `value` is, or has anywhere inside it, a stateful object or one of `kinds`."""
        if isinstance(value, kinds) or id(value) in self.contents:
            return True
        if type(value) not in MAPPINGS and type(value) not in SEQUENCES:
            return False
        items = value.values() if type(value) in MAPPINGS else value
        return not SCALARS.issuperset(map(type, items)) and any(self.holds(item, kinds) for item in items)

    def _scan(self, value: Any, path: tuple[Any, ...]) -> None:
        if len(path) >= MAX_DEPTH:
            raise UnsupportedValueError(
                f"{dotted(path[:5])} contains itself, or is over {MAX_DEPTH} levels deep."
            )
        if type(value) in MAPPINGS or type(value) in SEQUENCES:
            mapping = type(value) in MAPPINGS
            if not _LEAVES.issuperset(map(type, value.values() if mapping else value)):
                for key, child in value.items() if mapping else enumerate(value):
                    if type(child) not in _LEAVES:
                        self._scan(child, (*path, key))
        elif id(value) not in self.contents and _is_stateful(value):
            self._objects.append(value)
            self.contents[id(value)] = content = _content(value)
            if isinstance(content, ModuleState):
                self._modules.append((path, content))
                self.replicas.update(content.replicas)
            else:
                self._scan(content, path)


def not_a_state(state: Any) -> UsageError:
    advice = values.plain_form(state) or "Put it in a dict"
    return UsageError(
        f"A state must be a plain dict, a list or a module, not {type(state).__name__}. {advice}."
    )


def _is_stateful(value: Any) -> bool:
    if isinstance(value, torch.Tensor | Sharded | type):
        return False
    with suppress(KeyError):  # from a dict that offers its keys as attributes
        return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    return False


def _content(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return ModuleState(value)
    if is_stateful_loader(value):
        return LoaderState(value)
    return optimizers.describe(value) if isinstance(value, Optimizer) else value.state_dict()
