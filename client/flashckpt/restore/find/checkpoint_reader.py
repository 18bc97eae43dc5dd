"""Decides which rank's version of each saved entry the reading rank gets, and which pieces hold it.

At the same world size a rank usually needs only its own part, and the parts of the ranks that share its
replicated tensors. So only those are opened at first, and a restore does not cost more with every rank of the
job. A question that they cannot answer raises `NeedAllRanks`, and the plan is made again over all parts.
"""

from collections.abc import Collection
from typing import Any

from flashckpt.restore.find.parts import TIERS, PartOpener, RankPart
from flashckpt.restore.find.rank_groups import (
    RankGroupIndex,
    SavedSubtrees,
    StoredPiece,
    StoredTensor,
    branch_at,
    notes_at,
    tensor_at,
)
from flashckpt.state import configs, values
from flashckpt.state.classes import ClassFinder
from flashckpt.state.optimizers import PARTIAL
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.errors import DamagedError, MismatchError, UsageError
from flashckpt_proto.formats import index, schema, tree
from flashckpt_proto.formats.schema import NOBODY, SMALL_BYTES, TensorType
from flashckpt_proto.formats.schema_groups import group_by_schema
from flashckpt_proto.formats.tree import KeyPath, Node

_PLACEHOLDERS: tuple[object, ...] = (None, [], ())  # what a pipeline stage saves for another stage's key
_Location = tuple[RankGroupIndex, int]  # a rank group, and a tensor's number in its schema


class NeedAllRanks(Exception):
    """The answer depends on parts of the save that this `CheckpointReader` has not opened."""


class CheckpointReader:
    """One save, as the rank `rank` of `world_size` reads it. It reads indexes and plain values, no tensors.

    A walk of the saved tree starts at `root` and goes down through `children`. With `everyone`, the parts of
    all ranks are opened from the start.
    """

    def __init__(
        self, parts: PartOpener, rank: int, world_size: int, *, everyone: bool, allow_pickle: bool
    ) -> None:
        saved_world_size = parts.candidate.world_size
        self.same_world = saved_world_size == world_size
        self.world_size = world_size
        self.origin = "own"  # as in `SavedValue`
        self.allow_pickle = allow_pickle
        self.classes = ClassFinder(may_import=allow_pickle)
        self.differing: list[str] = []  # keys whose value this rank got from one of several that disagreed
        self._has_all_ranks = everyone or not self.same_world or saved_world_size == 1

        own_rank = rank % saved_world_size
        (self.own_part,) = parts.open([own_rank])
        if self.same_world and not self.own_part.index.partners:
            self.own_part.bypass_page_cache()
        others = range(saved_world_size) if self._has_all_ranks else self.own_part.index.partners
        opened = [self.own_part, *parts.open(other for other in others if other != own_rank)]
        by_index = {part.index: part for part in opened}
        self.rank_groups = [  # the first has `own_part`, as its first part
            RankGroupIndex(group, [by_index[each] for each in group.indexes])
            for group in group_by_schema(by_index)
        ]
        self.root: SavedSubtrees = [(rank_group, rank_group.schema.root) for rank_group in self.rank_groups]
        if (version := self.rank_groups[0].schema.version) > schema.VERSION:
            raise DamagedError(
                f"{self.own_part.file.name} has format version {version}, and this release reads up to "
                f"version {schema.VERSION}. Upgrade flashckpt."
            )
        self.own_part.read_values()  # so damage to this rank's file shows, whatever is asked of it
        self.tiers_read = {self.own_part.tier}

    def require_all_ranks(self) -> None:
        """Raises `NeedAllRanks`, unless the parts of all ranks are open."""
        if not self._has_all_ranks:
            raise NeedAllRanks

    def is_own(self, subtrees: SavedSubtrees) -> bool:
        """Returns whether this rank gets back just what it saved here. If not, all ranks are required."""
        if subtrees and self.same_world and subtrees[0][0] is self.rank_groups[0]:
            return True
        self.require_all_ranks()
        return False

    def children(self, subtrees: SavedSubtrees) -> dict[tree.Key, SavedSubtrees]:
        """Returns what was saved under each key of a container, by any rank group that is open."""
        if notes_at(subtrees).get(PARTIAL):  # each rank saved only some of its keys
            self.require_all_ranks()
        return tree.merged_children(subtrees)

    def live_key(self, key: tree.Key) -> Any:
        """Returns a stored key as a live dict has it."""
        return values.from_key(key, allow_pickle=self.allow_pickle, classes=self.classes)

    def stored_key(self, key: Any, among: Collection[tree.Key]) -> tree.Key:
        """Returns a live dict's key as the save has it. `among` are the keys that were saved beside it."""
        try:
            stored = values.to_key(key, allow_pickle=self.allow_pickle)
        except ValueError as error:
            raise UsageError(f"The state's key {key!r} cannot have been saved: {error}.") from None
        if not isinstance(stored, tree.OtherKey) or stored in among:
            return stored
        # An enum was a pickle in format 1, and its class may have moved since.
        configs.collect_classes(key, self.classes.live)
        alike = (other for other in among if isinstance(other, tree.OtherKey) and other.label == stored.label)
        return next((other for other in alike if self.live_key(other) == key), stored)

    def resolve_conflict(self, subtrees: SavedSubtrees, path: KeyPath, *, union: bool) -> SavedSubtrees:
        """Decides whose version to take where the ranks saved different kinds of thing at one path.

        The first rank group's kind wins, and the path is noted in `differing` unless that is this rank's own.
        For the `union` of all ranks, a pipeline stage's `None` or `[]` gives way to what another stage has,
        and only the subtrees of the winning kind are returned.
        """
        if len(subtrees) == 1 or len(set(map(_kind_of, subtrees))) == 1:
            return subtrees
        if union:
            subtrees = [subtree for subtree in subtrees if not self._is_placeholder(subtree)]
        alike = [subtree for subtree in subtrees if _kind_of(subtree) == _kind_of(subtrees[0])]
        if len(alike) < len(subtrees) and not self.is_own(subtrees):
            self.differing.append(tree.dotted(path))
        return alike if union else subtrees

    def _is_placeholder(self, subtree: tuple[RankGroupIndex, Node]) -> bool:
        encoded = [values.encode(placeholder, allow_pickle=False) for placeholder in _PLACEHOLDERS]
        versions = self.versions([subtree])
        return bool(versions) and all(part.value(number) in encoded for part, number in versions)

    def value(self, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Returns the plain value that this rank gets: its own, or else that of the first rank with one."""
        rank_group, node = subtrees[0]
        assert isinstance(node, int)
        if not self.is_own(subtrees) and len(self.versions(subtrees)) > 1:
            self.differing.append(tree.dotted(path))
        return self.decode(rank_group.parts[0], ~node, path)

    def versions(self, subtrees: SavedSubtrees) -> list[tuple[RankPart, int]]:
        """Returns each distinct plain value saved here, as a part that has it and its number there."""
        by_digest: dict[int, tuple[RankPart, int]] = {}
        for rank_group, node in subtrees:
            if isinstance(node, int) and node < 0:
                for part in rank_group.parts:
                    by_digest.setdefault(int(part.index.values[~node, index.VALUE_DIGEST]), (part, ~node))
        return list(by_digest.values())

    def decode(self, part: RankPart, number: int, path: KeyPath) -> Any:
        """Returns one plain value of a part as a new object. `path` is only for messages."""
        self.tiers_read.add(part.tier)
        name = f"{tree.dotted(path)} in {part.file.name}"
        return values.decode(name, part.value(number), allow_pickle=self.allow_pickle, classes=self.classes)

    def check_one_value(self, subtrees: SavedSubtrees, path: KeyPath) -> None:
        """Raises unless a tensor that each rank saved for itself was the same on all of them."""
        self.require_all_ranks()
        if not _all_versions_equal(self.tensor(subtrees, path), _locations(subtrees), path):
            raise MismatchError(
                f"{tree.dotted(path)} differed between the ranks that saved it, so it has no one value to "
                "shard. Restore it into a plain tensor on the same ranks."
            )

    def tensor(self, subtrees: SavedSubtrees, path: KeyPath) -> StoredTensor:
        """Returns the version of a saved tensor that this rank gets.

        A rank that saved the tensor gets its own. Any other needs the ranks that saved it to agree. If they
        do not, a small buffer is taken from the first and noted in `differing`, and all else is an error.
        """
        rank_group, number = subtrees[0]
        assert isinstance(number, int)
        kind = rank_group.schema.tensors[number]
        if kind.group == NOBODY:  # these ranks were outside the tensor's mesh
            self.require_all_ranks()
        own = self.is_own(subtrees) and kind.group != NOBODY
        if own and kind.group is None:
            return StoredTensor(kind, [(rank_group, number)], 0)
        tensors = _locations(subtrees)
        chosen = _version_of(tensors[0], tensors, path)
        if not own and not _all_versions_equal(chosen, tensors, path):
            if kind.trained or kind.nbytes >= SMALL_BYTES:
                raise MismatchError(
                    f"{tree.dotted(path)} differed between the ranks that saved it, so it has no one value. "
                    "Only the same ranks can restore it, unless it is saved as a DTensor."
                )
            self.differing.append(tree.dotted(path))
        return chosen

    def omitted_boxes(self, stored: StoredTensor, box: Box) -> dict[Box, int]:
        """Returns the fingerprint of each omitted box of a tensor that overlaps `box`.

        This rank's own win.
        """
        found: dict[Box, int] = {}
        for rank_group, number in stored.locations:
            for omitted, fingerprint in rank_group.omitted_boxes(number, stored.only_part):
                if omitted == box:
                    return {box: fingerprint}
                if omitted.overlap(box):
                    found.setdefault(omitted, fingerprint)
        return found

    def cover(self, stored: StoredTensor, box: Box, path: KeyPath) -> list[tuple[StoredPiece, Box]]:
        """Returns pieces that fill `box` of a tensor exactly, each with the box to take from it.

        Where several pieces have the same elements, the one in the fastest tier is used.
        """
        pieces = [
            piece
            for rank_group, number in stored.locations
            for piece in rank_group.pieces(number, stored.only_part, box)
        ]
        if len(pieces) == 1 and pieces[0].box == box:
            return [(pieces[0], box)]
        gaps, found = [box], []
        for piece in sorted(pieces, key=lambda piece: (TIERS.index(piece.part.tier), piece.box)):
            remaining: list[Box] = []
            for gap in gaps:
                if overlap := gap.overlap(piece.box):
                    found.append((piece, overlap))
                    remaining += gap.without(overlap)
                else:
                    remaining.append(gap)
            gaps = remaining
        if gaps:
            self.require_all_ranks()
            if self.omitted_boxes(stored, gaps[0]):
                raise MismatchError(
                    f'{tree.dotted(path)} was saved with frozen="omit", so the checkpoint has only its '
                    "fingerprint. Restore into a module that has the same frozen weights already."
                )
            raise DamagedError(
                f"No rank saved {tree.dotted(path)} from {gaps[0].offsets}, sizes {gaps[0].sizes}"
            )
        return found


def _kind_of(subtree: tuple[RankGroupIndex, Node]) -> str:
    if branch := branch_at([subtree]):
        return "mapping" if branch.kind in tree.MAPPINGS else "sequence"
    return "tensor" if tensor_at([subtree]) else "value"


def _locations(subtrees: SavedSubtrees) -> list[_Location]:
    """Returns where a tensor was saved, without the ranks that were outside its mesh."""
    tensors = [(group, node) for group, node in subtrees if isinstance(node, int) and node >= 0]
    return [location for location in tensors if _type_of(location).group != NOBODY] or tensors


def _type_of(location: _Location) -> TensorType:
    rank_group, number = location
    return rank_group.schema.tensors[number]


def _same_dtype_and_shape(a: TensorType, b: TensorType) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape


def _version_of(first: _Location, tensors: list[_Location], path: KeyPath) -> StoredTensor:
    """Returns the version of a tensor that `first` has, with those of `tensors` that hold the rest of it."""
    kind = _type_of(first)
    if kind.group is None:
        return StoredTensor(kind, [first], 0)
    sharing = [location for location in tensors if _type_of(location).group == kind.group]
    if not all(_same_dtype_and_shape(_type_of(location), kind) for location in sharing):
        raise DamagedError(f"The ranks that shared {tree.dotted(path)} disagree on its shape or dtype")
    return StoredTensor(kind, sharing, None)


def _all_versions_equal(chosen: StoredTensor, tensors: list[_Location], path: KeyPath) -> bool:
    """Returns whether every version of a tensor has the bytes of `chosen`, going by the checksums alone."""
    firsts: dict[object, _Location] = {}  # one location of each version, starting with the chosen one's
    for rank_group, number in tensors:
        kind = rank_group.schema.tensors[number]
        if not _same_dtype_and_shape(kind, chosen.type):
            return False
        if kind.group is None and not rank_group.same_on_all_ranks(number):
            return False
        firsts.setdefault(kind.group or rank_group, (rank_group, number))
    others = [_version_of(first, tensors, path) for first in list(firsts.values())[1:]]
    expected = chosen.fingerprint() if others else None
    return all(other.fingerprint() == expected for other in others)
