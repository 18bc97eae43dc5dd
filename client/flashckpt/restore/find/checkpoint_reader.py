"""One save as one rank reads it: whose version of each entry it gets, and which pieces hold that.

At the same world size a rank needs only its own part and its partners', so that is tried first. Anything
that they cannot answer raises NeedEveryone, and the plan is made again over all parts.
"""

from typing import Any

from flashckpt.restore.find.parts import PLACES, Part, Parts
from flashckpt.restore.find.rank_groups import (
    RankGroupIndex,
    RankGroups,
    StoredPiece,
    StoredTensor,
    branch_at,
    notes_at,
    tensor_at,
)
from flashckpt.state import values
from flashckpt.state.optimizers import PARTIAL
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.errors import DamagedError, MismatchError
from flashckpt_proto.formats import index, tree
from flashckpt_proto.formats.schema import NOBODY, SMALL_BYTES
from flashckpt_proto.formats.schema_groups import families
from flashckpt_proto.formats.tree import KeyPath, Node

_PLACEHOLDERS: tuple[object, ...] = (None, [], ())


class NeedEveryone(Exception):
    pass


class CheckpointReader:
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
            RankGroupIndex(family, [by_index[i] for i in family.indexes]) for family in families(by_index)
        ]
        self.root: RankGroups = [(holding, holding.schema.root) for holding in self.holdings]
        self.places = {self.own_part.place}
        self.own_part.tail  # noqa: B018 (damage to this rank's file shows, whatever is asked of it)

    def need_everyone(self) -> None:
        if not self.everyone:
            raise NeedEveryone

    def is_own(self, holders: RankGroups) -> bool:
        """Whether this rank gets back just what it saved."""
        if holders and self.same_world and holders[0][0] is self.holdings[0]:
            return True
        self.need_everyone()
        return False

    def children(self, holders: RankGroups) -> dict[tree.Key, RankGroups]:
        if notes_at(holders).get(PARTIAL):
            self.need_everyone()
        return tree.merged_children(holders)

    def settle(self, holders: RankGroups, path: KeyPath, *, union: bool) -> RankGroups:
        """Whose version to take whole, where ranks have different kinds of thing at one path.

        For the `union` of all ranks, a pipeline stage's `None` or `[]` gives way to what another stage has.
        """
        if len(holders) == 1 or len(set(map(_kind, holders))) == 1:
            return holders
        if union:
            holders = [holder for holder in holders if not self._is_placeholder(holder)]
        alike = [holder for holder in holders if _kind(holder) == _kind(holders[0])]
        if len(alike) < len(holders) and not self.is_own(holders):
            self.differing.append(tree.dotted(path))
        return alike if union else holders

    def _is_placeholder(self, holder: tuple[RankGroupIndex, Node]) -> bool:
        blanks = [values.encode(blank, allow_pickle=False) for blank in _PLACEHOLDERS]
        versions = self.versions([holder])
        return bool(versions) and all(part.value(number) in blanks for part, number in versions)

    def value(self, holders: RankGroups, path: KeyPath) -> Any:
        holding, node = holders[0]
        assert isinstance(node, int)
        if not self.is_own(holders) and len(self.versions(holders)) > 1:
            self.differing.append(tree.dotted(path))
        return self.decode(holding.parts[0], ~node, path)

    def versions(self, holders: RankGroups) -> list[tuple[Part, int]]:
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

    def tensor(self, holders: RankGroups, path: KeyPath) -> StoredTensor:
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
                    f"{tree.dotted(path)} differed between the ranks that saved it, so it has no one value. "
                    "Only the same ranks can restore it, unless it is saved as a DTensor."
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


def _kind(holder: tuple[RankGroupIndex, Node]) -> str:
    if branch := branch_at([holder]):
        return "mapping" if branch.kind in tree.MAPPINGS else "sequence"
    return "tensor" if tensor_at([holder]) else "value"


def _version(
    first: tuple[RankGroupIndex, int], tensors: list[tuple[RankGroupIndex, int]], path: KeyPath
) -> StoredTensor:
    kind = first[0].schema.tensors[first[1]]
    if kind.group is None:
        return StoredTensor(kind, [first], 0)
    holders = [(h, n) for h, n in tensors if h.schema.tensors[n].group == kind.group]
    if any(h.schema.tensors[n][:2] != kind[:2] for h, n in holders):
        raise DamagedError(f"The ranks that shared {tree.dotted(path)} disagree on its shape or dtype")
    return StoredTensor(kind, holders, None)


def _all_equal(chosen: StoredTensor, tensors: list[tuple[RankGroupIndex, int]], path: KeyPath) -> bool:
    others: dict[object, tuple[RankGroupIndex, int]] = {}  # one holder of each other version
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
