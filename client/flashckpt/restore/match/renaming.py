"""Moves the entries of a saved tree to where the live state has them: by `rename=`, and for tied weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from flashckpt.adapters.live_state import LiveState
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.match.key_mapping import parts_of
from flashckpt.restore.match.warm_start import WarmStart
from flashckpt_proto.errors import MismatchError, some_of
from flashckpt_proto.formats.tree import MAPPINGS, Branch, Key, KeyPath, Node, dotted, leaves


def rename(saved: CheckpointReader, live: LiveState | None, rules: WarmStart) -> None:
    """Replaces the reader's trees by renamed ones, and raises if a rule has matched nothing."""
    saved.require_all_ranks()
    live, used, before = live or LiveState(None), set[str | None](), saved.rank_groups[0].schema.root
    for rank_group in saved.rank_groups:
        moved: list[tuple[str, Node]] = []
        root = _without_moved(rank_group.schema.root, (), rules, moved, used, live.state is None)
        for name, node in moved:
            root = _with_entry(root, name, node, live, live.state)
        rank_group.schema = replace(rank_group.schema, root=root)
    saved.root = [(rank_group, rank_group.schema.root) for rank_group in saved.rank_groups]
    wanted = list(rules.rename) if isinstance(rules.rename, Mapping) else [None]
    if unused := [old for old in wanted if old not in used]:
        what = (
            "changes no key"
            if unused == [None]
            else f"has {some_of(list(map(repr, unused)))}, which no saved key starts with"
        )
        keys = some_of([dotted(path) for path, _ in leaves(before)])
        raise MismatchError(f"rename {what}. The checkpoint has {keys}. Nothing was changed.")


def add_tied_keys(saved: CheckpointReader, live: LiveState) -> None:
    """Adds the keys that safetensors leaves out: those of tensors that are tied to a stored one."""

    def completed(branch: Branch, value: Any) -> Branch:
        parts, children = parts_of(live, value) or {}, dict(branch.children)
        if isinstance(value, torch.nn.Module):
            tensors = {key: item for key, item in parts.items() if isinstance(item, torch.Tensor)}
            stored = {id(item): children[key] for key, item in tensors.items() if key in children}
            children = {
                key: stored[id(item)] for key, item in tensors.items() if id(item) in stored
            } | children
        for key, child in children.items():
            if isinstance(child, Branch):
                children[key] = completed(child, parts.get(key))
        return branch._replace(children=children)

    (rank_group,) = saved.rank_groups
    rank_group.schema = replace(rank_group.schema, root=completed(rank_group.schema.root, live.state))
    saved.root = [(rank_group, rank_group.schema.root)]


def _without_moved(
    branch: Branch,
    path: KeyPath,
    rules: WarmStart,
    moved: list[tuple[str, Node]],
    used: set[str | None],
    is_stateless: bool,
) -> Branch:
    """Returns a copy of the branch without the entries that get a new name, and adds those to `moved`."""
    staying: dict[Key, Node] = {}
    for key, child in branch.children.items():
        name = dotted(below := (*path, key))
        if (
            isinstance(child, Branch)
            and child.kind in MAPPINGS
            and not _moves_whole(rules, name, child, is_stateless)
        ):
            rest = _without_moved(child, below, rules, moved, used, is_stateless)
            if rest.children or not child.children or is_stateless:
                staying[key] = rest
            continue
        new, prefix = rules.new_name(name)
        if new != name or prefix is not None:
            used.add(prefix)
        if new == name:
            staying[key] = child
        else:
            moved.append((new, child))
    return branch._replace(children=staying)


def _moves_whole(rules: WarmStart, name: str, branch: Branch, is_stateless: bool) -> bool:
    """Returns whether a prefix names this very container, and it holds containers, as an optimizer does."""
    prefixes = rules.rename if isinstance(rules.rename, Mapping) else {}
    is_named = bool(prefixes.get(name)) and not any(old.startswith(f"{name}.") for old in prefixes)
    return is_named and (is_stateless or any(isinstance(child, Branch) for child in branch.children.values()))


def _with_entry(branch: Branch, name: str, node: Node, live: LiveState, value: Any) -> Branch:
    """Returns the branch with `node` under a dotted name, which is split where the live `value` is nested."""
    parts = parts_of(live, value) or {}
    stems = [name[:end] for end, char in enumerate(name) if char == "."]
    stem = next((each for each in reversed(stems) if parts_of(live, parts.get(each)) is not None), None)
    if live.state is None:  # then the saved tree shows the nesting
        stem = next((each for each in stems if isinstance(branch.children.get(each), Branch)), None)
    if stem is not None and name not in parts:
        inner = branch.children.get(stem, Branch("dict", {}))
        if isinstance(inner, Branch):
            branch.children[stem] = _with_entry(inner, name[len(stem) + 1 :], node, live, parts.get(stem))
            return branch
    if name in branch.children:
        raise MismatchError(
            f"rename gives the name {name!r} to two entries of the checkpoint. Nothing was changed."
        )
    branch.children[name] = node
    return branch
