"""One save as one rank reads it: whose version of each entry it gets, and which pieces hold that.

At the same world size a rank needs only its own part and its partners', so that is tried first. Anything
that they cannot answer raises NeedEveryone, and the plan is made again over all parts.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from flashckpt.restore.find.parts import PLACES, Part, Parts
from flashckpt.state import values
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.errors import DamagedError, MismatchError
from flashckpt_proto.formats import index, tree
from flashckpt_proto.formats.families import Family, families
from flashckpt_proto.formats.schema import NOBODY, SMALL_BYTES, TensorType
from flashckpt_proto.formats.tree import Branch, KeyPath, Node


class NeedEveryone(Exception):
    pass


class StoredPiece(NamedTuple):
    part: Part
    row: int
    columns: list[int]
    box: Box


class Holding:
    """The parts that have one schema."""

    def __init__(self, family: Family, parts: list[Part]) -> None:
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
        part, kinds = self.parts[0], self.schema.tensors
        own = {id(kind): kind for kind in kinds if kind.group is None}
        boxes = {key: Box.whole(kind.shape) for key, kind in own.items()}
        sizes = {key: kind.nbytes for key, kind in own.items()}
        wanted = np.array([sizes.get(id(kind), 0) for kind in kinds], np.int64)
        wanted[list(self.schema.aliases)] = 0
        table = part.index.pieces
        whole = (table[:, index.NBYTES] == wanted[table[:, index.TENSOR]]) & (table[:, index.FRAME] >= 0)
        numbers, rows = table[whole, index.TENSOR].tolist(), np.flatnonzero(whole).tolist()
        fields = zip(
            repeat(part), rows, table[whole, : index.BOX].tolist(), [boxes[id(kinds[n])] for n in numbers]
        )
        return dict(zip(numbers, map(tuple.__new__, repeat(StoredPiece), fields)))  # no Python call for each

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
                yield StoredPiece(part, row[-1], row, held)


Holders = list[tuple[Holding, Node]]  # who has a path, and what they have there; the reader's own part first


class StoredTensor(NamedTuple):
    """One version of a tensor."""

    type: TensorType
    holders: list[tuple[Holding, int]]
    member: int | None  # of the one holding, if the tensor is one rank's own

    @property
    def identity(self) -> tuple[Holding, int]:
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


class Saved:
    def __init__(
        self, parts: Parts, rank: int, world_size: int, *, everyone: bool, allow_pickle: bool
    ) -> None:
        old_world = parts.candidate.world_size
        self.same_world = old_world == world_size
        self.everyone = everyone or not self.same_world or old_world == 1
        self.allow_pickle = allow_pickle
        self.differing: list[str] = []  # what went to this rank from one of several that disagreed
        (self.own_part,) = parts.open([rank % old_world])
        if self.same_world and not self.own_part.index.partners:
            self.own_part.read_alone()
        others = range(old_world) if self.everyone else self.own_part.index.partners
        opened = [self.own_part, *parts.open(other for other in others if other != rank % old_world)]
        by_index = {part.index: part for part in opened}
        self.holdings = [
            Holding(family, [by_index[i] for i in family.indexes]) for family in families(by_index)
        ]
        self.root: Holders = [(holding, holding.schema.root) for holding in self.holdings]
        self.places = {self.own_part.place}
        self.own_part.tail  # noqa: B018 (damage to this rank's file shows, whatever is asked of it)

    def need_everyone(self) -> None:
        if not self.everyone:
            raise NeedEveryone

    def is_own(self, holders: Holders) -> bool:
        """Whether this rank gets back just what it saved."""
        if holders and self.same_world and holders[0][0] is self.holdings[0]:
            return True
        self.need_everyone()
        return False

    def children(self, holders: Holders) -> dict[tree.Key, Holders]:
        first = holders[0][1]
        if isinstance(first, Branch) and first.notes and first.notes.get("partial"):
            self.need_everyone()
        return tree.merged_children(holders)

    def value(self, holders: Holders, path: KeyPath) -> Any:
        holding, node = holders[0]
        assert isinstance(node, int)
        if not self.is_own(holders) and len(self.versions(holders)) > 1:
            self.differing.append(tree.dotted(path))
        return self.decode(holding.parts[0], ~node, path)

    def versions(self, holders: Holders) -> list[tuple[Part, int]]:
        """One holder of each distinct plain value."""
        found: dict[int, tuple[Part, int]] = {}
        for holding, node in holders:
            if isinstance(node, int) and node < 0:
                for part in holding.parts:
                    found.setdefault(int(part.index.values[~node, index.VALUE_DIGEST]), (part, ~node))
        return list(found.values())

    def decode(self, part: Part, number: int, path: KeyPath) -> Any:
        self.places.add(part.place)
        name = f"{tree.dotted(path)} in {part.source.name}"
        return values.decode(name, part.value(number), allow_pickle=self.allow_pickle)

    def tensor(self, holders: Holders, path: KeyPath) -> StoredTensor:
        holding, number = holders[0]
        assert isinstance(number, int)
        kind = holding.schema.tensors[number]
        if kind.group == NOBODY:
            self.need_everyone()
        own = self.is_own(holders) and kind.group != NOBODY
        if own and kind.group is None:
            return StoredTensor(kind, [(holding, number)], 0)
        tensors = [(h, n) for h, n in holders if isinstance(n, int) and n >= 0]
        tensors = [(h, n) for h, n in tensors if h.schema.tensors[n].group != NOBODY] or tensors
        chosen = _version(tensors[0], tensors, path)
        if not own and not _all_equal(chosen, tensors, path):
            if kind.trained or kind.nbytes >= SMALL_BYTES:
                raise MismatchError(
                    f"{tree.dotted(path)} differed between the ranks that saved it, so it has no one value "
                    "for other ranks. Restore on the same ranks, or make it a DTensor."
                )
            self.differing.append(tree.dotted(path))
        return chosen

    def cover(self, stored: StoredTensor, box: Box, path: KeyPath) -> list[tuple[StoredPiece, Box]]:
        """Pieces that fill `box` exactly, the nearest first, each with the box to take from it."""
        pieces = [piece for holding, n in stored.holders for piece in holding.pieces(n, stored.member, box)]
        if len(pieces) == 1 and pieces[0].box == box:
            return [(pieces[0], box)]
        left, found = [box], []
        for piece in sorted(pieces, key=lambda piece: (PLACES.index(piece.part.place), piece.box)):
            overlaps = [(gap, gap.overlap(piece.box)) for gap in left]
            found += [(piece, overlap) for _, overlap in overlaps if overlap]
            left = [
                rest for gap, overlap in overlaps for rest in (gap.without(overlap) if overlap else [gap])
            ]
        if left:
            self.need_everyone()
            raise DamagedError(
                f"No rank saved {tree.dotted(path)} from {left[0].offsets}, sizes {left[0].sizes}"
            )
        return found


def _version(first: tuple[Holding, int], tensors: list[tuple[Holding, int]], path: KeyPath) -> StoredTensor:
    kind = first[0].schema.tensors[first[1]]
    if kind.group is None:
        return StoredTensor(kind, [first], 0)
    holders = [(h, n) for h, n in tensors if h.schema.tensors[n].group == kind.group]
    if any(h.schema.tensors[n][:2] != kind[:2] for h, n in holders):
        raise DamagedError(f"The ranks that shared {tree.dotted(path)} disagree on its shape or dtype")
    return StoredTensor(kind, holders, None)


def _all_equal(chosen: StoredTensor, tensors: list[tuple[Holding, int]], path: KeyPath) -> bool:
    others: dict[object, tuple[Holding, int]] = {}  # one holder of each other version
    for holding, number in tensors:
        kind = holding.schema.tensors[number]
        if kind[:2] != chosen.type[:2]:
            return False
        if kind.group is None:
            digests = holding.digests[holding.family.rows(number)]
            if (digests != digests[:1]).any():
                return False
        others.setdefault(kind.group or holding, (holding, number))
    versions = [_version(first, tensors, path) for first in list(others.values())[1:]]
    expected = chosen.fingerprint() if versions else None
    return all(version.fingerprint() == expected for version in versions)
