"""Tells whether boxes cover a tensor exactly once, in time linear in their number.

A box's weight is the product, over its dimensions, of f(end) - f(start), for a fixed function f that looks
random. Cutting a box in two splits its weight in two, so boxes that tile a tensor sum to the tensor's weight.
Any other set of boxes does so only by a collision in 64 bits.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from flashckpt_proto.formats.index import Table

MODULUS = 1 << 64


def weights(offsets: Table, sizes: Table) -> NDArray[np.uint64]:
    """Returns the weight of each row's box. A padded dimension, from 0 to 1, changes nothing."""
    product: NDArray[np.uint64] = (_scatter(offsets + sizes) - _scatter(offsets)).prod(
        axis=1, dtype=np.uint64
    )
    return product


@lru_cache(maxsize=4096)
def whole(shape: tuple[int, ...]) -> int:
    """Returns the weight of a whole tensor."""
    sizes = np.array([shape], np.int64)
    return int(weights(np.zeros_like(sizes), sizes)[0])


def _scatter(positions: Table) -> NDArray[np.uint64]:
    """Is the function f: a hash of each position, which leaves 0 and 1 as they are."""
    plain = positions.astype(np.uint64)
    mixed = plain * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xD6E8FEB86659FD93)
    return np.where(plain > 1, mixed ^ mixed >> np.uint64(32), plain)
