"""Walks a live state, and builds the tree of its save."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from flashckpt.adapters.base import NESTED_OBJECT, ObjectAdapter, StateAdapter, refusal
from flashckpt.adapters.interfaces import PLAIN_ENTRY, Result, TensorEntry
from flashckpt.adapters.live_state import LiveState
from flashckpt.save.planner.leaves import Leaves
from flashckpt.save.planner.snapshot_cache import CachedWalks
from flashckpt.state import generators, module_metadata, packing, tensors, values
from flashckpt.state.containers import MAPPINGS, SCALARS, SEQUENCES
from flashckpt.state.fingerprints import Fingerprint
from flashckpt.state.flat import Whole
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.torch_private.modules import metadata_of
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, Node, dotted

# A large container, a list or a tuple is a branch if it holds a tensor or one of these. Else it is one value.
_OPEN_A_LARGE_CONTAINER = (Whole, *generators.KINDS)
_OPEN_A_SEQUENCE = (dict, *_OPEN_A_LARGE_CONTAINER)
_BARE_PARAMETER = TensorEntry("parameter", trained=True)
_FROZEN_BARE_PARAMETER = _BARE_PARAMETER._replace(is_frozen=True)


class TreeBuilder:
    """The `TreeWriter` of one save, which says what each method does. It collects into `leaves`.

    It knows containers, plain values, plain tensors and `Sharded` boxes. Any other value adds itself, through
    its adapter.
    """

    def __init__(
        self, live: LiveState, leaves: Leaves, walks: CachedWalks | None, allow_pickle: bool
    ) -> None:
        self._live, self._leaves, self._walks, self.allow_pickle = live, leaves, walks, allow_pickle
        self._parameter_entries: dict[int, TensorEntry] = {}  # by the `id` of their replicas
        self._open_objects = 0

    def encode(self, value: Any, path: KeyPath) -> str:
        try:
            return values.encode(value, allow_pickle=self.allow_pickle).hex()
        except ValueError as error:
            raise refusal(dotted(path), error) from None

    def add(self, value: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Node:
        kind = type(value)
        if kind in SCALARS:
            return self.add_plain_value(value)
        if tensors.is_dense(value):
            if kind is torch.nn.Parameter and not entry.trained:  # it is outside a module
                entry = _BARE_PARAMETER if value.requires_grad else _FROZEN_BARE_PARAMETER
            return self._add_tensor(entry, [value])
        if kind is Sharded:
            return self._add_tensor(
                TensorEntry(
                    "tensor",
                    entry.trained,
                    None,
                    value.spec,
                    value.dtype,
                    entry.wrapper,
                    False,
                    entry.is_buffer,
                    entry.is_frozen,
                ),
                value.parts,
            )
        if path and packing.is_large(value) and self._is_plain(value):
            return self.add_plain_value(self._live.packed.get(id(value), value))
        if kind in MAPPINGS and (kind is not defaultdict or values.factory_name(value) is not None):
            return self.add_mapping(value, path, entry)
        if kind in SEQUENCES and self._is_branch(value):
            return self.add_sequence(value, path, entry)
        if adapter := self._live.adapter_of(value):
            if isinstance(adapter, ObjectAdapter):
                return self._add_object(adapter, path, entry)
            return adapter.save(self, path, entry)
        if kind in tensors.PLAIN:
            raise refusal(dotted(path), tensors.why_unsupported(value))
        return self.add_plain_value(value.value if kind is Whole else value)

    def add_plain_value(self, value: Any) -> int:
        self._leaves.values.append(value)
        return -len(self._leaves.values)

    def add_sequence(self, items: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Branch:
        keys = range(len(items))
        return self.branch(SEQUENCES[type(items)], keys, self._add_items(keys, items, path, entry))

    def add_mapping(self, mapping: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Branch:
        keys: list[Any] = list(mapping)
        if not {str}.issuperset(map(type, keys)):
            try:
                keys = [values.to_key(key, allow_pickle=self.allow_pickle) for key in keys]
            except ValueError as error:
                raise refusal(f"a key of {dotted(path)}", error) from None
        notes = None
        if type(mapping) is defaultdict:
            notes = {"factory": values.factory_name(mapping)}
        elif type(mapping) is not dict:
            notes = module_metadata.to_notes(metadata_of(mapping))
        nodes = self._add_items(keys, mapping.values(), path, entry)
        return self.branch(MAPPINGS[type(mapping)], keys, nodes, notes)

    def branch(self, kind: str, keys: Iterable[Key], nodes: Iterable[Node], notes: Any = None) -> Branch:
        children = dict(zip(keys, nodes))
        self._leaves.keys.append(tuple(children))
        return Branch(kind, children, notes or None)

    def entry_for_parameter(self, identity: int) -> TensorEntry:
        replicas = self._live.replicas.get(identity)
        if id(replicas) not in self._parameter_entries:
            self._parameter_entries[id(replicas)] = TensorEntry("tensor", True, replicas)
        return self._parameter_entries[id(replicas)]

    def cached(
        self, path: KeyPath, fingerprint: Callable[[], Fingerprint | None], build: Callable[[], Result]
    ) -> Result:
        return self._walks.cached(path, fingerprint, build) if self._walks else build()

    def note_copies(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        if self._walks:
            self._walks.note_copies(copies)

    def _add_object(self, adapter: ObjectAdapter, path: KeyPath, entry: TensorEntry) -> Node:
        if isinstance(adapter, StateAdapter):
            return adapter.save(self, path, entry)
        self._open_objects += 1
        node = adapter.save(self, path, entry)
        self._open_objects -= 1
        if self._open_objects and isinstance(node, Branch):
            return node._replace(notes={**(node.notes or {}), NESTED_OBJECT: True})
        return node

    def _is_plain(self, container: Any) -> bool:
        """Returns whether a large container holds nothing that a restore would fill in place."""
        if id(container) in self._live.packed:
            return True
        items = container.values() if type(container) in MAPPINGS else container
        if isinstance(next(iter(items)), torch.Tensor | np.ndarray):
            return False
        return not self._live.holds_live_parts(container, (*_OPEN_A_LARGE_CONTAINER, np.ndarray))

    def _is_branch(self, items: Any) -> bool:
        if SCALARS.issuperset(map(type, items)):
            return False
        has_large_array = any(type(item) is np.ndarray and tensors.is_saved_as_tensor(item) for item in items)
        return has_large_array or self._live.holds_live_parts(items, _OPEN_A_SEQUENCE)

    def _add_tensor(self, entry: TensorEntry, local_tensors: Iterable[torch.Tensor]) -> int:
        self._leaves.entries.append(entry)
        self._leaves.tensors += local_tensors
        return len(self._leaves.entries) - 1

    def _add_items(
        self, keys: Iterable[Key], items: Any, path: KeyPath, entry: TensorEntry
    ) -> Iterable[Node]:
        """Adds a container's items: all at once if they are plain tensors, and otherwise one by one."""
        if set(map(type, items)) != {torch.Tensor} or not tensors.are_dense(items):
            return [self.add(item, (*path, key), entry) for key, item in zip(keys, items)]
        leaves = self._leaves
        leaves.entries += [entry] * len(items)
        leaves.tensors += items
        return range(len(leaves.entries) - len(items), len(leaves.entries))
