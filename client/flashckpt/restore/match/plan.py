"""Matches a save to a live state, and changes nothing. The plan says what to read, and then what to do."""

import copy
import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from flashckpt.adapters.live_state import LiveState, not_a_state
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees, branch_at, describe, notes_at, tensor_at
from flashckpt.restore.match.refilling import hides_trained, refill
from flashckpt.restore.match.saved_node import SavedNode
from flashckpt.restore.match.targets import Targets
from flashckpt.state import generators, values
from flashckpt.state.containers import MAPPINGS, SEQUENCES
from flashckpt.state.optimizers import GROUPS, PARTIAL, STATE
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.state.tensors import PLAIN
from flashckpt.torch_private.modules import set_metadata
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import Branch, Key, KeyPath

_CONTAINERS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class Plan:
    """One restore's reads (in `targets`) and the actions that follow them.

    Without a live state, `tree` is what was saved; with `union`, it has the keys of all ranks. What does not
    fit is gathered in `targets`, whose `check` raises.

    Attributes:
        missing: the keys that only the state has.
        claimed: the saved paths that the state asks for, each with all that is below it.
        ignored: the save's top-level keys that the state lacks.
        replaced: the pickled values inside which a live module or optimizer stays unfilled.
        bare_optimizers: the keys that hold a fresh optimizer's `state_dict()`, whose state is taken whole.
    """

    def __init__(self, saved: CheckpointReader, live: LiveState | None, *, union: bool = False) -> None:
        self.saved = saved
        self.targets = Targets(saved)
        self.missing: list[str] = []
        self.claimed: set[KeyPath] = set()
        self.ignored: set[KeyPath] = set()
        self.replaced: list[str] = []
        self.bare_optimizers: list[str] = []
        self.actions: list[Callable[[], object]] = []
        self.last_actions: list[Callable[[], object]] = []
        self._claimed_keys: dict[KeyPath, Collection[Key]] = {}  # of the dicts that were matched at once
        self._union = union
        self._live = live or LiveState(None)
        self.tree = self.take(saved.root, ()) if live is None else self._match_root(live.state)

    def apply(self) -> None:
        """Runs the actions. All reads must be done."""
        self.targets.mark_changed()
        for action in (*self.actions, *self.last_actions):
            action()

    def unclaimed(self, rank: int, world_size: int) -> list[KeyPath]:
        """Returns the saved paths that this rank does not ask for, of the old ranks that it stands in for."""
        found: dict[KeyPath, None] = {}
        for rank_group in self.saved.rank_groups:
            if any(part.index.seal.rank % world_size == rank for part in rank_group.parts):
                found.update(dict.fromkeys(self._unclaimed(rank_group.schema.root, ())))
        return list(found)

    def claims(self, path: KeyPath) -> bool:
        """Returns whether the state asks for this path, or for one above it."""
        if any(key in self._claimed_keys.get(path[:length], ()) for length, key in enumerate(path)):
            return True
        return any(path[:length] in self.claimed for length in range(len(path) + 1))

    def take(
        self, subtrees: SavedSubtrees, path: KeyPath, device: torch.device | None = None, reuse: Any = None
    ) -> Any:
        """Returns what was saved as new objects. A tensor of `reuse` that fits is filled instead."""
        self.claimed.add(path)
        subtrees = self.saved.resolve_conflict(subtrees, path, union=self._union)
        node = subtrees[0][1]
        if isinstance(node, int):
            if node < 0:
                return self.saved.value(subtrees, path)
            return self.targets.new(subtrees, path, device, reuse)
        children = self.saved.children(subtrees)
        of_all_ranks = self._union or notes_at(subtrees).get(PARTIAL)
        if not self.saved.is_own(subtrees) and not of_all_ranks and len(children) > len(node.children):
            self.saved.differing.append(tree.dotted(path))
        reusable = _items_of(reuse)
        items = {
            key: self.take(children[key], (*path, key), device, reusable.get(key))
            for key in (children if of_all_ranks else node.children)
        }
        if node.kind in tree.SEQUENCES:
            return list(items.values()) if node.kind == "list" else tuple(items.values())
        with parsing(tree.dotted(path)):
            return _new_mapping(node, {self._live_key(key): item for key, item in items.items()})

    def fill(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Matches a value whose keys must be the saved ones, even if it is an empty dict."""
        if type(live) in MAPPINGS:
            return self._match_container(live, subtrees, path, loose=False)
        return self.match(live, subtrees, path)

    def match(self, live: Any, subtrees: SavedSubtrees, path: KeyPath, *, loose: bool = False) -> Any:
        """Plans the restore of any live value, and returns what should stand where it does.

        `loose` is for what an object's `state_dict()` returned. There, plain values may come and go, and a
        container is copied and not changed.
        """
        kind = type(live)
        if kind in PLAIN or kind is Sharded:
            if loose and kind is torch.Tensor and not (tensor_at(subtrees) and live.numel()):
                return self.take(subtrees, path, live.device)  # an empty tensor stands for "none yet"
            self.claimed.add(path)
            return self.targets.fill(live, subtrees, path)
        if adapter := self._live.adapter_of(live):
            return adapter.restore(SavedNode(self, subtrees, path, loose))
        if _is_fresh_optimizer_dict(live) and _has_tensors(subtrees[0][1]):
            self.bare_optimizers.append(tree.dotted(path))
        if kind in MAPPINGS or kind in SEQUENCES:
            has_fixed_keys = kind in MAPPINGS and live and not loose
            if has_fixed_keys or self._live.holds_live_parts(live, () if loose else generators.KINDS):
                return self._match_container(live, subtrees, path, loose=loose)
        if loose:
            return self.take(subtrees, path)
        if self.saved.allow_pickle and hides_trained(live):
            self.replaced.append(tree.dotted(path))
        return refill(live, self.take(subtrees, path), self.actions)

    def report_missing(self, path: KeyPath) -> None:
        """Records a key that only the state has. Another rank may have saved it, so all are opened first."""
        self.saved.require_all_ranks()
        self.missing.append(tree.dotted(path))

    def _match_root(self, state: Any) -> Any:
        if type(state) in MAPPINGS:
            keys = {self._stored_key(key) for key in state}
            self.ignored = {(key,) for key in self.saved.children(self.saved.root).keys() - keys}
            return self._match_container(state, self.saved.root, (), loose=False)
        if not (type(state) in SEQUENCES or id(state) in self._live.adapters):
            raise not_a_state(state)
        if self.match(state, self.saved.root, ()) is not state:
            raise UsageError("The plain values of a tuple cannot be restored in place. Use a dict or a list.")
        return state

    def _match_container(self, live: Any, subtrees: SavedSubtrees, path: KeyPath, *, loose: bool) -> Any:
        """Matches a dict, list or tuple item by item."""
        node, is_mapping = branch_at(subtrees), type(live) in MAPPINGS
        if node is None or (node.kind in tree.MAPPINGS) != is_mapping:
            self.targets.refuse(path, describe(subtrees), f"a {type(live).__name__}")
            return live
        if is_mapping and not loose and self.targets.fill_tensor_dict(live, subtrees, path):
            self._claimed_keys[path] = node.children
            return live
        children, changes, gone = self.saved.children(subtrees), {}, []
        for key, item in live.items() if is_mapping else enumerate(live):
            stored = key if type(key) is str else self._stored_key(key)
            if stored in children:
                if (new := self.match(item, children[stored], (*path, stored), loose=loose)) is not item:
                    changes[key] = new
            elif not loose or self._live.holds_live_parts(item):
                self.report_missing((*path, stored))
            else:
                gone.append(key)
        if loose and is_mapping:
            for key, child in node.children.items():
                if self._live_key(key) not in live and not _has_tensors(child):
                    changes[self._live_key(key)] = self.take(children[key], (*path, key))
        if loose:
            return _changed_copy(live, changes, gone)
        if type(live) is tuple:
            return tuple(changes.get(n, item) for n, item in enumerate(live)) if changes else live
        self.actions += [partial(operator.setitem, live, key, new) for key, new in changes.items()]
        return live

    def _unclaimed(self, branch: Branch, path: KeyPath) -> list[KeyPath]:
        if path in self.claimed or path in self._claimed_keys:
            return []
        found: list[KeyPath] = []
        for key, child in branch.children.items():
            below = (*path, key)
            if below not in self.claimed and below not in self.ignored:
                found += self._unclaimed(child, below) if isinstance(child, Branch) else [below]
        return found

    def _stored_key(self, key: Any) -> Key:
        try:
            return values.to_key(key, allow_pickle=self.saved.allow_pickle)
        except ValueError as error:
            raise UsageError(f"The state's key {key!r} cannot have been saved: {error}.") from None

    def _live_key(self, key: Key) -> Any:
        return values.from_key(key, allow_pickle=self.saved.allow_pickle)


def _items_of(container: Any) -> dict[Any, Any]:
    """Returns the items of a container by key or position, and none for anything else."""
    if type(container) in SEQUENCES:
        return dict(enumerate(container))
    return container if type(container) in MAPPINGS else {}


def _changed_copy(container: Any, changes: dict[Any, Any], gone: list[Any]) -> Any:
    """Returns a changed copy. The original may be the object's own, which its `load_state_dict` empties."""
    result: Any = list(container) if type(container) is tuple else copy.copy(container)
    for key, new in changes.items():
        result[key] = new
    for key in reversed(gone):
        del result[key]
    return tuple(result) if type(container) is tuple else result


def _is_fresh_optimizer_dict(live: Any) -> bool:
    return type(live) is dict and GROUPS in live and type(live.get(STATE)) is dict and not live[STATE]


def _has_tensors(node: tree.Node) -> bool:
    return node >= 0 if isinstance(node, int) else any(map(_has_tensors, node.children.values()))


def _new_mapping(branch: Branch, items: dict[Any, Any]) -> Any:
    notes = branch.notes or {}
    if branch.kind == "defaultdict":
        return defaultdict(values.FACTORIES.get(notes.get("factory", "")), items)
    mapping = _CONTAINERS[branch.kind](items)
    if "versions" in notes:
        set_metadata(mapping, OrderedDict((key, {"version": v}) for key, v in notes["versions"].items()))
    return mapping
