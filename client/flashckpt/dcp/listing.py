"""Lists a save under DCP's flat keys, and makes the `Metadata` that tells a planner of it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees, branch_at, tensor_at
from flashckpt.state.flat import SAVE_ID, FlatPath
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.tensors import dtype_of
from flashckpt_proto.errors import MismatchError
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import KeyPath


class Leaf(NamedTuple):
    """One of DCP's items: its path as DCP spells it, and in our tree."""

    flat_path: FlatPath
    path: KeyPath
    is_tensor: bool


def leaves(saved: CheckpointReader) -> dict[str, Leaf]:
    """Returns the items of all ranks by their flat keys."""
    saved.require_all_ranks()
    found = list(_walk(saved, saved.root, (), ()))
    return dict(zip(map(tree.dotted, tree.flat_paths([leaf.flat_path for leaf in found])), found))


def subtrees_at(
    saved: CheckpointReader, path: KeyPath, known: dict[KeyPath, dict[tree.Key, SavedSubtrees]]
) -> SavedSubtrees:
    """Returns what was saved at a path, which may be nothing. `known` caches the containers on the way."""
    if not path:
        return saved.root
    if path[:-1] not in known:
        above = subtrees_at(saved, path[:-1], known)
        known[path[:-1]] = saved.children(above) if above else {}
    return known[path[:-1]].get(path[-1], [])


def metadata(saved: CheckpointReader, found: dict[str, Leaf]) -> Metadata:
    known: dict[KeyPath, dict[tree.Key, SavedSubtrees]] = {}
    described: dict[str, STORAGE_TYPES] = {
        key: _tensor(saved, subtrees_at(saved, leaf.path, known), leaf.path)
        if leaf.is_tensor
        else BytesStorageMetadata()
        for key, leaf in found.items()
    }
    return Metadata(described, planner_data={key: leaf.flat_path for key, leaf in found.items()})


def save_id(saved: CheckpointReader) -> str | None:
    """Returns the `save_id` of the FlashWriter of rank 0, or None if none made this save."""
    parts = ((part, rank_group.schema) for rank_group in saved.rank_groups for part in rank_group.parts)
    first, schema = min(parts, key=lambda pair: pair[0].index.seal.rank)
    number = (schema.root.notes or {}).get(SAVE_ID)
    with parsing(first.file.name):
        return None if number is None else str(saved.decode(first, number, (SAVE_ID,)))


def _walk(
    saved: CheckpointReader, subtrees: SavedSubtrees, flat_path: FlatPath, path: KeyPath
) -> Iterator[Leaf]:
    """Yields the items below a path. To DCP's planners, a tuple or a NumPy array is one plain value."""
    node, kind = branch_at(subtrees), tensor_at(subtrees)
    if node is None or (node.kind == "tuple" and path):
        yield Leaf(flat_path, path, kind is not None and kind.form != "numpy")
        return
    children = saved.children(subtrees)
    for (key, child), name in zip(children.items(), tree.flat_names(node.kind, list(children))):
        yield from _walk(saved, child, (*flat_path, name), (*path, key))


def _tensor(saved: CheckpointReader, subtrees: SavedSubtrees, path: KeyPath) -> TensorStorageMetadata:
    kind = tensor_at(subtrees)
    assert kind is not None
    boxes = [whole := Box.whole(kind.shape)]
    try:
        if whole.volume:
            boxes = [box for _, box in saved.cover(saved.tensor(subtrees, path), whole, path)]
    except MismatchError:  # it differed by rank, which matters only if it is asked for
        pass
    chunks = [ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in boxes]
    return TensorStorageMetadata(TensorProperties(dtype_of(kind)), torch.Size(kind.shape), chunks)
