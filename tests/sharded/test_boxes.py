"""Seeded properties of the box arithmetic, each checked against plain indexing."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.distributed.tensor.placement_types import _StridedShard

from flashckpt.state.sharding import intervals
from flashckpt.state.sharding.boxes import Box, flat_boxes
from flashckpt.state.sharding.intervals import Split
from flashckpt_proto.formats import coverage
from sharded.partitions import counting, random_box, random_partition, random_shape

CASES = 400


@pytest.fixture
def rng():
    return random.Random(20240)


def elements(shape, *boxes):
    return [number for box in boxes for number in box.of(counting(shape)).reshape(-1).tolist()]


def test_an_overlap_has_the_elements_of_both_boxes_and_the_rest_has_the_others(rng):
    for _ in range(CASES):
        shape = random_shape(rng)
        one, other = random_box(rng, shape), random_box(rng, shape)
        common = sorted(set(elements(shape, one)) & set(elements(shape, other)))
        overlap = one.overlap(other)
        assert (elements(shape, overlap) if overlap else []) == common
        if overlap:
            assert sorted(elements(shape, overlap, *one.without(overlap))) == elements(shape, one)
            assert overlap.within(one).of(one.of(counting(shape))).reshape(-1).tolist() == common


def test_a_flat_range_is_a_few_boxes_in_order(rng):
    for _ in range(CASES):
        shape = random_shape(rng)
        start, end = sorted(rng.randint(0, math.prod(shape)) for _ in range(2))
        boxes = list(flat_boxes(shape, start, end))
        assert elements(shape, *boxes) == list(range(start, end))
        assert all(box.volume for box in boxes) and len(boxes) <= max(1, 2 * len(shape) - 1)


def covers(shape, boxes):
    table = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape))
    return sum(coverage.weights(table[:, 0], table[:, 1]).tolist()) % coverage.MODULUS == coverage.whole(
        shape
    )


def test_only_boxes_that_hold_each_element_once_pass_as_a_cover(rng):
    for _ in range(CASES):
        shape = random_shape(rng)
        boxes = random_partition(rng, Box.whole(shape))
        assert covers(shape, boxes)
        assert not covers(shape, boxes[1:]) and not covers(shape, [*boxes, random_box(rng, shape)])
        boxes[0] = Box(
            tuple(rng.randint(0, n - size) for n, size in zip(shape, boxes[0].sizes)), boxes[0].sizes
        )
        assert covers(shape, boxes) == (sorted(elements(shape, *boxes)) == list(range(math.prod(shape))))


def indexes(size, splits):
    return [start + at for start, length in intervals.held(size, splits) for at in range(length)]


def test_splits_leave_a_rank_the_rows_that_torch_gives_it(rng):
    for _ in range(CASES):
        size, splits = rng.randint(1, 40), []
        rows = torch.arange(size)
        for ranks in (rng.randint(1, 4) for _ in range(rng.randint(1, 3))):
            splits.append(split := Split(rng.randrange(ranks), ranks, rng.randint(1, 3)))
            placement = _StridedShard(0, split_factor=split.factor)
            rows = placement._split_tensor(rows, ranks, with_padding=False)[0][split.position]
        assert indexes(size, splits) == rows.tolist()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_stride_factors_are_read_back_as_the_order_of_the_splits(order):
    plain = [Split(1, 2), Split(2, 3), Split(3, 5)]
    strided = [
        split._replace(factor=math.prod(plain[m].ranks for m in order[: order.index(at)] if m > at))
        for at, split in enumerate(plain)
    ]
    assert intervals.as_order(strided) == [plain[at] for at in order]
