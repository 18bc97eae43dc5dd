"""Reads past the page cache. Filling that with bytes that nobody reads again halves the speed."""

import errno
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

_PAGE = 4096
_BOUNCE_BYTES = 4 << 20
_LARGE = 64 << 10  # from here on a copy is worth releasing the GIL for


class DirectReader:
    """Reads with direct I/O. That needs aligned memory, so each reading thread has a bounce buffer."""

    def __init__(self) -> None:
        self._idle: list[memoryview] = []

    def read_into(self, fd: int, position: int, buffers: Sequence[memoryview]) -> None:
        try:
            bounce = self._idle.pop()
        except IndexError:
            bounce = _new_bounce()
        end, held = position + sum(map(len, buffers)), bounce[:0]
        for buffer in buffers:
            while buffer:
                held = held or _fetch(fd, position, end, bounce)
                count = min(len(buffer), len(held))
                if count < _LARGE:
                    buffer[:count] = held[:count]
                else:
                    np.frombuffer(buffer, np.uint8, count)[:] = np.frombuffer(held, np.uint8, count)
                buffer, held, position = buffer[count:], held[count:], position + count
        self._idle.append(bounce)


def _new_bounce() -> memoryview:
    memory = mmap.mmap(-1, _BOUNCE_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # a fork during a direct read could leave the bytes with the child
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _fetch(fd: int, position: int, end: int, bounce: memoryview) -> memoryview:
    """Reads into the bounce buffer, and returns some of the bytes from `position` on."""
    skipped = position % _PAGE
    start = position - skipped
    count = os.preadv(fd, [bounce[: end + -end % _PAGE - start]], start)
    if count <= skipped:
        raise OSError(errno.EIO, f"it ends before byte {position + 1}")
    return bounce[skipped:count]
