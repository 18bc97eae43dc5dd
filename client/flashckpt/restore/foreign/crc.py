"""Checks a CRC-32 over bytes that are read in any order, by several threads."""

import threading
import zlib
from collections.abc import Sequence
from functools import lru_cache

_POLYNOMIAL = 0xEDB88320
_ONE, _X8 = 1 << 31, 1 << 23  # polynomials, with the lowest power in the highest bit


class UnorderedCrc32:
    """Joins the CRCs of ranges that arrive in any order into that of the whole, and compares it."""

    def __init__(self, nbytes: int, expected: int) -> None:
        self._nbytes, self._expected = nbytes, expected
        self._parts: dict[int, tuple[int, int]] = {}
        self._end = self._crc = 0
        self._lock = threading.Lock()

    def add(self, offset: int, buffers: Sequence[memoryview]) -> bool:
        """Returns False if all the bytes have now been seen, and are not those expected."""
        crc = 0
        for buffer in buffers:
            crc = zlib.crc32(buffer, crc)
        with self._lock:
            self._parts[offset] = (sum(map(len, buffers)), crc)
            while self._end in self._parts:
                length, crc = self._parts.pop(self._end)
                self._crc = crc ^ (_times(self._crc, _shift(length)) if self._crc else 0)
                self._end += length
            return self._end < self._nbytes or self._crc == self._expected


@lru_cache(maxsize=256)
def _shift(nbytes: int) -> int:
    """Returns what a CRC is multiplied by when so many bytes follow it."""
    if not nbytes:
        return _ONE
    half = _shift(nbytes // 2)
    square = _times(half, half)
    return _times(square, _X8) if nbytes % 2 else square


def _times(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
