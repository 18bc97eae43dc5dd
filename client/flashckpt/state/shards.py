"""Which boxes of a DTensor or a ShardedTensor this rank holds. Nothing here communicates."""

import itertools
import math
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from flashckpt.state import optional
from flashckpt.state.boxes import Box

Ranks = tuple[int, ...]  # in the world
Runs = list[tuple[int, int]]  # along one dimension: the starts and lengths of what a rank holds, in its order


@dataclass(frozen=True)
class Cut:
    """How a tensor is spread over ranks, as one of them sees it."""

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]  # none is empty
    sharers: Ranks  # they hold one copy between them
    replicas: Ranks  # they hold the same boxes as this rank
    holders: Ranks  # all of both kinds


class Sharded(NamedTuple):
    cut: Cut
    dtype: torch.dtype
    parts: list[torch.Tensor]  # one for each box, in the live tensor's memory


def sharded(value: Any) -> Sharded | None:
    """None for anything but a sharded tensor. Raises ValueError for one that cannot be placed."""
    if isinstance(value, Sharded):
        return value
    if isinstance(value, optional.classes(optional.DTENSOR)):
        return _dtensor(value)
    if isinstance(value, optional.classes(optional.SHARDED_TENSOR)):
        return _sharded_tensor(value)
    return None


def _dtensor(tensor: Any) -> Sharded:
    cut, local_shape, local_boxes = _place(tensor._spec)
    local = tensor._local_tensor
    if type(local) is not torch.Tensor and hasattr(local, "wait"):
        local = local.wait()  # the result of a collective that is still under way
    if local.shape != local_shape and (cut.boxes or local.numel()):
        raise ValueError(
            f"its placements {tensor.placements} give this rank the shape {local_shape}, "
            f"but it holds {tuple(local.shape)}"
        )
    return Sharded(cut, local.dtype, [box.of(local) for box in local_boxes])


@lru_cache(maxsize=4096)
def _place(spec: Any) -> tuple[Cut, tuple[int, ...], list[Box]]:
    """The cut, the local tensor's shape, and where each box lies in the local tensor."""
    mesh, shape = spec.mesh, tuple(spec.shape)
    coordinate = mesh.get_coordinate()
    runs: list[Runs] = [[(0, size)] if size else [] for size in shape]
    for mesh_dim, dim, factor in _splits(spec.placements, tuple(mesh.shape), len(shape)):
        index, count = coordinate[mesh_dim] if coordinate else 0, mesh.shape[mesh_dim]
        groups = (_chunk(runs[dim], group, factor) for group in range(factor))
        runs[dim] = _joined([run for group in groups for run in _chunk(group, index, count)])
    lengths = [[length for _, length in held] for held in runs]
    local = [list(zip(itertools.accumulate(sizes, initial=0), sizes)) for sizes in lengths]
    replicated = tuple(placement.is_replicate() for placement in spec.placements)
    cut = Cut(shape, tuple(_boxes(runs)) if coordinate else (), *_ranks(mesh, replicated))
    return cut, tuple(map(sum, lengths)), _boxes(local) if coordinate else []


def _splits(
    placements: tuple[Any, ...], mesh_shape: tuple[int, ...], ndim: int
) -> list[tuple[int, int, int]]:
    """The mesh dimension, tensor dimension and stride factor of each split, in the order of their making."""
    splits: list[tuple[int, int, int]] = []
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        kind = type(placement).__name__
        if kind not in ("Shard", "_StridedShard", "Replicate"):
            raise ValueError(f"its placement {placement} is no plain shard or replica. Redistribute it first")
        if kind == "Replicate":
            continue
        dim, factor = placement.dim % ndim, int(getattr(placement, "split_factor", 1))
        if factor > 1 and factor == math.prod(mesh_shape[m] for m, d, _ in splits if d == dim):
            splits.append((mesh_dim, dim, 1))  # FSDP over tensor parallel: it cut what the others had left
        else:
            splits.insert(0, (mesh_dim, dim, factor))
    return splits


def _chunk(runs: Runs, index: int, count: int) -> Runs:
    """As `torch.chunk` cuts them, with empty chunks at the end."""
    size = -(-sum(length for _, length in runs) // count)
    chunk, position = [], -index * size
    for start, length in runs:
        first, last = max(0, -position), min(length, size - position)
        if first < last:
            chunk.append((start + first, last - first))
        position += length
    return chunk


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for start, length in runs:
        if joined and sum(joined[-1]) == start:
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        else:
            joined.append((start, length))
    return joined


def _boxes(runs: list[Runs]) -> list[Box]:
    return [Box(tuple(r[0] for r in box), tuple(r[1] for r in box)) for box in itertools.product(*runs)]


@lru_cache(maxsize=256)
def _ranks(mesh: Any, replicated: tuple[bool, ...]) -> tuple[Ranks, Ranks, Ranks]:
    coordinate = mesh.get_coordinate() or [0] * mesh.ndim

    def along(kinds: tuple[bool, ...]) -> Ranks:
        chosen = tuple(slice(None) if kind in kinds else at for kind, at in zip(replicated, coordinate))
        return tuple(sorted(mesh.mesh[chosen].reshape(-1).tolist()))

    return along((False,)), along((True,)), along((False, True))


def _sharded_tensor(tensor: Any) -> Sharded:
    shards = [shard for shard in tensor.local_shards() if shard.tensor.numel()]
    boxes = tuple(Box(tuple(s.metadata.shard_offsets), tuple(s.metadata.shard_sizes)) for s in shards)
    ranks = group_ranks(tensor._process_group)
    cut = Cut(tuple(tensor.size()), boxes, ranks, (dist.get_rank(),), ranks)
    return Sharded(cut, tensor.dtype, [shard.tensor for shard in shards])


_GROUP_RANKS: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


def group_ranks(group: Any) -> Ranks:
    """The same object each time, so that comparing two layouts does not grow with the world."""
    if group not in _GROUP_RANKS:
        _GROUP_RANKS[group] = tuple(sorted(dist.get_process_group_ranks(group)))
    return _GROUP_RANKS[group]
