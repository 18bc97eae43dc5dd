"""Lists a save as stock DCP sees it: flat keys, each with the lowest rank's version of its value."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flashckpt_proto.errors import MismatchError
from flashckpt_proto.formats import coverage, tree
from flashckpt_proto.formats.index import FRAME, FRAME_END, Index, Table, boxes
from flashckpt_proto.formats.schema import NOBODY, Group, TensorType
from flashckpt_proto.formats.schema_groups import SchemaGroup, group_by_schema
from flashckpt_proto.saves import SAME_SAVES

Subtrees = list[tuple[SchemaGroup, tree.Node]]
StockPath = tuple[str | int, ...]


class Chunks(NamedTuple):
    """The stored boxes of one tensor, one in each row."""

    places: Table  # the rank, and the position and length of the frame in its data file
    offsets: Table
    sizes: Table


class TensorItem(NamedTuple):
    """A tensor under its flat key."""

    key: str
    path: StockPath
    type: TensorType
    chunks: Chunks


class ValueItem(NamedTuple):
    """A plain value under its flat key, with the rank that has it and its number there."""

    key: str
    path: StockPath
    rank: int
    number: int


class _PiecesOnDisk:
    """The pieces of one schema group that are in its data files, with running sums for `coverage`."""

    def __init__(self, group: SchemaGroup) -> None:
        piece_table = group.piece_table
        ranks, frames = np.array([index.seal.rank for index in group.indexes]), piece_table.pieces[:, FRAME]
        self.places = np.column_stack(
            [ranks[piece_table.member], frames, piece_table.pieces[:, FRAME_END] - frames]
        )
        self.kept = frames >= 0
        self.omitted = set(group.schema.omitted)
        weights = coverage.weights(*boxes(piece_table.pieces)) * self.kept
        self.sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(weights, dtype=np.uint64)])


def items(indexes: list[Index]) -> Iterator[TensorItem | ValueItem]:
    """Yields the save's items from its indexes, in rank order, without the weights that it omits.

    It raises if pieces leave a gap or overlap.
    """
    durable = {group: _PiecesOnDisk(group) for group in group_by_schema(indexes)}
    found = list(_walk([(group, group.schema.root) for group in durable], ()))
    for path, (_, subtrees) in zip(tree.flat_paths([path for path, _ in found]), found):
        key, (group, number) = tree.dotted(path), subtrees[0]
        assert isinstance(number, int)
        tensors = [(f, node) for f, node in subtrees if isinstance(node, int) and node >= 0]
        tensors = [(f, node) for f, node in tensors if f.schema.tensors[node].group != NOBODY] or tensors
        if any(node in durable[f].omitted for f, node in tensors):
            continue
        _check_coverage(key, tensors, durable)
        if number < 0:
            yield ValueItem(key, path, group.indexes[0].seal.rank, ~number)
        else:
            yield TensorItem(key, path, group.schema.tensors[number], _chunks(tensors, durable))


def _walk(subtrees: Subtrees, path: StockPath) -> Iterator[tuple[StockPath, Subtrees]]:
    """Yields each leaf's path, with the groups that have it."""
    branch = subtrees[0][1]
    if not isinstance(branch, tree.Branch):
        yield path, subtrees
        return
    children = tree.merged_children(subtrees)
    for key, name in zip(children, tree.flat_names(branch.kind, list(children))):
        yield from _walk(children[key], (*path, name))


def _check_coverage(
    key: str, tensors: list[tuple[SchemaGroup, int]], durable: dict[SchemaGroup, _PiecesOnDisk]
) -> None:
    """Raises unless the ranks that share a tensor have stored each of its elements exactly once."""
    left: dict[Group, int] = {}
    types: dict[Group, TensorType] = {}
    for group, number in tensors:
        tensor, rows, sums = group.schema.tensors[number], group.rows(number), durable[group].sums
        if tensor.group is not None:
            if types.setdefault(tensor.group, tensor)[:2] != tensor[:2]:
                raise MismatchError(f"The ranks that share {key} disagree on its shape or dtype.")
            weight = int(sums[rows.stop]) - int(sums[rows.start])
            left[tensor.group] = left.get(tensor.group, coverage.whole(tensor.shape)) - weight
    if any(weight % coverage.MODULUS for weight in left.values()):
        raise MismatchError(f"The ranks' pieces of {key} leave a gap or overlap. {SAME_SAVES}")


def _chunks(tensors: list[tuple[SchemaGroup, int]], durable: dict[SchemaGroup, _PiecesOnDisk]) -> Chunks:
    """Returns the chunks of the version of a tensor that the lowest rank has."""
    lowest, first = tensors[0]
    kind, found = lowest.schema.tensors[first], []
    sharing = tensors if kind.group else tensors[:1]
    for group, number in sharing:
        if group.schema.tensors[number].group == kind.group:
            rows = group.rows(number)
            kept = durable[group].kept[rows] if kind.group else group.piece_table.member[rows] == 0
            found.append(
                (
                    durable[group].places[rows][kept],
                    *boxes(group.piece_table.pieces[rows][kept], len(kind.shape)),
                )
            )
    return Chunks(*found[0] if len(found) == 1 else map(np.concatenate, zip(*found)))
