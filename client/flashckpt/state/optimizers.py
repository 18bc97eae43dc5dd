"""A live optimizer's state by parameter name. Nothing here steps it, or casts its state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from flashckpt.state import optional
from flashckpt.state.modules import ModuleState
from flashckpt_proto.formats.tree import KeyPath, dotted

Name = str | int
STATE, GROUPS, PARAMS = "state", "param_groups", "params"


class OptimizerState:
    """`packed` is what `state_dict` gave, if the optimizer has one of its own."""

    def __init__(self, optimizer: Optimizer, packed: dict[str, Any] | None) -> None:
        self.optimizer = optimizer
        self.packed = packed
        self.partial = isinstance(
            optimizer, optional.classes(optional.ZERO)
        )  # each rank has some of the state
        self._local: Any = getattr(optimizer, "optim") if self.partial else optimizer  # noqa: B009
        self.groups = [list(group[PARAMS]) for group in optimizer.param_groups]
        self.parameters: list[torch.Tensor] = [parameter for group in self.groups for parameter in group]
        self.names: dict[int, Name] = {id(p): position for position, p in enumerate(self.parameters)}

    def name_parameters(self, modules: Sequence[tuple[KeyPath, ModuleState]]) -> None:
        """By their names in the state's modules, qualified if that takes several. Else by position."""
        unnamed, found = set(self.names), []
        for path, module in sorted(modules, key=lambda entry: -len(unnamed & entry[1].names.keys())):
            if held := unnamed & module.names.keys():
                found.append((path, module, held))
                unnamed -= held
        for path, module, held in found:
            prefix = f"{dotted(path)}." if len(found) > 1 else ""
            self.names.update((key, prefix + module.names[key]) for key in held)

    def local_parameters(self) -> list[torch.Tensor]:
        """Those whose state this rank keeps."""
        return [parameter for group in self._local.param_groups for parameter in group[PARAMS]]

    def states(self) -> dict[int, Any]:
        """By the parameter's identity."""
        if self.packed is None:
            state = self._local.state
            return {id(p): state[p] for p in self.local_parameters() if p in state}
        state = self.packed[STATE]
        return {id(p): state[key] for p, key in zip(self.parameters, self._packed_keys()) if key in state}

    def settings(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups if self.packed is None else self.packed[GROUPS]
        return [{key: value for key, value in group.items() if key != PARAMS} for group in groups]

    def extras(self) -> dict[str, Any]:
        return {key: value for key, value in (self.packed or {}).items() if key not in (STATE, GROUPS)}

    def load(self, states: dict[int, Any], settings: list[dict[str, Any]], extras: dict[str, Any]) -> None:
        if self.packed is not None:
            return self._load_packed(states, settings, extras)
        self._local.state.clear()
        self._local.state.update((p, states[id(p)]) for p in self.parameters if id(p) in states)
        for optimizer in {self.optimizer, self._local}:
            for group, saved in zip(optimizer.param_groups, settings):
                group.update(saved)

    def _packed_keys(self) -> list[Any]:
        assert self.packed is not None
        return [key for group in self.packed[GROUPS] for key in group[PARAMS]]

    def _load_packed(
        self, states: dict[int, Any], settings: list[dict[str, Any]], extras: dict[str, Any]
    ) -> None:
        assert self.packed is not None
        state = {
            key: states[id(p)] for p, key in zip(self.parameters, self._packed_keys()) if id(p) in states
        }
        groups = [{**group, **saved} for group, saved in zip(self.packed[GROUPS], settings)]
        self.optimizer.load_state_dict({STATE: state, GROUPS: groups, **extras})
        # The base class has cast the state to each parameter's dtype, which loses fp32 moments.
        for parameter in self.parameters:
            loaded, saved = self.optimizer.state.get(parameter), states.get(id(parameter))
            if isinstance(loaded, dict) and isinstance(saved, dict):
                for key, value in saved.items():
                    now = loaded.get(key)
                    tensors = isinstance(now, torch.Tensor) and isinstance(value, torch.Tensor)
                    if now is not None and tensors and now.dtype == parameter.dtype != value.dtype:
                        loaded[key] = value


def describe(optimizer: Optimizer) -> Any:
    """An OptimizerState, or what `state_dict` gave if that has a form of its own."""
    kind = type(optimizer)
    hooks = ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")
    stock = kind.state_dict is Optimizer.state_dict and kind.load_state_dict is Optimizer.load_state_dict
    stock = stock and not any(getattr(optimizer, f"_optimizer_{hook}_hooks", None) for hook in hooks)
    if stock or isinstance(optimizer, optional.classes(optional.ZERO)):
        return OptimizerState(optimizer, None)
    packed = optimizer.state_dict()
    try:
        sizes = [len(group[PARAMS]) for group in packed[GROUPS]]
        keys = {key for group in packed[GROUPS] for key in group[PARAMS]}
        usual = (
            sizes == [len(group[PARAMS]) for group in optimizer.param_groups] and packed[STATE].keys() <= keys
        )
    except (LookupError, TypeError, AttributeError):
        usual = False
    return OptimizerState(optimizer, packed) if usual else packed
