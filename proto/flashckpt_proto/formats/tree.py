"""The tree of a saved state: containers, with numbered tensors and plain values as their leaves."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeVar

MAX_DEPTH = 100
SEQUENCES = ("list", "tuple")
MAPPINGS = ("dict", "OrderedDict", "defaultdict", "Counter")


class OtherKey(NamedTuple):
    """A key that is neither a string nor a 64-bit int."""

    encoded: str
    label: str

    def __str__(self) -> str:
        return self.label


Key = str | int | OtherKey
KeyPath = tuple[Key, ...]


class Branch(NamedTuple):
    """A container. A child n >= 0 is tensor n; a child n < 0 is plain value ~n."""

    kind: str
    children: dict[Key, "Branch | int"]
    notes: dict[str, Any] | None = None


Node = Branch | int
Owner = TypeVar("Owner")


def dotted(path: Iterable[Key]) -> str:
    """Returns a path as messages and flat keys spell it."""
    keys = list(map(str, path))
    return ".".join(keys) if keys else "the state"


def leaves(branch: Branch, path: KeyPath = ()) -> Iterator[tuple[KeyPath, int]]:
    """Yields the path and the number of each leaf."""
    for key, child in branch.children.items():
        if isinstance(child, Branch):
            yield from leaves(child, (*path, key))
        else:
            yield (*path, key), child


def merged_children(nodes: Iterable[tuple[Owner, Node]]) -> dict[Key, list[tuple[Owner, Node]]]:
    """Returns the children of one path across several ranks' trees, each with the tree that it is from."""
    merged: dict[Key, list[tuple[Owner, Node]]] = {}
    for owner, node in nodes:
        if isinstance(node, Branch):
            for key, child in node.children.items():
                merged.setdefault(key, []).append((owner, child))
    return merged


def flat_names(kind: str, keys: list[Key]) -> Sequence[str | int]:
    """Returns a container's keys as stock DCP spells them. A mapping's become distinct strings."""
    if kind in SEQUENCES:
        return range(len(keys))
    return _distinct(list(map(str, keys)), sorted(range(len(keys)), key=lambda n: type(keys[n]) is not str))


def flat_paths(paths: list[tuple[str | int, ...]]) -> list[tuple[str | int, ...]]:
    """Makes paths distinct that spell one key, like `a.b` and `a: {b}`: a later one gets `~1`.

    Escaping the key alone would not do: stock DCP rebuilds the tree from the paths, and flattens it again.
    """
    while True:
        first: dict[str, int] = {}
        clashing = [path for n, path in enumerate(paths) if first.setdefault(dotted(path), n) != n]
        if not clashing:
            return paths
        taken = {path[:end] for path in paths for end in range(1, len(path) + 1)}
        renamed: dict[tuple[str | int, ...], str] = {}
        for path in clashing:
            old = path[: max(end for end, key in enumerate(path, 1) if type(key) is str)]
            renamed[old] = next(new for n in count(1) if (*old[:-1], new := f"{old[-1]}~{n}") not in taken)
        paths = [tuple(renamed.get(path[:end], key) for end, key in enumerate(path, 1)) for path in paths]


def _distinct(names: list[str], precedence: Sequence[int]) -> list[str]:
    """Makes names distinct.

    Of equal ones, the first in `precedence` stays, and the others get `~1` and so on.
    """
    taken = set(names)
    if len(taken) == len(names):
        return names
    counts: dict[str, int] = {}
    result = list(names)
    for position in precedence:
        name = names[position]
        if name in counts:
            while result[position] in taken:
                counts[name] += 1
                result[position] = f"{name}~{counts[name]}"
            taken.add(result[position])
        counts.setdefault(name, 0)
    return result


def to_json(branch: Branch) -> list[Any]:
    children = [to_json(c) if isinstance(c, Branch) else c for c in branch.children.values()]
    return [branch.kind, None if branch.kind in SEQUENCES else list(branch.children), children, branch.notes]


def from_json(data: Any, tensors: int, values: int, depth: int = 0) -> Branch:
    """Returns the tree in `data`. Raises ValueError or TypeError unless it has so many tensors and values."""
    kind, keys, children, notes = data
    if depth > MAX_DEPTH or kind not in SEQUENCES + MAPPINGS or type(children) is not list:
        raise ValueError("a container is malformed or nested too deeply")
    if notes is not None and type(notes) is not dict:
        raise ValueError("a container's notes are malformed")
    if kind in SEQUENCES:
        keys = range(len(children))
    elif not {*map(type, keys)} <= {str, int}:
        keys = [key if type(key) in (str, int) else OtherKey(*map(str.__str__, key)) for key in keys]
    numbers = [child for child in children if type(child) is int]
    if numbers and not (-values <= min(numbers) and max(numbers) < tensors):
        raise ValueError("a leaf's number is out of range")
    if len(numbers) < len(children):
        children = [c if type(c) is int else from_json(c, tensors, values, depth + 1) for c in children]
    return Branch(kind, dict(zip(keys, children, strict=True)), notes)
