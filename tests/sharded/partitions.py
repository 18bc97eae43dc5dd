"""Random shapes and partitions, and tensors whose every element tells its place."""

import math

import torch

from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Sharded, ShardSpec


def counting(shape):
    return torch.arange(math.prod(shape)).view(shape)


def random_shape(rng):
    return tuple(rng.randint(1, 7) for _ in range(rng.randint(1, 4)))


def random_box(rng, shape):
    offsets = tuple(rng.randrange(size) for size in shape)
    return Box(offsets, tuple(rng.randint(1, size - offset) for size, offset in zip(shape, offsets)))


def random_partition(rng, box, depth=4):
    dim = rng.randrange(len(box.sizes))
    if not depth or box.sizes[dim] < 2:
        return [box]
    at = rng.randrange(1, box.sizes[dim])
    halves = box.narrow(dim, 0, at), box.narrow(dim, at, box.sizes[dim] - at)
    return [part for half in halves for part in random_partition(rng, half, depth - 1)]


def holding(whole, boxes, rank, world_size):
    """`whole`, as a rank that has copies of these boxes of it."""
    everyone = tuple(range(world_size))
    cut = ShardSpec(tuple(whole.shape), tuple(boxes), everyone, (rank,), everyone)
    return Sharded(cut, whole.dtype, [box.of(whole).clone() for box in boxes])
