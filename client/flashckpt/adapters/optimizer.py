"""The adapter for `torch.optim.Optimizer`."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from flashckpt.adapters.base import ObjectAdapter, Stepped, refusal, tensor_adapter
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.adapters.module import ModuleAdapter
from flashckpt.adapters.optimizer_restore import plan_optimizer
from flashckpt.state import fingerprints, optimizers
from flashckpt.state.optimizers import GROUPS, KIND, PARAMS, SHARED, STATE, Name, OptimizerState
from flashckpt.state.tensors import PLAIN
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.tree import Branch, KeyPath, Node, dotted

_NO_PARAMETER = 0  # an `id` that no parameter has


class OptimizerAdapter(ObjectAdapter):
    """Describes an optimizer's state by the names of its parameters, which fits any wrapping and sharding.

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
        return self._state.extras() if self._state else self.contents

    def runs_user_code(self) -> bool:
        return not optimizers.is_stock(self.value)

    def link(self, others: Sequence[ObjectAdapter]) -> None:
        self._modules = [other for other in others if isinstance(other, ModuleAdapter)]
        self._is_included = any(module.includes(self.value) for module in self._modules)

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
        if self._is_included:
            return tree.branch("dict", (), ())
        if not (state := self._state):
            return super().save(tree, path, entry)
        per_parameter, names = tree.cached(
            path, lambda: self._fingerprint, partial(self._add_states, tree, path)
        )
        if shared := state.shared_state():
            taken = set(chain.from_iterable(names))
            renamed = {(SHARED, key) if key in taken else key: value for key, value in shared.items()}
            children = per_parameter.children | tree.add_mapping(renamed, (*path, STATE)).children
            per_parameter = tree.branch("dict", children, children.values(), per_parameter.notes)
        groups = [{**settings, PARAMS: group} for settings, group in zip(state.settings(), names)]
        rest = tree.add_mapping({GROUPS: groups, **state.extras()}, path).children
        return tree.branch("dict", [STATE, *rest], [per_parameter, *rest.values()], {KIND: state.kind()})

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
        # torchao quantizes a shard or not by its size, so the ranks may differ in an uneven tensor's form.
        is_low_bit = any(base.__module__.startswith("torchao.") for base in type(self.value).__mro__)
        for name, parameter, values, placements in named_states:
            _refuse_composite_tensors(values, (*path, STATE, name))
            entry = tree.entry_for_parameter(parameter if equal_on_replicas else _NO_PARAMETER)
            entry = entry._replace(uneven_stays_local=True) if is_low_bit else entry
            node = tree.add(values, (*path, STATE, name), entry)
            nodes.append(_with_notes(node, placements))
        branch = tree.branch("dict", [named.name for named in named_states], nodes, notes)
        return branch, list(map(state.names, state.groups))

    def restore(self, saved: SavedValue) -> Any:
        if self._is_included and saved.branch and not saved.branch.children:
            saved.claim()
            return self.value
        if not self._state:
            return super().restore(saved)
        resizable = {id(module.state.entries[key]) for module in self._modules for key in module.owned_keys}
        plan_optimizer(self._named_state, saved, resizable)
        return self.value

    def stepped(self) -> Stepped | None:
        if self._is_included or not (state := self._state):
            return None
        if self._fingerprint:
            return Stepped(self.value, self._fingerprint.stepped)
        values = chain.from_iterable([s.values() for s in state.states().values() if isinstance(s, dict)])
        return Stepped(self.value, state.parameters + [v for v in values if isinstance(v, torch.Tensor)])

    def expected_state(self) -> list[tuple[list[torch.Tensor], int]]:
        """Foresees the state of a fresh Adam or SGD."""
        if self._is_included or not self._state or self._state.states() or self._named_state.partial:
            return []
        return [
            (
                [p for p in group if p.requires_grad and not torch.nn.parameter.is_lazy(p)],
                self._moments(settings),
            )
            for group, settings in zip(self._state.groups, self._state.settings())
        ]

    def _moments(self, settings: dict[str, Any]) -> int:
        if isinstance(self.value, torch.optim.Adam):
            return 3 if settings.get("amsgrad") else 2
        return 1 if settings.get("momentum") else 0


def _with_notes(node: Node, notes: dict[str, Any] | None) -> Node:
    return (
        node._replace(notes={**(node.notes or {}), **notes}) if notes and isinstance(node, Branch) else node
    )


def _refuse_composite_tensors(values: Any, path: KeyPath) -> None:
    """Refuses state of several tensors whose adapter cannot make it anew, as a fresh optimizer would need."""
    if not isinstance(values, dict) or PLAIN.issuperset(map(type, values.values())):
        return
    for key, value in values.items():
        if isinstance(value, torch.Tensor) and (adapter := tensor_adapter(value)) and not adapter.composite:
            try:
                is_composite = isinstance(adapter.contents, dict)
            except ValueError:  # the adapter's own refusal follows
                continue
            if is_composite:
                reason = f"a {type(value).__name__} cannot be rebuilt in a fresh optimizer"
                raise refusal(dotted((*path, key)), reason)
