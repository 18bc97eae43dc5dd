"""The part of a save that a dotted key names. A module's names have dots too, so it may end inside one."""

from collections.abc import Iterator
from typing import NamedTuple

from flashckpt.adapters.base import COMPOSITE
from flashckpt.adapters.module_restore import ENGINE_KEY
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees, branch_at, notes_at, tensor_at
from flashckpt_proto.errors import UsageError, some_of
from flashckpt_proto.formats.tree import KeyPath


class Chosen(NamedTuple):
    """One part of a save, with its name in the export."""

    name: str  # what is left of its dotted path after the key; empty if the key names just this
    subtrees: SavedSubtrees
    path: KeyPath
    is_inner: bool = False  # it is a part of one tensor, such as the scales of a quantized one

    @property
    def is_branch(self) -> bool:
        return branch_at(self.subtrees) is not None

    @property
    def is_tensor(self) -> bool:
        return tensor_at(self.subtrees) is not None


def select(saved: CheckpointReader, key: str) -> list[Chosen]:
    """Returns the parts that a dotted key names."""
    if not key:
        return [_chosen(saved, "", saved.root, ())]
    chosen = list(_below(saved, saved.root, (), key))
    if not chosen:
        tops = dict.fromkeys(str(top).partition(".")[0] for top in saved.children(saved.root))
        raise UsageError(
            f"This save has no key {key!r}. Its keys start with: {some_of(list(tops))}. "
            "`flashckpt inspect` lists them all."
        )
    if len(chosen) > 1 and not all(each.name for each in chosen):
        paths = some_of([repr(each.path) for each in chosen])
        raise UsageError(
            f"The key {key!r} is ambiguous in this save: it matches {paths}. Choose a shorter one."
        )
    return chosen


def leaves(saved: CheckpointReader, chosen: Chosen) -> Iterator[Chosen]:
    """Yields the leaves below a part, with the keys of all ranks, since pipeline stages differ in them."""
    if not chosen.is_branch:
        yield chosen._replace(name=chosen.name or str(chosen.path[-1]))
        return
    for key, subtrees in saved.children(chosen.subtrees).items():
        if key == engine_key(chosen):
            continue
        name = f"{chosen.name}.{key}" if chosen.name else str(key)
        is_inner = chosen.is_inner or COMPOSITE in notes_at(chosen.subtrees)
        yield from leaves(
            saved, _chosen(saved, name, subtrees, (*chosen.path, key))._replace(is_inner=is_inner)
        )


def engine_key(chosen: Chosen) -> str | None:
    """Returns the key of an engine's training state, if the export is of that engine's model alone."""
    return None if chosen.name else notes_at(chosen.subtrees).get(ENGINE_KEY)


def _below(saved: CheckpointReader, subtrees: SavedSubtrees, path: KeyPath, key: str) -> Iterator[Chosen]:
    for child, found in saved.children(subtrees).items():
        label = str(child)
        if f"{label}.".startswith(f"{key}."):
            yield _chosen(saved, label[len(key) + 1 :], found, (*path, child))
        elif key.startswith(f"{label}."):
            yield from _below(saved, found, (*path, child), key[len(label) + 1 :])


def _chosen(saved: CheckpointReader, name: str, subtrees: SavedSubtrees, path: KeyPath) -> Chosen:
    return Chosen(name, saved.resolve_conflict(subtrees, path, union=True), path)
