"""Looks for NaNs and infinities in a sealed slot. The result depends on nothing but the slot.

It needs no floating-point type. The largest of a tensor's elements read as signed integers is its largest
positive value, and the largest as unsigned ones its largest negative value, and infinities and NaNs lie above
all others.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from xxhash import xxh32_intdigest

from flashckpt_proto.findings import MAX_KEY_LENGTH, Finding, Health, baseline_of
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.index import NBYTES, PAYLOAD, TENSOR, Index, Table, check_against
from flashckpt_proto.formats.schema import TensorType

_BLOCK_BYTES = 512 << 10  # the second pass over a block finds it in the cache
_HALF, _SINGLE, _DOUBLE = (2, 0x7C00), (4, 0x7F80_0000), (8, 0x7FF0 << 48)
# The bytes of one number, and the bits of its positive infinity. The 8-bit format without one has its NaN.
_FORMATS = {
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3fn": (1, 0x7F),
    "bfloat16": (2, 0x7F80),
    **dict.fromkeys(("float16", "complex32"), _HALF),
    **dict.fromkeys(("float32", "complex64"), _SINGLE),
    **dict.fromkeys(("float64", "complex128"), _DOUBLE),
}


class _Block(NamedTuple):
    """Stretches of one format that lie close together, with frames between them."""

    format: tuple[int, int]
    edges: list[int]  # the start and the end of each stretch, in the data file
    tensors: list[int]


class ScanPlan:
    """The blocks of one layout. Small tensors share one, so that a state of many costs few calls."""

    def __init__(self, index: Index) -> None:
        self.layout = index.layout_digest
        self._schema = schema = index.parse_schema()
        check_against(schema, [index])
        blocks: list[_Block] = []
        buffers = set(schema.buffers)
        for number, payload, nbytes in index.pieces[:, [TENSOR, PAYLOAD, NBYTES]].tolist():
            if number in buffers or not _counts(kind := schema.tensors[number]):
                continue
            its = _FORMATS[kind.dtype]
            for start in range(payload, payload + nbytes, _BLOCK_BYTES):
                end, last = min(start + _BLOCK_BYTES, payload + nbytes), blocks[-1] if blocks else None
                is_near = (
                    last and end - last.edges[0] <= _BLOCK_BYTES and not (start - last.edges[0]) % its[0]
                )
                if not (last and is_near and last.format == its):
                    blocks.append(last := _Block(its, [], []))
                last.edges.extend((start, end))
                last.tensors.append(number)
        self._blocks: list[tuple[_Block, Table]] = [
            (block, (np.array(block.edges[:-1]) - block.edges[0]) // block.format[0]) for block in blocks
        ]

    def scan(self, slot: memoryview, index: Index) -> Finding:
        """Returns what the slot holds beyond the baseline that its seal names."""
        review, has_nan = index.seal.review, dict[int, bool]()
        for number, is_nan in self._not_finite(slot, index.seal.origin):
            has_nan[number] = is_nan or has_nan.get(number, False)
        paths = {number: path for path, number in tree.leaves(self._schema.root)} if has_nan else {}
        before, tolerated, worst = set(review.tolerated), set(), Finding()
        for number, is_nan in has_nan.items():
            kind, key = self._schema.tensors[number], tree.dotted(paths.get(number, ()))
            key = key.encode(errors="replace").decode()
            # A mask may be new in the state, or new to this rank's share of it.
            may_be_a_mask = review.has_moved and not is_nan and (kind.group is not None or not kind.trained)
            of_infinity, of_nan = (xxh32_intdigest(key.encode(), seed) for seed in (0, 1))
            was_so = of_nan in before or (of_infinity in before and not is_nan)
            if was_so or review.is_baseline or may_be_a_mask:
                tolerated.add(of_nan if is_nan else of_infinity)
            elif (health := Health.POISONED if kind.trained else Health.SUSPECT) > worst.health:
                worst = Finding(health, key[:MAX_KEY_LENGTH])
        return worst._replace(tolerated=baseline_of(tolerated | before if worst.health else tolerated))

    def _not_finite(self, slot: memoryview, origin: int) -> Iterator[tuple[int, bool]]:
        """Yields the tensor of each stretch that has a NaN or an infinity, and whether it has a NaN."""
        for block, cuts in self._blocks:
            (size, infinity), data = block.format, slot[origin + block.edges[0] : origin + block.edges[-1]]
            for kind, limit in ((f"<i{size}", infinity), (f"<u{size}", infinity | 1 << 8 * size - 1)):
                bits = np.frombuffer(data, kind)
                largest = (
                    np.maximum.reduceat(bits, cuts)[::2].tolist() if len(cuts) > 1 else [int(bits.max())]
                )
                if max(largest) >= limit:
                    found = zip(block.tensors, largest)
                    yield from ((number, value > limit) for number, value in found if value >= limit)


def _counts(kind: TensorType) -> bool:
    """A lone number, such as the best loss so far, may well be infinite."""
    return kind.dtype in _FORMATS and (math.prod(kind.shape) > 1 or (kind.trained and bool(kind.shape)))
