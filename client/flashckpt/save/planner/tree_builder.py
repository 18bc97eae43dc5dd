"""Walks a live state, and builds the tree of its save."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from flashckpt.adapters.base import refusal
from flashckpt.adapters.interfaces import PLAIN_ENTRY, Result, TensorEntry
from flashckpt.adapters.live_state import LiveState
from flashckpt.save.planner.leaves import Leaves
from flashckpt.save.planner.snapshot_cache import CachedWalks
from flashckpt.state import generators, tensors, values
from flashckpt.state.containers import MAPPINGS, SCALARS, SEQUENCES
from flashckpt.state.fingerprints import Fingerprint
from flashckpt.state.flat import Whole
from flashckpt.state.modules import version_notes
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.torch_private.modules import metadata_of
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, Node, dotted

# A list or tuple that holds one of these, or a tensor, is a branch. Any other is one plain value.
_OPEN_A_SEQUENCE = (dict, Whole, *generators.KINDS)
_BARE_PARAMETER = TensorEntry("parameter", trained=True)


class TreeBuilder:
    """The `TreeWriter` of one save, which says what each method does. It collects into `leaves`.

    It knows containers, plain values, plain tensors and `Sharded` boxes. Any other value adds itself, through
    its adapter.
    """

    def __init__(
        self, live: LiveState, leaves: Leaves, walks: CachedWalks | None, allow_pickle: bool
    ) -> None:
        self._live, self._leaves, self._walks, self._allow_pickle = live, leaves, walks, allow_pickle
        self._parameter_entries: dict[int, TensorEntry] = {}  # by the `id` of their replicas

    def add(self, value: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Node:
        kind = type(value)
        if kind in SCALARS:
            return self.add_plain_value(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            outside_a_module = kind is torch.nn.Parameter and not entry.trained
            return self._add_tensor(_BARE_PARAMETER if outside_a_module else entry, [value])
        if kind is Sharded:
            return self._add_tensor(
                TensorEntry("tensor", entry.trained, None, value.spec, value.dtype), value.parts
            )
        if kind in MAPPINGS and (kind is not defaultdict or values.factory_name(value) is not None):
            return self.add_mapping(value, path, entry)
        if kind in SEQUENCES and self._is_branch(value):
            return self.add_sequence(value, path, entry)
        if adapter := self._live.adapter_of(value):
            return adapter.save(self, path, entry)
        return self.add_plain_value(value.value if kind is Whole else value)

    def add_plain_value(self, value: Any) -> Node:
        self._leaves.values.append(value)
        return -len(self._leaves.values)

    def add_sequence(self, items: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Branch:
        keys = range(len(items))
        return self.branch(SEQUENCES[type(items)], keys, self._add_items(keys, items, path, entry))

    def add_mapping(self, mapping: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Branch:
        keys: list[Any] = list(mapping)
        if not {str}.issuperset(map(type, keys)):
            try:
                keys = [values.to_key(key, allow_pickle=self._allow_pickle) for key in keys]
            except ValueError as error:
                raise refusal(f"a key of {dotted(path)}", error) from None
        notes = None
        if type(mapping) is defaultdict:
            notes = {"factory": values.factory_name(mapping)}
        elif type(mapping) is not dict:
            notes = version_notes(metadata_of(mapping))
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
        if set(map(type, items)) != {torch.Tensor}:
            return [self.add(item, (*path, key), entry) for key, item in zip(keys, items)]
        leaves = self._leaves
        leaves.entries += [entry] * len(items)
        leaves.tensors += items
        return range(len(leaves.entries) - len(items), len(leaves.entries))
