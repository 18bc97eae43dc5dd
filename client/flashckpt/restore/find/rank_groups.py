"""What the ranks of a save hold at one path of its tree, and the pieces of each tensor."""

from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from flashckpt.restore.find.parts import Part
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.formats import index
from flashckpt_proto.formats.schema import TensorType
from flashckpt_proto.formats.schema_groups import SchemaGroup
from flashckpt_proto.formats.tree import Branch, Node


class StoredPiece(NamedTuple):
    part: Part
    row: int
    box: Box

    @property
    def columns(self) -> list[int]:
        found: list[int] = self.part.index.pieces[self.row].tolist()
        return found


class RankGroupIndex:
    """The parts that have one schema."""

    def __init__(self, family: SchemaGroup, parts: list[Part]) -> None:
        self.family, self.schema, self.parts = family, family.schema, parts

    @cached_property
    def _table(self) -> index.Table:
        stack = self.family.stack
        return np.column_stack([stack.pieces, stack.member, stack.row])

    @cached_property
    def digests(self) -> index.Table:
        """One for each piece of the stack, from its blocks' checksums."""
        digests = []
        for part in self.parts:
            first = part.index.spans.first
            sums = part.index.checksums[: first[-1]]
            block = np.arange(len(sums)) - np.repeat(first[:-1], np.diff(first))
            mixed = sums * np.where(block, 2 * block + 1, 0).astype(np.uint64)  # block 0 is the frame
            digests.append(np.add.reduceat(mixed, first[:-1]) if len(sums) else mixed)
        stack = self.family.stack
        starts = np.cumsum([0, *map(len, digests)])
        found: index.Table = np.concatenate(digests).view(np.int64)[starts[stack.member] + stack.row]
        return found

    @cached_property
    def wholes(self) -> dict[int, StoredPiece]:
        """The first part's own tensors that are one piece each, by their number."""
        part, (kinds, kind_of) = self.parts[0], self.schema.types
        boxes = [Box.whole(kind.shape) for kind in kinds]
        wanted = np.array([kind.nbytes * (kind.group is None) for kind in kinds], np.int64)[kind_of]
        wanted[list(self.schema.aliases)] = 0
        table = part.index.pieces
        whole = (table[:, index.NBYTES] == wanted[table[:, index.TENSOR]]) & (table[:, index.FRAME] >= 0)
        numbers, rows = table[whole, index.TENSOR], np.flatnonzero(whole).tolist()
        its_box = map(boxes.__getitem__, kind_of[numbers].tolist())
        fields = zip(repeat(part), rows, its_box)
        # No Python call for each.
        return dict(zip(numbers.tolist(), map(tuple.__new__, repeat(StoredPiece), fields)))

    def pieces(self, number: int, member: int | None, box: Box) -> Iterator[StoredPiece]:
        """Those in reach. Of many, only those that meet `box`."""
        table, ndim = self._table[self.family.rows(number)], len(box.sizes)
        sizes_at = (table.shape[1] - 2 + index.BOX) // 2
        if len(table) > 8:
            offsets, sizes = table[:, index.BOX : index.BOX + ndim], table[:, sizes_at : sizes_at + ndim]
            meets = ((offsets < np.add(*box)) & (offsets + sizes > box.offsets)).all(axis=1)
            table = table[meets if member is None else meets & (table[:, -2] == member)]
        for row in table.tolist():
            part = self.parts[row[-2]]
            if (member is None or member == row[-2]) and (row[index.FRAME] >= 0 or part.place != "disk"):
                held = Box(tuple(row[index.BOX : index.BOX + ndim]), tuple(row[sizes_at : sizes_at + ndim]))
                yield StoredPiece(part, row[-1], held)


RankGroups = list[
    tuple[RankGroupIndex, Node]
]  # who has a path, and what they have there; the reader's own part first


class StoredTensor(NamedTuple):
    """One version of a tensor."""

    type: TensorType
    holders: list[tuple[RankGroupIndex, int]]
    member: int | None  # of the one holding, if the tensor is one rank's own

    @property
    def identity(self) -> tuple[RankGroupIndex, int]:
        """The same for tied tensors."""
        holding, number = self.holders[0]
        return holding, holding.schema.aliases.get(number, number)

    def fingerprint(self) -> list[list[int]]:
        """Equal for tensors that have equal bytes and were cut in the same way."""
        found = []
        for holding, number in self.holders:
            rows, stack = holding.family.rows(number), holding.family.stack
            pieces = stack.pieces[rows]
            kept = pieces[:, index.FRAME] >= 0 if self.member is None else stack.member[rows] == self.member
            boxes = index.boxes(pieces, len(self.type.shape))
            found += np.column_stack([*boxes, holding.digests[rows]])[kept].tolist()
        return sorted(found)


def branch_at(holders: RankGroups) -> Branch | None:
    node = holders[0][1]
    return node if isinstance(node, Branch) else None


def notes_at(holders: RankGroups) -> dict[str, Any]:
    branch = branch_at(holders)
    return (branch and branch.notes) or {}


def tensor_at(holders: RankGroups) -> TensorType | None:
    holding, node = holders[0]
    return holding.schema.tensors[node] if isinstance(node, int) and node >= 0 else None


def describe(holders: RankGroups) -> str:
    if kind := tensor_at(holders):
        return f"{kind.dtype} {list(kind.shape)}"
    branch = branch_at(holders)
    return f"a {branch.kind}" if branch else "a plain value"
