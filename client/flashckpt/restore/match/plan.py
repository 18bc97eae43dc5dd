"""Matches a save to a live state, and changes nothing. The plan says what to read and then to do."""

import copy
import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees, branch_at, describe, notes_at, tensor_at
from flashckpt.restore.match.optimizer_plan import plan_optimizer
from flashckpt.restore.match.refilling import hides_trained, refill
from flashckpt.restore.match.targets import Targets
from flashckpt.state import generators, values
from flashckpt.state.loaders import LoaderState
from flashckpt.state.modules import EXTRA_STATE, ModuleState
from flashckpt.state.optimizers import GROUPS, PARTIAL, STATE, OptimizerState
from flashckpt.state.rng import RngState
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.state.state_dicts import MAPPINGS, SEQUENCES, StateDictCache, not_a_state
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import Branch, Key, KeyPath

_TENSORS = (torch.Tensor, Sharded)
_CONTAINERS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class Plan:
    def __init__(self, saved: CheckpointReader, live: StateDictCache | None, *, union: bool = False) -> None:
        """With no live state, `tree` is what was saved; with `union`, the keys of all ranks.

        What does not fit is gathered in `targets`, whose `check` raises.
        """
        self.saved = saved
        self.targets = Targets(saved)
        self.missing: list[str] = []
        self.replaced: list[str] = []  # values inside which a live module or optimizer stays unfilled
        self.bare_optimizers: list[str] = []  # a fresh one's `state_dict()`, whose state is taken whole
        self.claimed: set[KeyPath] = set()  # each with all that is below it
        self.actions: list[Callable[[], object]] = []
        self._last: list[Callable[[], object]] = []
        self.ignored: set[KeyPath] = set()  # top-level keys that the state lacks
        self._union = union
        self._live = live or StateDictCache(None)
        self.tree = self.take(saved.root, ()) if live is None else self._root(live.state)

    def apply(self) -> None:
        self.targets.mark_changed()
        for action in (*self.actions, *self._last):
            action()

    def unclaimed(self, rank: int, world_size: int) -> list[KeyPath]:
        """What this rank does not ask for, of the old ranks that it answers for."""
        found: dict[KeyPath, None] = {}
        for rank_group in self.saved.rank_groups:
            if any(part.index.seal.rank % world_size == rank for part in rank_group.parts):
                found.update(dict.fromkeys(self._unclaimed(rank_group.schema.root, ())))
        return list(found)

    def claims(self, path: KeyPath) -> bool:
        return any(path[:length] in self.claimed for length in range(len(path) + 1))

    def take(self, subtrees: SavedSubtrees, path: KeyPath, device: torch.device | None = None) -> Any:
        """What was saved, as new objects."""
        self.claimed.add(path)
        subtrees = self.saved.resolve_conflict(subtrees, path, union=self._union)
        node = subtrees[0][1]
        if isinstance(node, int):
            return self.saved.value(subtrees, path) if node < 0 else self.targets.new(subtrees, path, device)
        children = self.saved.children(subtrees)
        whole = self._union or notes_at(subtrees).get(PARTIAL)
        if not self.saved.is_own(subtrees) and not whole and len(children) > len(node.children):
            self.saved.differing.append(tree.dotted(path))
        items = {
            key: self.take(children[key], (*path, key), device)
            for key in (children if whole else node.children)
        }
        if node.kind in tree.SEQUENCES:
            return list(items.values()) if node.kind == "list" else tuple(items.values())
        with parsing(tree.dotted(path)):
            return _mapping(node, {self._live_key(key): item for key, item in items.items()})

    def match(self, live: Any, subtrees: SavedSubtrees, path: KeyPath, *, loose: bool = False) -> Any:
        """What should stand where `live` does. `loose` is for what an object's own `state_dict` gave."""
        kind = type(live)
        if isinstance(live, _TENSORS):
            if loose and type(live) is torch.Tensor and not (tensor_at(subtrees) and live.numel()):
                return self.take(subtrees, path, live.device)
            self.claimed.add(path)
            return self.targets.fill(live, subtrees, path)
        if id(live) in self._live.contents:
            self._object(live, subtrees, path)
            return live
        if kind is np.ndarray and not loose:
            return self._array(live, subtrees, path)
        if _is_fresh_optimizer(live) and _has_tensors(subtrees[0][1]):
            self.bare_optimizers.append(tree.dotted(path))
        filled = kind in MAPPINGS and live and not loose
        kinds = _TENSORS if loose else (*_TENSORS, *generators.KINDS)
        if filled or ((kind in MAPPINGS or kind in SEQUENCES) and self._live.holds(live, kinds)):
            return self._container(live, subtrees, path, loose)
        if loose:
            return self.take(subtrees, path)
        if self.saved.allow_pickle and hides_trained(live):
            self.replaced.append(tree.dotted(path))
        return refill(live, self.take(subtrees, path), self.actions)

    def _root(self, state: Any) -> Any:
        if type(state) in MAPPINGS:
            keys = {self._key(key) for key in state}
            self.ignored = {(key,) for key in self.saved.children(self.saved.root) if key not in keys}
            return self._container(state, self.saved.root, (), False)
        if not (type(state) in SEQUENCES or id(state) in self._live.contents):
            raise not_a_state(state)
        if self.match(state, self.saved.root, ()) is not state:
            raise UsageError("The plain values of a tuple cannot be restored in place. Use a dict or a list.")
        return state

    def _container(self, live: Any, subtrees: SavedSubtrees, path: KeyPath, loose: bool) -> Any:
        node, mapping = branch_at(subtrees), type(live) in MAPPINGS
        if node is None or (node.kind in tree.MAPPINGS) != mapping:
            self.targets.refuse(path, describe(subtrees), f"a {type(live).__name__}")
            return live
        children, changes, gone = self.saved.children(subtrees), {}, []
        for key, item in live.items() if mapping else enumerate(live):
            stored = key if type(key) is str else self._key(key)
            if stored in children:
                if (new := self.match(item, children[stored], (*path, stored), loose=loose)) is not item:
                    changes[key] = new
            elif not loose or self._live.holds(item, _TENSORS):
                self.miss((*path, stored))
            else:
                gone.append(key)
        if loose and mapping:  # plain entries come and go as an object lives
            for key, child in node.children.items():
                if self._live_key(key) not in live and not _has_tensors(child):
                    changes[self._live_key(key)] = self.take(children[key], (*path, key))
        if loose:
            return _changed_copy(live, changes, gone)
        if type(live) is tuple:
            return tuple(changes.get(n, item) for n, item in enumerate(live)) if changes else live
        self.actions += [partial(operator.setitem, live, key, new) for key, new in changes.items()]
        return live

    def miss(self, path: KeyPath) -> None:
        self.saved.require_all_ranks()
        self.missing.append(tree.dotted(path))

    def _object(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> None:
        content = self._live.contents[id(live)]
        if isinstance(content, OptimizerState):
            plan_optimizer(self, content, subtrees, path)
        elif isinstance(content, LoaderState):
            self.actions.append(partial(content.load, self.take(subtrees, path)))
        elif isinstance(content, ModuleState):
            # Extra state may change its shape, and is never the module's own memory.
            entries = {k: None if k.endswith(EXTRA_STATE) else v for k, v in content.entries.items()}
            found = self.saved.children(subtrees)
            entries.update((k, v) for k, v in content.entries.items() if k not in found)
            self._container(entries, subtrees, path, False)
            self.actions.append(partial(content.load, entries))
        else:
            loaded = self.match(content, subtrees, path, loose=True)
            (self._last if isinstance(live, RngState) else self.actions).append(
                partial(live.load_state_dict, loaded)
            )

    def _array(self, live: "np.ndarray[Any, Any]", subtrees: SavedSubtrees, path: KeyPath) -> Any:
        self.claimed.add(path)
        if tensor_at(subtrees):
            return self.targets.fill_array(live, subtrees, path, self.actions)
        value = self.take(subtrees, path)
        if type(value) is not np.ndarray or (value.shape, value.dtype) != (live.shape, live.dtype):
            found = f"{value.dtype} {list(value.shape)}" if type(value) is np.ndarray else describe(subtrees)
            self.targets.refuse(path, found, f"{live.dtype} {list(live.shape)}")
        elif live.flags.writeable:
            self.actions.append(partial(np.copyto, live, value))
            return live
        return value

    def _unclaimed(self, branch: Branch, path: KeyPath) -> list[KeyPath]:
        found: list[KeyPath] = []
        for key, child in branch.children.items() if path not in self.claimed else ():
            below = (*path, key)
            if below not in self.claimed and below not in self.ignored:
                found += self._unclaimed(child, below) if isinstance(child, Branch) else [below]
        return found

    def _key(self, key: Any) -> Key:
        try:
            return values.to_key(key, allow_pickle=self.saved.allow_pickle)
        except ValueError as error:
            raise UsageError(f"The state's key {key!r} cannot have been saved: {error}.") from None

    def _live_key(self, key: Key) -> Any:
        return values.from_key(key, allow_pickle=self.saved.allow_pickle)


def _changed_copy(container: Any, changes: dict[Any, Any], gone: list[Any]) -> Any:
    """A `state_dict` may hand out the object's own container, which its `load_state_dict` then empties."""
    result: Any = list(container) if type(container) is tuple else copy.copy(container)
    for key, new in changes.items():
        result[key] = new
    for key in reversed(gone):
        del result[key]
    return tuple(result) if type(container) is tuple else result


def _is_fresh_optimizer(live: Any) -> bool:
    return type(live) is dict and GROUPS in live and type(live.get(STATE)) is dict and not live[STATE]


def _has_tensors(node: tree.Node) -> bool:
    return node >= 0 if isinstance(node, int) else any(map(_has_tensors, node.children.values()))


def _mapping(branch: Branch, items: dict[Any, Any]) -> Any:
    notes = branch.notes or {}
    if branch.kind == "defaultdict":
        return defaultdict(values.FACTORIES.get(notes.get("factory", "")), items)
    mapping = _CONTAINERS[branch.kind](items)
    if "versions" in notes:
        mapping._metadata = OrderedDict(
            (key, {"version": version}) for key, version in notes["versions"].items()
        )
    return mapping
