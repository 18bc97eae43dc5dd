"""A state at one instant: its tree, the tensors to copy, and the plain values. Taken for every save."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from flashckpt.state import generators, tensors, values
from flashckpt.state.flat import FLATTENED, Flattened, Whole
from flashckpt.state.loaders import LoaderState
from flashckpt.state.modules import ModuleState
from flashckpt.state.optimizers import GROUPS, PARAMS, STATE, OptimizerState
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, ShardSpec
from flashckpt.state.sharding.shards import sharded
from flashckpt.state.state_dicts import MAPPINGS, SCALARS, SEQUENCES, StateDictCache, not_a_state
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, Node


class TensorEntry(NamedTuple):
    """One tensor of the state. It has one source, or one for each box of its cut."""

    form: str = "tensor"
    trained: bool = False
    replicas: Ranks | None = None  # known to hold the same values
    cut: ShardSpec | None = None
    dtype: torch.dtype | None = None  # with a cut, which may have no source to tell it


_PLAIN = TensorEntry()
_BRANCHES = (torch.Tensor, Sharded, dict, Whole, *generators.KINDS)
_shape, _dtype, _device = attrgetter("shape"), attrgetter("dtype"), attrgetter("device")


class Snapshot:
    def __init__(self, state: Any, *, allow_pickle: bool) -> None:
        notes = {FLATTENED: True} if type(state) is Flattened else None
        state = state.tree if notes else state
        self.live = StateDictCache(state)
        self.entries: list[TensorEntry] = []
        self.tensors: list[torch.Tensor] = []
        self.values: list[Any] = []
        self._allow_pickle = allow_pickle
        self._trained_entries: dict[int, TensorEntry] = {}
        self._keys: list[tuple[Key, ...]] = []  # trees that differ only in order compare equal
        root = (
            self._sequence(state, (), _PLAIN) if type(state) in SEQUENCES else self._node(state, (), _PLAIN)
        )
        if not isinstance(root, Branch):
            raise not_a_state(state)
        self.root = root = root._replace(notes=notes) if notes else root
        try:
            self.contiguous = list(map(torch.Tensor.is_contiguous, self.tensors))
            self.devices = list(map(_device, self.tensors))
            described = [list(map(_shape, self.tensors)), list(map(_dtype, self.tensors))]
            self.addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        except RuntimeError:
            self.check_tensors()
            raise
        # While this stays the same, so does the layout.
        self.signature = (self._keys, root, self.entries, self.contiguous, self.devices, described)

    def path_of(self, leaf: int) -> str:
        return next(tree.dotted(path) for path, number in tree.leaves(self.root) if number == leaf)

    def first_tensors(self) -> list[int]:
        """Entry n has the sources from item n to item n + 1."""
        firsts = [0]
        for entry in self.entries:
            firsts.append(firsts[-1] + (len(entry.cut.boxes) if entry.cut else 1))
        return firsts

    def check_tensors(self) -> None:
        firsts = self.first_tensors()
        for number, (first, last) in enumerate(pairwise(firsts)):
            for source in self.tensors[first:last]:
                if reason := tensors.obstacle(source):
                    raise refusal(self.path_of(number), reason)

    def _node(self, value: Any, path: KeyPath, entry: TensorEntry) -> Node:
        kind = type(value)
        if kind in SCALARS:
            return self._value(value)
        if kind is torch.Tensor or (kind is torch.nn.Parameter and entry.trained):
            return self._tensor(entry, [value])
        if kind in MAPPINGS and (kind is not defaultdict or values.factory_name(value) is not None):
            return self._mapping(value, path, entry)
        if kind in SEQUENCES and self._has_branches(value):
            return self._sequence(value, path, entry)
        if id(value) in self.live.contents:
            return self._object(self.live.contents[id(value)], path)
        if kind is np.ndarray and tensors.is_piece(value):
            array = value if tensors.shares_with_torch(value) else value.copy()
            return self._tensor(entry._replace(form="numpy"), [torch.from_numpy(array)])
        if isinstance(value, torch.Tensor | Sharded):
            return self._special(value, path, entry)
        return self._value(value.value if kind is Whole else value)

    def _has_branches(self, items: Any) -> bool:
        if SCALARS.issuperset(map(type, items)):
            return False
        large = any(type(item) is np.ndarray and tensors.is_piece(item) for item in items)
        return large or self.live.holds(items, _BRANCHES)

    def _value(self, value: Any) -> int:
        self.values.append(value)
        return -len(self.values)

    def _tensor(self, entry: TensorEntry, sources: Iterable[torch.Tensor]) -> int:
        self.entries.append(entry)
        self.tensors += sources
        return len(self.entries) - 1

    def _special(self, value: Any, path: KeyPath, entry: TensorEntry) -> int:
        if type(value) is torch.nn.Parameter:
            return self._tensor(TensorEntry("parameter", True), [value])
        try:
            found = sharded(value)
        except ValueError as error:
            raise refusal(tree.dotted(path), error) from None
        if found:
            return self._tensor(
                TensorEntry("tensor", entry.trained, None, found.cut, found.dtype), found.parts
            )
        if reason := tensors.obstacle(value):
            raise refusal(tree.dotted(path), reason)
        return self._tensor(entry, [value.detach().as_subclass(torch.Tensor)])

    def _branch(self, kind: str, keys: Iterable[Key], nodes: Iterable[Node], notes: Any = None) -> Branch:
        children = dict(zip(keys, nodes))
        self._keys.append(tuple(children))
        return Branch(kind, children, notes or None)

    def _children(self, keys: Iterable[Key], items: Any, path: KeyPath, entry: TensorEntry) -> Iterable[Node]:
        if set(map(type, items)) != {torch.Tensor}:
            return [self._node(item, (*path, key), entry) for key, item in zip(keys, items)]
        self.entries += [entry] * len(items)
        self.tensors += items
        return range(len(self.entries) - len(items), len(self.entries))

    def _sequence(self, items: Any, path: KeyPath, entry: TensorEntry) -> Branch:
        keys = range(len(items))
        return self._branch(SEQUENCES[type(items)], keys, self._children(keys, items, path, entry))

    def _mapping(self, mapping: Any, path: KeyPath, entry: TensorEntry) -> Branch:
        keys: list[Any] = list(mapping)
        if not {str}.issuperset(map(type, keys)):
            keys = self._refusing(
                path, lambda: [values.to_key(k, allow_pickle=self._allow_pickle) for k in keys]
            )
        notes = None
        if type(mapping) is defaultdict:
            notes = {"factory": values.factory_name(mapping)}
        elif type(mapping) is not dict:
            notes = _versions(getattr(mapping, "_metadata", {}))
        nodes = self._children(keys, mapping.values(), path, entry)
        return self._branch(MAPPINGS[type(mapping)], keys, nodes, notes)

    def _object(self, content: Any, path: KeyPath) -> Node:
        if isinstance(content, OptimizerState):
            return self._optimizer(content, path)
        if not isinstance(content, ModuleState):
            return self._node(content.saved if isinstance(content, LoaderState) else content, path, _PLAIN)
        nodes = [
            self._node(
                value, (*path, key), self._trained(id(value)) if id(value) in content.names else _PLAIN
            )
            for key, value in content.entries.items()
        ]
        return self._branch("OrderedDict", content.entries, nodes, _versions(content.metadata))

    def _optimizer(self, content: OptimizerState, path: KeyPath) -> Branch:
        # An optimizer that has its own `state_dict` may keep different state on each rank.
        equal = not content.partial and content.packed is None
        states, notes = content.named_states()
        nodes = []
        for name, parameter, held, spread in states:
            node = self._node(held, (*path, STATE, name), self._trained(parameter if equal else 0))
            nodes.append(node._replace(notes=spread) if spread and isinstance(node, Branch) else node)
        state = self._branch("dict", [named.name for named in states], nodes, notes)
        groups = [
            {**settings, PARAMS: content.names(group)}
            for settings, group in zip(content.settings(), content.groups)
        ]
        rest = self._mapping({GROUPS: groups, **content.extras()}, path, _PLAIN).children
        return self._branch("dict", [STATE, *rest], [state, *rest.values()])

    def _trained(self, parameter: int) -> TensorEntry:
        replicas = self.live.replicas.get(parameter)
        if id(replicas) not in self._trained_entries:
            self._trained_entries[id(replicas)] = TensorEntry("tensor", True, replicas)
        return self._trained_entries[id(replicas)]

    def _refusing(self, path: KeyPath, work: Callable[[], list[Key]]) -> list[Key]:
        try:
            return work()
        except ValueError as error:
            raise refusal(f"a key of {tree.dotted(path)}", error) from None


def refusal(name: str, reason: object) -> UnsupportedValueError:
    return UnsupportedValueError(f"Cannot save {name}: {reason}.")


def _versions(metadata: Any) -> dict[str, Any] | None:
    """The part of a module's `_metadata` that changes how `load_state_dict` reads the entries."""
    versions = {key: found.get("version") for key, found in metadata.items()}
    versions = {key: version for key, version in versions.items() if type(version) is int and version != 1}
    return {"versions": versions} if versions else None
