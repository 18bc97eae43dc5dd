"""Matches a whole dict of tensors at once, where one by one would take longer than reading them.

It covers only the usual case: this rank's own tensors come back, under the same keys, to dense CPU tensors
like them. Anything else returns None, and goes the general way, which also words the errors.
"""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from flashckpt import devices
from flashckpt.restore.find.parts import RankPart
from flashckpt.restore.find.rank_groups import RankGroupIndex
from flashckpt.state import tensors
from flashckpt_proto.formats.index import Table
from flashckpt_proto.formats.tree import Branch

MIN_TENSORS = 64  # for fewer, setting up costs more than it saves
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


class WholeReads(NamedTuple):
    """Whole pieces of one part, each to be read into one contiguous CPU tensor."""

    part: RankPart
    rows: Table  # in the part's piece table
    targets: list[torch.Tensor]
    addresses: list[int]  # of the targets, all different


def match_tensor_dict(live: Mapping[Any, Any], group: RankGroupIndex, saved: Branch) -> WholeReads | None:
    """Returns the reads that fill every value of `live` from the first part of `group`, or None."""
    targets = list(live.values())
    if len(targets) != len(saved.children) or not tensors.PLAIN.issuperset(map(type, targets)):
        return None
    nodes: Any = list(map(saved.children.get, live))
    if set(map(type, live)) != {str} or set(map(type, nodes)) != {int} or min(nodes) < 0:
        return None
    numbers = np.array(nodes)
    rows = group.whole_piece_rows[numbers]
    if (rows < 0).any() or not _fit(targets, group, numbers):
        return None
    try:
        addresses = list(map(torch.Tensor.data_ptr, targets))
    except RuntimeError:  # one is sparse
        return None
    if not all(addresses) or len(set(addresses)) < len(addresses):  # one has no memory, or two are tied
        return None
    # Only a view can have an address and no memory.
    if any(map(torch.Tensor.storage_offset, targets)) and any(map(tensors.why_unsupported, targets)):
        return None
    return WholeReads(group.parts[0], rows, targets, addresses)


def _fit(targets: list[torch.Tensor], group: RankGroupIndex, numbers: Table) -> bool:
    """Returns whether each target has its saved tensor's shape and dtype, and its bytes in the same order."""
    types, type_of = group.schema.types
    shapes, dtypes = [kind.shape for kind in types], [vars(torch).get(kind.dtype) for kind in types]
    saved_types = type_of[numbers].tolist()
    try:
        return (
            list(map(_shape, targets)) == list(map(shapes.__getitem__, saved_types))
            and list(map(_dtype, targets)) == list(map(dtypes.__getitem__, saved_types))
            and not any(map(devices.accelerator_of, targets))
            and all(map(torch.Tensor.is_contiguous, targets))
            and not any(map(torch.Tensor.is_neg, targets))
            and not any(types[number].dtype.startswith("complex") for number in set(saved_types))
        )
    except RuntimeError:  # one is sparse or nested
        return False
