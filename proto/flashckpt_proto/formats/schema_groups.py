"""Groups the indexes of one save by schema, and sorts each group's pieces by tensor."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.index import TENSOR, Index, Table, check_against


class PieceTable(NamedTuple):
    """The pieces of all indexes of a group, sorted by tensor."""

    pieces: Table
    member: Table  # per piece, the position of its index in the group
    row: Table  # per piece, its row in that index
    bounds: list[int]  # tensor n has the pieces from bounds[n] to bounds[n + 1]


class SchemaGroup:
    """The ranks of a save that have one schema."""

    def __init__(self, indexes: list[Index]) -> None:
        self.indexes = indexes
        self.schema = indexes[0].parse_schema()
        check_against(self.schema, indexes)

    @cached_property
    def piece_table(self) -> PieceTable:
        counts = np.array([len(index.pieces) for index in self.indexes])
        pieces = np.concatenate([index.pieces for index in self.indexes])
        order = np.argsort(pieces[:, TENSOR], kind="stable")
        member = np.repeat(np.arange(len(counts)), counts)[order]
        pieces = pieces[order]
        bounds = np.searchsorted(pieces[:, TENSOR], np.arange(len(self.schema.tensors) + 1))
        return PieceTable(pieces, member, order - (np.cumsum(counts) - counts)[member], bounds.tolist())

    def rows(self, tensor: int) -> slice:
        """Returns where `piece_table` has a tensor's pieces, or those of the tensor that it is tied to."""
        tensor = self.schema.aliases.get(tensor, tensor)
        bounds = self.piece_table.bounds
        return slice(bounds[tensor], bounds[tensor + 1])


def group_by_schema(indexes: Iterable[Index]) -> list[SchemaGroup]:
    """Returns the groups. The order of `indexes` is kept among the groups and within each."""
    by_schema: dict[int, list[Index]] = {}
    for index in indexes:
        by_schema.setdefault(index.schema_digest, []).append(index)
    return [SchemaGroup(members) for members in by_schema.values()]
