"""The adapter for `nn.Module`, with or without DDP, FSDP, `torch.compile` or activation checkpointing."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from flashckpt.adapters.base import ObjectAdapter
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.adapters.module_restore import plan_module
from flashckpt.state import fingerprints, module_metadata, peft
from flashckpt.state.modules import ModuleState
from flashckpt.state.sharding.shard_spec import Ranks
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.tree import Branch, KeyPath, Node

_BUFFER = TensorEntry(is_buffer=True)


class ModuleAdapter(ObjectAdapter):
    """Describes a module by the keys of its `state_dict`, as they would be without its wrappers."""

    keys_may_have_wrapper_prefixes = True
    owned_keys: Collection[str] = ()  # those whose tensors the module's own loader may resize in this restore

    @classmethod
    def handles(cls, value: Any) -> bool:
        return isinstance(value, nn.Module)

    @cached_property
    def state(self) -> ModuleState:
        state = self._read_state()
        vars(self).pop("_fingerprint", None)  # FSDP2's hook may have put other parameters in place
        return state

    @cached_property
    def _fingerprint(self) -> fingerprints.Fingerprint | None:
        return self._take_fingerprint()

    def _read_state(self) -> ModuleState:
        return ModuleState(self.value)

    def _take_fingerprint(self) -> fingerprints.Fingerprint | None:
        return fingerprints.of_module(self.value)

    def read(self) -> dict[str, Any]:
        return self.state.entries

    def capture(self, *, use_cache: bool) -> Any:
        if not (use_cache and self._fingerprint):
            _ = self.state

    def runs_user_code(self) -> bool:
        return self._fingerprint is None

    def cache_context(self) -> object:
        if fingerprint := self._fingerprint:
            return fingerprint.structure
        return self.state.names, self.state.replicas, self.state.flats

    def replicas(self) -> Mapping[int, Ranks]:
        return self.state.replicas

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        return tree.cached(path, lambda: self._fingerprint, partial(self._add_entries, tree, path))

    def _add_entries(self, tree: TreeWriter, path: KeyPath) -> Branch:
        state, nodes = self.state, []
        tree.note_copies(state.copies)
        for key, value in state.entries.items():
            entry = tree.entry_for_parameter(id(value)) if id(value) in state.names else _BUFFER
            if state.is_frozen(key):
                entry = entry._replace(is_frozen=True)
            nodes.append(tree.add(value, (*path, key), entry))
        notes = {**(module_metadata.to_notes(state.metadata) or {}), **peft.notes_of(state.unwrapped)}
        return tree.branch("OrderedDict", state.entries, nodes, notes)

    def restore(self, saved: SavedValue) -> Any:
        self.owned_keys = plan_module(self.state, saved)
        return self.value
