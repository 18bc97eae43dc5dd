"""Looks up what the ranks of a save stored at one path of its tree, and the pieces of each tensor.

Ranks that saved the same keys, shapes and dtypes share one schema, and form a *rank group*. A data-parallel
job has one such group, and a pipeline has one for each stage. The tree is walked once for each group and not
for each rank, which is what keeps a save of a thousand ranks cheap to plan.
"""

import json
from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from flashckpt.adapters.base import COMPOSITE
from flashckpt.restore.find.parts import RankPart
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats import index
from flashckpt_proto.formats.attachments import OMITTED
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.schema import NO_HINT, TensorHint, TensorType
from flashckpt_proto.formats.schema_groups import SchemaGroup
from flashckpt_proto.formats.tree import Branch, Node

_PART, _ROW = -2, -1  # the two columns that `RankGroupIndex` adds to the piece table
_FILTER_FROM = 9  # for fewer pieces than this, numpy's filter costs more than it saves


class StoredPiece(NamedTuple):
    """A box of one tensor, as one rank stored it."""

    part: RankPart
    row: int  # in the piece table of that part's index
    box: Box

    @property
    def columns(self) -> list[int]:
        """Its row of the piece table. `formats.index` names the columns."""
        columns: list[int] = self.part.index.pieces[self.row].tolist()
        return columns


class RankGroupIndex:
    """The joint index of the ranks that share one schema. It finds a tensor's pieces in all their parts."""

    def __init__(self, schema_group: SchemaGroup, parts: list[RankPart]) -> None:
        self.schema, self.parts = schema_group.schema, parts
        self._schema_group = schema_group
        self._omitted_boxes: dict[int, dict[int, list[tuple[Box, int]]]] = {}  # by part, and then by tensor

    @cached_property
    def whole_piece_rows(self) -> index.Table:
        """For each tensor that the first rank has to itself and stored as one piece, that piece's row.

        Any other tensor has -1. Those with a row need no search for pieces, which is the fast path of a
        restore at the same world size.
        """
        types, type_of = self.schema.types
        sizes = np.array([kind.nbytes if kind.group is None else 0 for kind in types], np.int64)[type_of]
        sizes[list(self.schema.aliases)] = 0
        table = self.parts[0].index.pieces
        whole = (table[:, index.NBYTES] == sizes[table[:, index.TENSOR]]) & (table[:, index.FRAME] >= 0)
        rows = np.full(len(sizes), -1, np.int64)
        rows[table[whole, index.TENSOR]] = np.flatnonzero(whole)
        return rows

    @cached_property
    def whole_pieces(self) -> dict[int, StoredPiece]:
        """The pieces of `whole_piece_rows`, by their tensor's number."""
        types, type_of = self.schema.types
        boxes, numbers = [Box.whole(kind.shape) for kind in types], np.flatnonzero(self.whole_piece_rows >= 0)
        rows = self.whole_piece_rows[numbers].tolist()
        fields = zip(repeat(self.parts[0]), rows, map(boxes.__getitem__, type_of[numbers].tolist()))
        # `StoredPiece(...)` would run a Python function for each.
        return dict(zip(numbers.tolist(), map(tuple.__new__, repeat(StoredPiece), fields)))

    @cached_property
    def tied(self) -> set[int]:
        """The numbers of the tensors that are under more than one key."""
        return {*self.schema.aliases, *self.schema.aliases.values()}

    @cached_property
    def omitted(self) -> set[int]:
        """The numbers of the tensors of which these ranks have saved only fingerprints."""
        return set(self.schema.omitted)

    def omitted_boxes(self, number: int, only_part: int | None) -> Iterator[tuple[Box, int]]:
        """Yields each box of a tensor that these ranks have left out, with its fingerprint."""
        if number in self.omitted:
            for position in range(len(self.parts)) if only_part is None else [only_part]:
                if position not in self._omitted_boxes:
                    self._omitted_boxes[position] = self._read_omitted_boxes(self.parts[position])
                yield from self._omitted_boxes[position].get(number, ())

    def _read_omitted_boxes(self, part: RankPart) -> dict[int, list[tuple[Box, int]]]:
        found: dict[int, list[tuple[Box, int]]] = {}
        with parsing(part.file.name):
            for number, offsets, sizes, fingerprint in json.loads(
                part.attachment(self.schema.attachment(OMITTED))
            ):
                if not len(offsets) == len(sizes) == len(self.schema.tensors[number].shape):
                    raise ValueError("an omitted box does not fit its tensor")
                box = Box(tuple(map(int, offsets)), tuple(map(int, sizes)))
                found.setdefault(number, []).append((box, int(fingerprint)))
        return found

    def pieces(self, number: int, only_part: int | None, box: Box) -> Iterator[StoredPiece]:
        """Yields the pieces of tensor `number` that can be read. Some of them may lie outside `box`.

        `only_part` limits them to the part at that position in `parts`.
        """
        table, ndim = self._piece_table[self._schema_group.rows(number)], len(box.sizes)
        sizes_at = (table.shape[1] + _PART + index.BOX) // 2
        offset_columns, size_columns = slice(index.BOX, index.BOX + ndim), slice(sizes_at, sizes_at + ndim)
        if len(table) >= _FILTER_FROM:
            offsets, sizes = table[:, offset_columns], table[:, size_columns]
            meets = ((offsets < np.add(box.offsets, box.sizes)) & (offsets + sizes > box.offsets)).all(axis=1)
            table = table[meets if only_part is None else meets & (table[:, _PART] == only_part)]
        for row in table.tolist():
            part = self.parts[row[_PART]]
            readable = row[index.FRAME] >= 0 or part.tier != "disk"  # a negative position is in memory only
            if readable and (only_part is None or only_part == row[_PART]):
                yield StoredPiece(part, row[_ROW], Box(tuple(row[offset_columns]), tuple(row[size_columns])))

    def fingerprint(self, number: int, only_part: int | None) -> list[list[int]]:
        """Returns the box and the digest of each piece of a tensor, in one part or else in the data files."""
        rows = self._schema_group.rows(number)
        table = self._piece_table[rows]
        kept = table[:, index.FRAME] >= 0 if only_part is None else table[:, _PART] == only_part
        boxes = index.boxes(table[:, :_PART], len(self.schema.tensors[number].shape))
        found: list[list[int]] = np.column_stack([*boxes, self._digests[rows]])[kept].tolist()
        return found

    def same_on_all_ranks(self, number: int) -> bool:
        """Returns whether a tensor that each rank saved for itself had the same bytes on all of them."""
        digests = self._digests[self._schema_group.rows(number)]
        if len(digests) > len(self.parts):  # a rank has it in several boxes
            return all(
                self.fingerprint(number, n) == self.fingerprint(number, 0) for n in range(len(self.parts))
            )
        return not (digests != digests[:1]).any()

    @cached_property
    def _piece_table(self) -> index.Table:
        """The pieces of all parts, sorted by tensor, each with its part's position and its row there."""
        stack = self._schema_group.piece_table
        return np.column_stack([stack.pieces, stack.member, stack.row])

    @cached_property
    def _digests(self) -> index.Table:
        """A digest of the payload for each row of `_piece_table`, made from the checksums of its blocks."""
        digests = []
        for part in self.parts:
            first = part.index.spans.first
            checksums = part.index.checksums[: first[-1]]
            position = np.arange(len(checksums)) - np.repeat(first[:-1], np.diff(first))
            # Odd weights make the order of the blocks count. A piece's span 0 is its frame, which does not.
            weighted = checksums * np.where(position, 2 * position + 1, 0).astype(np.uint64)
            digests.append(np.add.reduceat(weighted, first[:-1]) if len(checksums) else weighted)
        table, starts = self._piece_table, np.cumsum([0, *map(len, digests)])
        found: index.Table = np.concatenate(digests).view(np.int64)[starts[table[:, _PART]] + table[:, _ROW]]
        return found


# What was saved at one path: each rank group that has the path, with its container, tensor or plain value
# there. The group of the reading rank comes first, if it has the path.
SavedSubtrees = list[tuple[RankGroupIndex, Node]]


class StoredTensor(NamedTuple):
    """One version of a saved tensor: a single rank's own, or one that several ranks hold between them."""

    type: TensorType
    locations: list[tuple[RankGroupIndex, int]]  # the rank groups with pieces of it, and its number in each
    only_part: int | None  # for a single rank's own tensor, the position of that rank's part in its group

    @property
    def identity(self) -> tuple[RankGroupIndex, int]:
        """A key that is the same for tied tensors."""
        rank_group, number = self.locations[0]
        return rank_group, rank_group.schema.aliases.get(number, number)

    def fingerprint(self) -> list[list[int]]:
        """Returns a value that is equal for tensors that have equal bytes and were cut into equal pieces."""
        return sorted(
            piece
            for rank_group, number in self.locations
            for piece in rank_group.fingerprint(number, self.only_part)
        )


def branch_at(subtrees: SavedSubtrees) -> Branch | None:
    """Returns the container that the first rank group saved here, or None if it saved something else."""
    node = subtrees[0][1]
    return node if isinstance(node, Branch) else None


def notes_at(subtrees: SavedSubtrees) -> dict[str, Any]:
    """Returns the notes of the container that was saved here, such as a module's versions."""
    branch = branch_at(subtrees)
    return (branch and branch.notes) or {}


def tensor_at(subtrees: SavedSubtrees) -> TensorType | None:
    """Returns the type of the tensor that the first rank group saved here, or None if it is no tensor."""
    rank_group, node = subtrees[0]
    return rank_group.schema.tensors[node] if isinstance(node, int) and node >= 0 else None


def is_omitted(subtrees: SavedSubtrees) -> bool:
    """Returns whether some rank has left out the tensor that was saved here, or one of its parts."""

    def omits(rank_group: RankGroupIndex, node: Node) -> bool:
        if isinstance(node, int):
            return node in rank_group.omitted
        return COMPOSITE in (node.notes or {}) and any(omits(rank_group, n) for n in node.children.values())

    return any(rank_group.omitted and omits(rank_group, node) for rank_group, node in subtrees)


def has_tensors(node: Node) -> bool:
    return node >= 0 if isinstance(node, int) else any(map(has_tensors, node.children.values()))


def hint_at(subtrees: SavedSubtrees) -> TensorHint:
    """Returns the hint of the tensor that the first rank group saved here."""
    rank_group, node = subtrees[0]
    return rank_group.schema.hints.get(node, NO_HINT) if isinstance(node, int) else NO_HINT


def describe(subtrees: SavedSubtrees) -> str:
    """Says what was saved here, for an error message."""
    if kind := tensor_at(subtrees):
        return f"{kind.dtype} {list(kind.shape)}"
    if composite := notes_at(subtrees).get(COMPOSITE):
        return f"a {composite} tensor"
    branch = branch_at(subtrees)
    return f"a {branch.kind}" if branch else "a plain value"
