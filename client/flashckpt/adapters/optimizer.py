"""The adapter for `torch.optim.Optimizer`."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from flashckpt.adapters.base import ObjectAdapter, Stepped, refusal, tensor_adapter
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.adapters.module import ModuleAdapter
from flashckpt.adapters.optimizer_restore import plan_optimizer
from flashckpt.state import fingerprints, optimizers
from flashckpt.state.optimizers import GROUPS, PARAMS, STATE, Name, OptimizerState
from flashckpt.state.sharding.dtensors import is_dtensor
from flashckpt.state.tensors import PLAIN
from flashckpt_proto.formats.tree import Branch, KeyPath, Node, dotted

_NO_PARAMETER = 0  # an `id` that no parameter has


class OptimizerAdapter(ObjectAdapter):
    """Tells an optimizer's state by the names of its parameters, so that it fits any wrapping and sharding.

    An optimizer whose own `state_dict` has an unusual form is treated as any other object with a state.
    """

    @classmethod
    def handles(cls, value: Any) -> bool:
        return isinstance(value, Optimizer)

    def read(self) -> Any:
        """Returns an OptimizerState, or else what the unusual `state_dict` returned."""
        return optimizers.describe(self.value)

    def load(self, contents: Any) -> None:
        self.value.load_state_dict(contents)

    def capture(self, *, use_cache: bool) -> Any:
        return None if self._state else self.contents

    def link(self, others: Sequence[ObjectAdapter]) -> None:
        self._modules = [other for other in others if isinstance(other, ModuleAdapter)]

    @property
    def _state(self) -> OptimizerState | None:
        return self.contents if isinstance(self.contents, OptimizerState) else None

    @cached_property
    def _named_state(self) -> OptimizerState:
        """The state, with its parameters named. That asks the modules for their contents."""
        assert self._state
        self._state.name_parameters([(module.path, module.state) for module in self._modules])
        return self._state

    @property
    def template(self) -> Any:
        return {STATE: {}, GROUPS: None} if self._state else self.contents

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        if not (state := self._state):
            return super().save(tree, path, entry)
        per_parameter, names = tree.cached(
            path, lambda: self._fingerprint, partial(self._add_states, tree, path)
        )
        groups = [{**settings, PARAMS: group} for settings, group in zip(state.settings(), names)]
        rest = tree.add_mapping({GROUPS: groups, **state.extras()}, path).children
        return tree.branch("dict", [STATE, *rest], [per_parameter, *rest.values()])

    @cached_property
    def _fingerprint(self) -> fingerprints.Fingerprint | None:
        assert self._state
        return fingerprints.of_optimizer(self.value) if self._state.packed is None else None

    def _add_states(self, tree: TreeWriter, path: KeyPath) -> tuple[Branch, list[list[Name]]]:
        """Adds each parameter's state. Returns their branch, and the names of each group's parameters."""
        state, nodes = self._named_state, []
        # An optimizer that has its own `state_dict` may keep different state on each rank.
        equal_on_replicas = not state.partial and state.packed is None
        named_states, notes = state.named_states()
        tree.note_copies(state.copies)
        for name, parameter, values, placements in named_states:
            _refuse_composite_tensors(values, (*path, STATE, name))
            entry = tree.entry_for_parameter(parameter if equal_on_replicas else _NO_PARAMETER)
            node = tree.add(values, (*path, STATE, name), entry)
            nodes.append(node._replace(notes=placements) if placements and isinstance(node, Branch) else node)
        branch = tree.branch("dict", [named.name for named in named_states], nodes, notes)
        return branch, list(map(state.names, state.groups))

    def restore(self, saved: SavedValue) -> Any:
        if not self._state:
            return super().restore(saved)
        plan_optimizer(self._named_state, saved)
        return self.value

    def stepped(self) -> Stepped | None:
        if not (state := self._state):
            return None
        if self._fingerprint:
            return Stepped(self.value, self._fingerprint.stepped)
        values = chain.from_iterable([s.values() for s in state.states().values() if isinstance(s, dict)])
        return Stepped(self.value, state.parameters + [v for v in values if isinstance(v, torch.Tensor)])

    def expected_state(self) -> list[tuple[list[torch.Tensor], int]]:
        """Foresees the state of a fresh Adam or SGD."""
        if not self._state or self._state.states() or self._named_state.partial:
            return []
        return [
            ([parameter for parameter in group if parameter.requires_grad], self._moments(settings))
            for group, settings in zip(self._state.groups, self._state.settings())
        ]

    def _moments(self, settings: dict[str, Any]) -> int:
        if isinstance(self.value, torch.optim.Adam):
            return 3 if settings.get("amsgrad") else 2
        return 1 if settings.get("momentum") else 0


def _refuse_composite_tensors(values: Any, path: KeyPath) -> None:
    """Refuses state that an adapter tells as several tensors, since a fresh optimizer has none to fill."""
    if not isinstance(values, dict) or PLAIN.issuperset(map(type, values.values())):
        return
    for key, value in values.items():
        if isinstance(value, torch.Tensor) and not is_dtensor(value) and (adapter := tensor_adapter(value)):
            try:
                is_composite = isinstance(adapter.contents, dict)
            except ValueError:  # the adapter's own refusal follows
                continue
            if is_composite:
                reason = f"a {type(value).__name__} cannot be rebuilt in a fresh optimizer"
                raise refusal(dotted((*path, key)), reason)
