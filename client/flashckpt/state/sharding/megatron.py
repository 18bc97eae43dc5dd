"""Describes the `ShardedTensor`s that have one key in Megatron-Core as this rank's boxes of one tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from flashckpt.state import tensors
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Sharded, ShardSpec
from flashckpt.torch_private.megatron import Topology, is_main_replica


def for_save(shards: Sequence[Any], topology: Topology) -> Sharded:
    """Returns the boxes to save. One whose `replica_id` is not the main one reaches the disk elsewhere.

    Raises ValueError with the reason if the shards cannot be saved.
    """
    held: dict[Box, tuple[torch.Tensor, bool]] = {}
    for shard in shards:
        if shard.data is None:
            raise ValueError("it has no data")
        box, part = _box_and_part(shard, shards[0])
        is_main = is_main_replica(shard)
        if is_main and box in held and not held[box][1]:
            raise ValueError(f"two of its shards at {box.offsets} are both the main replica")
        if box.volume and (is_main or box not in held):
            held[box] = part, not is_main
    parts, copies = zip(*held.values()) if held else ((), ())
    spec = ShardSpec(
        tuple(shards[0].global_shape),
        tuple(held),
        topology.everyone,
        topology.own,
        topology.everyone,
        stored_elsewhere=copies if any(copies) else (),
        copy_ranks=topology.likely_replicas(shards[0].key) if any(copies) else (),
    )
    return Sharded(spec, shards[0].dtype, list(parts))


def for_restore(
    shards: Sequence[Any], topology: Topology, saved_shape: tuple[int, ...]
) -> tuple[Sharded, list[torch.Tensor]]:
    """Returns the boxes to fill, and the parts to zero.

    A vocabulary is padded by the tensor parallel size. Where a shard allows for that, the saved shape counts.
    """
    shape = tuple(shards[0].global_shape)
    if shards[0].allow_shape_mismatch and len(saved_shape) == len(shape):
        shape = saved_shape
    boxes, parts, padding = [], [], []
    for shard in shards:
        shard.init_data("cpu")
        box, part = _box_and_part(shard, shards[0])
        saved = box.overlap(Box.whole(shape)) if shard.allow_shape_mismatch else box
        if saved and saved.volume:
            boxes.append(saved)
            parts.append(saved.within(box).of(part))
        padding += [rest.within(box).of(part) for rest in box.without(saved)] if saved else [part]
    spec = ShardSpec(shape, tuple(boxes), topology.everyone, topology.own, topology.everyone)
    return Sharded(spec, shards[0].dtype, parts), padding


def _box_and_part(shard: Any, first: Any) -> tuple[Box, torch.Tensor]:
    """Returns a shard's box and its data in that shape, which has a dimension for each prepended axis."""
    if not tensors.is_dense(shard.data):
        raise ValueError(f"its data is a {type(shard.data).__name__}, and only plain tensors are supported")
    if shard is not first and (shard.global_shape, shard.dtype) != (first.global_shape, first.dtype):
        raise ValueError("its shards disagree on its shape or dtype")
    sizes = (1,) * shard.prepend_axis_num + tuple(shard.data.shape)
    part = shard.data.detach()
    return Box(tuple(shard.global_offset), sizes), part[(None,) * shard.prepend_axis_num]
