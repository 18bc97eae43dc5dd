"""A save as stock PyTorch sees it: flat keys, each with the lowest rank's version of its value."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flashckpt_proto.errors import MismatchError
from flashckpt_proto.formats import coverage, tree
from flashckpt_proto.formats.index import FRAME, FRAME_END, Index, Table, boxes
from flashckpt_proto.formats.schema import NOBODY, Group, TensorType
from flashckpt_proto.formats.schema_groups import SchemaGroup, families
from flashckpt_proto.saves import SAME_SAVES

Holders = list[tuple[SchemaGroup, tree.Node]]
StockPath = tuple[str | int, ...]


class Chunks(NamedTuple):
    """One row for each."""

    places: Table  # the rank, and the position and length of the frame in its data file
    offsets: Table
    sizes: Table


class TensorItem(NamedTuple):
    key: str
    path: StockPath
    type: TensorType
    chunks: Chunks


class ValueItem(NamedTuple):
    key: str
    path: StockPath
    rank: int
    number: int


class _Durable:
    """The pieces of one family that are in its data files."""

    def __init__(self, family: SchemaGroup) -> None:
        stack = family.stack
        ranks, frames = np.array([index.seal.rank for index in family.indexes]), stack.pieces[:, FRAME]
        self.places = np.column_stack([ranks[stack.member], frames, stack.pieces[:, FRAME_END] - frames])
        self.kept = frames >= 0
        weights = coverage.weights(*boxes(stack.pieces)) * self.kept
        self.sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(weights, dtype=np.uint64)])


def items(indexes: list[Index]) -> Iterator[TensorItem | ValueItem]:
    """`indexes` are in rank order. Raises if the pieces do not cover some tensor exactly."""
    durable = {family: _Durable(family) for family in families(indexes)}
    found = list(_walk([(family, family.schema.root) for family in durable], ()))
    for path, (_, holders) in zip(tree.flat_paths([path for path, _ in found]), found):
        key, (family, number) = tree.dotted(path), holders[0]
        assert isinstance(number, int)
        tensors = [(f, node) for f, node in holders if isinstance(node, int) and node >= 0]
        tensors = [(f, node) for f, node in tensors if f.schema.tensors[node].group != NOBODY] or tensors
        _check_coverage(key, tensors, durable)
        if number < 0:
            yield ValueItem(key, path, family.indexes[0].seal.rank, ~number)
        else:
            yield TensorItem(key, path, family.schema.tensors[number], _chunks(tensors, durable))


def _walk(holders: Holders, path: StockPath) -> Iterator[tuple[StockPath, Holders]]:
    branch = holders[0][1]
    if not isinstance(branch, tree.Branch):
        yield path, holders
        return
    children = tree.merged_children(holders)
    for key, name in zip(children, tree.flat_names(branch.kind, list(children))):
        yield from _walk(children[key], (*path, name))


def _check_coverage(
    key: str, tensors: list[tuple[SchemaGroup, int]], durable: dict[SchemaGroup, _Durable]
) -> None:
    left: dict[Group, int] = {}
    types: dict[Group, TensorType] = {}
    for family, number in tensors:
        tensor, rows, sums = family.schema.tensors[number], family.rows(number), durable[family].sums
        if tensor.group is not None:
            if types.setdefault(tensor.group, tensor)[:2] != tensor[:2]:
                raise MismatchError(f"The ranks that share {key} disagree on its shape or dtype.")
            weight = int(sums[rows.stop]) - int(sums[rows.start])
            left[tensor.group] = left.get(tensor.group, coverage.whole(tensor.shape)) - weight
    if any(weight % coverage.MODULUS for weight in left.values()):
        raise MismatchError(f"The ranks' pieces of {key} leave a gap or overlap. {SAME_SAVES}")


def _chunks(tensors: list[tuple[SchemaGroup, int]], durable: dict[SchemaGroup, _Durable]) -> Chunks:
    lowest, first = tensors[0]
    kind, found = lowest.schema.tensors[first], []
    for family, number in tensors if kind.group else tensors[:1]:
        if family.schema.tensors[number].group == kind.group:
            rows = family.rows(number)
            kept = durable[family].kept[rows] if kind.group else family.stack.member[rows] == 0
            found.append(
                (durable[family].places[rows][kept], *boxes(family.stack.pieces[rows][kept], len(kind.shape)))
            )
    return Chunks(*found[0] if len(found) == 1 else map(np.concatenate, zip(*found)))
