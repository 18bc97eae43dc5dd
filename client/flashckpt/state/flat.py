"""Converts states as DCP has them: flat keys, with `planner_data` to tell the path of each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flashckpt_proto.formats.tree import MAX_DEPTH

FlatPath = tuple[str | int, ...]
FLATTENED = "flattened"  # the note on the root of a save that came through DCP
SAVE_ID = "save_id"  # another note there: the number of the plain value that holds it, outside the tree
RAW = "flashckpt.dcp bytes"  # a pair of this and bytes stands for what a planner has encoded by itself
_MAX_GAP = 1000


@dataclass(frozen=True)
class Flattened:
    """A whole state that DCP has flattened: its keys have become strings, and its empty dicts are gone."""

    tree: dict[str, Any]
    save_id: str  # the writer's, which DCP's `StorageMeta` shows to a reader


@dataclass(frozen=True)
class Whole:
    """A leaf that is saved as one plain value, whatever is inside it."""

    value: Any


def planner_bytes(value: Any) -> bytes | None:
    """Returns the bytes that a DCP planner has encoded by itself, or None for any other value."""
    pair = type(value) is tuple and list(map(type, value[:3])) == [str, bytes]
    return value[1] if pair and value[0] == RAW else None


def path_for(key: str, planner_data: Any) -> FlatPath:
    """Returns a flat key's path. It stays flat if a planner has renamed the key and not its path."""
    path = planner_data.get(key) if type(planner_data) is dict else None
    if type(path) not in (tuple, list) or not path or len(path) >= MAX_DEPTH or type(path[0]) is not str:
        return (key,)
    known = all(type(part) is str or (type(part) is int and part >= 0) for part in path)
    return tuple(path) if known and ".".join(map(str, path)) == key else (key,)


class _Level(dict[Any, Any]):
    """A container under construction, as opposed to a leaf that is a dict."""


def nest(leaves: Iterable[tuple[FlatPath, Any]]) -> dict[str, Any]:
    """Returns the tree that has these leaves. Raises ValueError if a path is both a leaf and a container."""
    root = _Level()
    for path, leaf in leaves:
        level = root
        for part in path[:-1]:
            level = level.setdefault(part, _Level())
            if type(level) is not _Level:
                break
        if type(level) is not _Level or level.setdefault(path[-1], leaf) is not leaf:
            raise ValueError(f"{'.'.join(map(str, path))} is both a value and a container")
    tree: dict[str, Any] = _finished(root)
    return tree


def _finished(level: Any) -> Any:
    """Turns the levels into dicts, or into lists where their keys are positions."""
    if type(level) is not _Level:
        return level
    if set(map(type, level)) == {int} and max(level) < len(level) + _MAX_GAP:
        return [_finished(level.get(position, {})) for position in range(max(level) + 1)]
    return {str(key): _finished(item) for key, item in level.items()}
