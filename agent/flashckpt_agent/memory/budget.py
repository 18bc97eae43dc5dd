"""The budget says how much more shared memory the agent may take.

Past a cgroup's limit the kernel kills instead of refusing, so every limit is read before each allocation.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from flashckpt_proto.cgroups import cgroup_room
from flashckpt_proto.errors import NoSpaceError
from flashckpt_proto.sizes import show_size

_MARGIN = 64 << 20  # left to the processes themselves
_TMPFS_FIX = (
    "Enlarge it (docker run --shm-size, or an emptyDir with medium: Memory), "
    "or set FLASHCKPT_SHM_DIR to a larger tmpfs."
)


class Room(NamedTuple):
    """What one limit leaves free, with the words for an error message."""

    free: int
    where: str
    fix: str

    def refusal(self, needed: int) -> NoSpaceError:
        """Returns the error for a slot that needs more than this."""
        free = max(self.free, 0)
        return NoSpaceError(
            f"A slot needs {needed} more bytes ({show_size(needed)}), and {self.where} has {free} bytes free "
            f"({show_size(free)}). Each rank needs two slots. {self.fix}"
        )


class Budget:
    """Counts the agent's shared memory against the tmpfs, the cgroup, the machine and the user's limit."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.used = 0
        self._folder = folder
        self._limit = limit
        self._allocating = 0  # bytes
        self._holes: set[Callable[[], int]] = set()
        self._changed = threading.Condition()

    def room(self) -> Room:
        """Returns the tightest limit."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._changed:
            owed = sum(measure() for measure in self._holes)
        tmpfs = os.statvfs(self._folder)
        available = psutil.virtual_memory().available
        rooms = [Room(available - _MARGIN - owed, "this machine's memory", "Free some.")]
        if tmpfs.f_blocks:  # a tmpfs of no set size reports none
            rooms.append(Room(tmpfs.f_bavail * tmpfs.f_frsize - owed, str(self._folder), _TMPFS_FIX))
        if self._limit is not None:
            where = f"the agent's limit of {show_size(self._limit)}"
            rooms.append(Room(self._limit - self.used, where, "Raise FLASHCKPT_MEMORY_LIMIT."))
        for free in cgroup_room(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")):
            fix = "Raise the container's memory limit."
            rooms.append(Room(free - _MARGIN - owed, "the agent's cgroup", fix))
        return min(rooms)

    def total(self) -> int:
        """Returns the bytes that the agent uses, plus those that it could still take."""
        return self.used + max(self.room().free, 0)

    @contextmanager
    def allocating(self, nbytes: int) -> Iterator[None]:
        """Sets `nbytes` aside while the caller allocates them, or raises NoSpaceError."""
        with self._changed:
            # Another thread's new pages count twice until it has finished, so wait for it before refusing.
            while (room := self.room()).free - self._allocating < nbytes:
                if not self._allocating:
                    raise room.refusal(nbytes)
                self._changed.wait()
            self._allocating += nbytes
        try:
            yield
            self.count(nbytes)
        finally:
            with self._changed:
                self._allocating -= nbytes
                self._changed.notify_all()

    def count(self, nbytes: int) -> None:
        """Adds to the memory in use. A negative number gives memory back."""
        with self._changed:
            self.used += nbytes

    def track_holes(self, measure: Callable[[], int]) -> None:
        """Counts the bytes that a sparse segment has yet to get as taken, which the kernel does not do."""
        with self._changed:
            self._holes.add(measure)

    def untrack_holes(self, measure: Callable[[], int]) -> None:
        with self._changed:
            self._holes.discard(measure)
