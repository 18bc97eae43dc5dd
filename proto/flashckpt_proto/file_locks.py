"""Locks single bytes of a file, as signals between processes that end with their sender.

These are open file description locks. Unlike the older record locks, they do not end when another thread
closes the same file. A lock may lie beyond the end of its file.
"""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")  # C's struct flock: type, whence, start, length, pid


def set_lock(fd: int, position: int, kind: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, position, 1, 0))


def holder(fd: int, position: int) -> int | None:
    """Returns None unless someone else has locked the byte. Only a record lock's holder has a pid above 0."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, position, 1, 0))
    kind, *_, pid = _FLOCK.unpack(found)
    return None if kind == fcntl.F_UNLCK else int(pid)


def is_locked(fd: int, position: int) -> bool:
    """Returns whether someone else has locked the byte."""
    return holder(fd, position) is not None
