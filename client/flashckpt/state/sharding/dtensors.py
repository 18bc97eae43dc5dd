"""Tells a DTensor as boxes, and makes new DTensors for optimizer state."""

import weakref
from typing import Any

import torch

from flashckpt.state.sharding import intervals
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.intervals import Intervals, Split
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, ShardSpec
from flashckpt.torch_private.distributed import DTENSOR, STRIDED_SHARD, DTensorLayout, dtensor_parts

Dims = list[int | None]  # for each mesh dimension, the tensor dimension that it shards
_Placed = tuple[ShardSpec, tuple[Box, ...]]  # and where each box lies in the local tensor
_MAX_PLACED = 1 << 16


def is_dtensor(value: Any) -> bool:
    return isinstance(value, DTENSOR.if_imported())


def local_boxes(tensor: Any) -> Sharded:
    """Returns the boxes that this rank holds. Raises ValueError if its placements do not tell them."""
    mesh, layout, local = dtensor_parts(tensor)
    if type(local) is not torch.Tensor and hasattr(local, "wait"):
        local = local.wait()  # the result of a collective that is still under way
    spec, boxes = (_MESHES.get(id(mesh)) or _Mesh(mesh)).place(layout, local.shape)
    return Sharded(spec, local.dtype, [local] if len(boxes) == 1 else [box.of(local) for box in boxes])


def sharded_dims(tensor: Any) -> Dims:
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def empty(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype, saved: Dims) -> torch.Tensor:
    """Returns a new DTensor on the parameter's mesh, sharded along the same dimensions as when saved."""
    from torch.distributed import tensor as dt

    own, wanted = sharded_dims(parameter), [dim for dim in saved if dim is not None]
    if len(saved) == len(own):
        dims = saved
    elif not wanted or set(wanted) & set(own):
        dims = [dim if dim in wanted else None for dim in own]
    else:
        dims = [None if dim is None else wanted[0] for dim in own]
    placements = [
        dt.Replicate() if dim is None else like if dim == its else dt.Shard(dim)
        for dim, its, like in zip(dims, own, parameter.placements)
    ]
    made = dt.empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
    return made.to(parameter.device)  # an offloaded parameter is not on its mesh's device


class _Mesh:
    """Caches the boxes for one mesh object. An equal mesh will not do: a restart may move this rank in it."""

    def __init__(self, mesh: Any) -> None:
        self._coordinate = mesh.get_coordinate()
        self._grid = mesh.mesh
        self._ranks: dict[tuple[bool, ...], tuple[Ranks, Ranks, Ranks]] = {}
        self._placed: dict[Any, _Placed] = {}
        _MESHES[id(mesh)] = self
        weakref.finalize(mesh, _MESHES.pop, id(mesh), None)

    def place(self, layout: DTensorLayout, local: torch.Size) -> _Placed:
        key = (layout.placements, layout.shape, local, layout.shard_order)
        try:
            return self._placed[key]
        except (KeyError, TypeError):  # an unknown placement may have no hash
            placed = self._place(*key)
        if len(self._placed) >= _MAX_PLACED:
            self._placed.clear()
        self._placed[key] = placed
        return placed

    def _place(self, placements: Any, shape: torch.Size, local: torch.Size, order: Any) -> _Placed:
        """Returns this rank's boxes in the whole tensor, and where each of them lies in the local tensor."""
        for placement in placements:
            if type(placement).__name__ not in ("Shard", STRIDED_SHARD, "Replicate"):
                raise ValueError(
                    f"its placement {placement!r} is no plain shard or replica. Redistribute it first"
                )
        if self._coordinate is None:
            return ShardSpec(tuple(shape), (), (), (), ()), ()
        readings = [
            [
                intervals.held(size, reorder(self._splits(placements, order, dim, len(shape))))
                for dim, size in enumerate(shape)
            ]
            for reorder in (intervals.as_order, list)
        ]
        held = _fitting(readings, local, placements)
        ranks = self._along(tuple(placement.is_replicate() for placement in placements))
        return ShardSpec(tuple(shape), intervals.boxes(held), *ranks), intervals.boxes(
            [intervals.packed(r) for r in held]
        )

    def _splits(self, placements: Any, order: Any, dim: int, ndim: int) -> list[Split]:
        """Returns how the mesh's dimensions split one dimension of the tensor, outermost first."""
        mesh_dims = [at for at, p in enumerate(placements) if not p.is_replicate() and p.dim % ndim == dim]
        mesh_dims = next((entry.mesh_dims for entry in order or () if entry.tensor_dim == dim), mesh_dims)
        return [
            Split(self._coordinate[at], self._grid.shape[at], int(getattr(placements[at], "split_factor", 1)))
            for at in mesh_dims
        ]

    def _along(self, replicated: tuple[bool, ...]) -> tuple[Ranks, Ranks, Ranks]:
        """Returns the ranks along the mesh's sharding dimensions, its replicating ones, and all."""

        def along(*kinds: bool) -> Ranks:
            chosen = (slice(None) if kind in kinds else at for kind, at in zip(replicated, self._coordinate))
            return tuple(sorted(self._grid[tuple(chosen)].reshape(-1).tolist()))

        if replicated not in self._ranks:
            self._ranks[replicated] = along(False), along(True), along(False, True)
        return self._ranks[replicated]


_MESHES: dict[int, _Mesh] = {}


def _fitting(readings: list[list[Intervals]], local: torch.Size, placements: Any) -> list[Intervals]:
    """Returns the reading of the placements that gives this rank its local shape.

    `fully_shard` and `distribute_tensor` lay out an uneven strided shard differently, with equal placements.
    """
    fitting = [
        held
        for held in readings
        if tuple(map(intervals.length, held)) == local or not (all(held) or local.numel())
    ]
    if not fitting:
        shape = tuple(map(intervals.length, readings[0]))
        raise ValueError(
            f"its placements {placements} give this rank the shape {shape}, but it holds {tuple(local)}"
        )
    if intervals.boxes(fitting[0]) != intervals.boxes(fitting[-1]):
        raise ValueError(
            f"its placements {placements} are uneven in a way that leaves open which rows this rank holds. "
            "Pad it to a multiple of the tensor-parallel size"
        )
    return fitting[0]
