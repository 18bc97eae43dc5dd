"""Respells the keys of a tree that did not come from a live state, so that a live state can match it.

DCP turns keys into strings, drops empty dicts, and has one name for `{"a": {"b": x}}` and `{"a.b": x}`.
A wrapped module's own `state_dict` has the wrapper's name in its keys. The live state shows what was meant.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from flashckpt.adapters.live_state import LiveState
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import RankGroupIndex
from flashckpt.state import module_metadata, values
from flashckpt.state.containers import MAPPINGS, SEQUENCES
from flashckpt.state.optimizers import GROUPS, PARAMS, STATE
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, Node

_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
Children = dict[Key, Node]


def conform(saved: CheckpointReader, live: LiveState | None, *, flattened: bool) -> None:
    """Replaces the reader's trees by ones with the live state's keys.

    `flattened` says that DCP saved them.
    """
    if flattened:
        saved.origin = "dcp"
    for rank_group in saved.rank_groups:
        speller = _KeyMapper(saved, rank_group, live or LiveState(None), flattened)
        rank_group.schema = replace(
            rank_group.schema, root=speller.branch(rank_group.schema.root, speller.state)
        )
    saved.root = [(rank_group, rank_group.schema.root) for rank_group in saved.rank_groups]


def containers(live: LiveState | None) -> set[str]:
    """Returns the keys at which the state has something whose parts are matched one by one."""

    def walk(live: LiveState, value: Any, path: KeyPath) -> Iterator[str]:
        inside = parts_of(live, value)
        if inside or id(value) in live.adapters:
            yield tree.dotted(path)
            for key, item in (inside or {}).items():
                yield from walk(live, item, (*path, key))

    return set(walk(live, live.state, ())) if live else set()


def _template(live: LiveState, value: Any) -> Any:
    adapter = live.adapters.get(id(value))
    return adapter.template if adapter else value


def parts_of(live: LiveState, value: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of a live value by key, or None if it is matched as a whole."""
    content = _template(live, value)
    if type(content) in SEQUENCES and live.holds_live_parts(content, (dict,)):
        return dict(enumerate(content))
    return content if type(content) in MAPPINGS else None


class _KeyMapper:
    """Respells the tree of one rank group."""

    def __init__(
        self, saved: CheckpointReader, rank_group: RankGroupIndex, live: LiveState, flattened: bool
    ) -> None:
        self.state = live.state
        self._saved, self._rank_group, self._live, self._flattened = saved, rank_group, live, flattened

    def branch(self, branch: Branch, value: Any) -> Branch:
        """Returns a saved branch with the keys of the live `value` at the same place."""
        adapter, content = self._live.adapters.get(id(value)), _template(self._live, value)
        inside = parts_of(self._live, value) or {}
        keyed = {self._key(key): item for key, item in inside.items()}
        kind, children, notes = branch.kind, dict(branch.children), branch.notes
        if self._flattened and kind in tree.MAPPINGS:
            children = _respelled(_regrouped(children, [str(key) for key in keyed]), keyed)
            children |= self._vanished(children, keyed)
            if type(content) in MAPPINGS:
                kind = MAPPINGS[type(content)]
                notes = {"factory": values.factory_name(content) or ""} if kind == "defaultdict" else notes
        elif self._flattened and type(content) is list:
            tail = self._vanished(children, keyed)
            while len(children) in tail:
                children[len(children)] = tail[len(children)]
        elif kind in tree.MAPPINGS and all(type(key) is str for key in children):
            children = _respelled(children, keyed)  # `dcp_to_torch_save` leaves them as DCP spelled them
        if adapter and adapter.keys_may_have_wrapper_prefixes:
            children, was = _unwrapped(children, inside), children
            notes = _unwrapped_notes(notes) if notes and children.keys() != was.keys() else notes
        if self._is_numbered_optimizer(children):
            children[STATE] = _with_numbers(children[STATE])
        for key, child in children.items():
            if isinstance(child, Branch):
                children[key] = self.branch(child, keyed.get(key))
        return Branch(kind, children, notes)

    def _vanished(self, children: Children, keyed: Mapping[Key, Any]) -> Children:
        """Returns empty branches for the absent keys for which DCP would have saved nothing."""
        found = {key: self._hollow(item) for key, item in keyed.items() if key not in children}
        return {key: branch for key, branch in found.items() if branch is not None}

    def _hollow(self, value: Any) -> Branch | None:
        """Returns an empty branch if `value` holds nothing but dicts and lists of them, and else None."""
        inside = parts_of(self._live, value)
        if inside is None or type(value) is tuple or len(below := self._vanished({}, inside)) < len(inside):
            return None
        return Branch("list", below) if type(value) is list else Branch("dict", {})

    def _is_numbered_optimizer(self, children: Children) -> bool:
        """Returns whether this is an optimizer's `state_dict()` that knows its parameters by number."""
        groups = children.get(GROUPS)
        if STATE not in children or not isinstance(groups, Branch):
            return False
        lists = (
            group.children.get(PARAMS) for group in groups.children.values() if isinstance(group, Branch)
        )
        found = (
            self._saved.decode(self._rank_group.parts[0], ~node, (GROUPS, PARAMS))
            for node in lists
            if isinstance(node, int) and node < 0
        )
        return any(type(names) is list and int in map(type, names) for names in found)

    def _key(self, key: Any) -> Key:
        try:
            return values.to_key(key, allow_pickle=self._saved.allow_pickle)
        except ValueError:  # the plan will refuse it
            return str(key)


def _respelled(children: Children, keyed: dict[Key, Any]) -> Children:
    """Gives back their types to the keys that have become strings."""
    spelled = {str(key): key for key in keyed if type(key) is not str and str(key) not in keyed}
    if keyed and all(type(key) is int for key in keyed):  # so are those that the state has not got yet
        spelled = {str(key): _number(key) for key in children}
    return {spelled.get(str(key), key): child for key, child in children.items()}


def _number(key: Key) -> Key:
    return int(key) if isinstance(key, str) and _NUMBER.fullmatch(key) else key


def _with_numbers(node: Node) -> Node:
    if not isinstance(node, Branch):
        return node
    return node._replace(children={_number(key): child for key, child in node.children.items()})


def _unwrapped(children: Children, entries: Mapping[str, Any]) -> Children:
    """Takes `module.` and `_orig_mod.` out of the keys, where that gives one of the module's `entries`."""
    bare = {key: _WRAPPERS.sub("", key) for key in children if isinstance(key, str) and key not in entries}
    renames = {key: name for key, name in bare.items() if name in entries and name not in children}
    if len(set(renames.values())) < len(renames):
        return children
    return {renames.get(str(key), key): child for key, child in children.items()}


def _unwrapped_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """Takes the same out of the submodules' names in a module's metadata. The innermost module's stays."""
    return notes | {
        key: {_WRAPPERS.sub("", f"{name}.")[:-1]: value for name, value in notes[key].items()}
        for key in (module_metadata.VERSIONS, module_metadata.EXTRAS)
        if key in notes
    }


def _regrouped(children: Children, wanted: list[str]) -> Children:
    """Joins or splits dotted keys, where that gives a wanted key which is not there."""
    absent = {key for key in wanted if key not in children}
    if not absent:
        return children
    present = set(wanted)
    stems = {stem for key in absent for stem in _stems(key)} - present
    result: Children = {}
    pending = list(reversed(children.items()))
    while pending:
        key, child = pending.pop()
        stem = next((stem for stem in reversed(_stems(str(key))) if stem in absent), None)
        if key in stems and isinstance(child, Branch):
            pending += reversed([(f"{key}.{inner}", node) for inner, node in child.children.items()])
        elif stem and key not in present:
            group = result.setdefault(stem, Branch("dict", {}))
            if isinstance(group, Branch):
                group.children[str(key)[len(stem) + 1 :]] = child
        else:
            result[key] = child
    return result


def _stems(key: str) -> list[str]:
    """Returns `a` and `a.b` for `a.b.c`."""
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]
