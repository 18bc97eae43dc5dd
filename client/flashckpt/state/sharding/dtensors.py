"""Describes a DTensor as boxes, and makes new DTensors for optimizer state."""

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


def local_of(tensor: Any) -> torch.Tensor:
    """Returns this rank's part of a DTensor, which may be of a tensor subclass."""
    local = dtensor_parts(tensor)[2]
    is_pending = type(local) is not torch.Tensor and hasattr(local, "wait")  # a collective's result
    return local.wait() if is_pending else local  # type: ignore[attr-defined]


def spec_of(tensor: Any) -> ShardSpec:
    """Returns a DTensor's sharding. Raises ValueError if its placements do not tell this rank's boxes."""
    mesh, layout, local = dtensor_parts(tensor)
    return (_MESHES.get(id(mesh)) or _Mesh(mesh)).place(layout, local.shape)[0]


def is_uneven(tensor: Any) -> bool:
    """Returns whether the ranks' shards of a DTensor differ in size. All ranks give the same answer."""
    parts = [1] * tensor.ndim
    for dim, size in zip(sharded_dims(tensor), tensor.device_mesh.shape):
        if dim is not None:
            parts[dim] *= size
    return any(length % count for length, count in zip(tensor.shape, parts))


def local_boxes(tensor: Any, local: torch.Tensor | None = None) -> Sharded:
    """Returns this rank's boxes of a DTensor. They are views of `local`, by default its own local part."""
    mesh, layout, _ = dtensor_parts(tensor)
    local = local_of(tensor) if local is None else local
    spec, boxes = (_MESHES.get(id(mesh)) or _Mesh(mesh)).place(layout, local.shape)
    return Sharded(spec, local.dtype, [local] if len(boxes) == 1 else [box.of(local) for box in boxes])


def sharded_dims(tensor: Any) -> Dims:
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def empty(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype, saved: Dims) -> torch.Tensor:
    """Returns a new DTensor on the parameter's mesh, sharded along the same dimensions as when saved."""
    from torch.distributed import tensor as dt

    placements = _placements(parameter, saved)
    made = dt.empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
    return made.to(parameter.device)  # an offloaded parameter is not on its mesh's device


def from_local(parameter: Any, local: torch.Tensor, shape: tuple[int, ...], saved: Dims) -> torch.Tensor:
    """Returns a DTensor around this rank's part, laid out as `empty` would. It does not communicate."""
    from torch.distributed import tensor as dt

    whole = torch.empty(shape, device="meta")
    placements = _placements(parameter, saved)
    made = dt.DTensor.from_local(
        local, parameter.device_mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )
    return made.to(parameter.device)


def _placements(parameter: Any, saved: Dims) -> list[Any]:
    """Returns the placements on the parameter's mesh that come closest to the saved sharding."""
    from torch.distributed import tensor as dt

    own, wanted = sharded_dims(parameter), [dim for dim in saved if dim is not None]
    if len(saved) == len(own):
        dims = saved
    elif not wanted or set(wanted) & set(own):
        dims = [dim if dim in wanted else None for dim in own]
    else:
        dims = [None if dim is None else wanted[0] for dim in own]
    return [
        dt.Replicate() if dim is None else like if dim == its else dt.Shard(dim)
        for dim, its, like in zip(dims, own, parameter.placements)
    ]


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
        dims = tuple(None if p.is_replicate() else p.dim % len(shape) for p in placements)
        if self._coordinate is None:
            return ShardSpec(tuple(shape), (), (), (), (), dims), ()
        readings = [
            [
                intervals.held(size, reorder(self._splits(placements, order, dim, len(shape))))
                for dim, size in enumerate(shape)
            ]
            for reorder in (intervals.as_order, list)
        ]
        held = _fitting(readings, local, placements)
        ranks = self._along(tuple(placement.is_replicate() for placement in placements))
        in_local = intervals.boxes([intervals.packed(ranges) for ranges in held])
        return ShardSpec(tuple(shape), intervals.boxes(held), *ranks, dims), in_local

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
