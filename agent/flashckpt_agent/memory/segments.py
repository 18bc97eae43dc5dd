"""Segments are the files in shared memory that back slots."""

import errno
import fcntl
import mmap
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from flashckpt_agent.memory.budget import Budget
from flashckpt_proto import slot_files
from flashckpt_proto.errors import CheckpointError, DamagedError, DeadlineError
from flashckpt_proto.formats import index, slot
from flashckpt_proto.formats.parsing import VERSION
from flashckpt_proto.rpc import agent_pb2 as pb

_EXIT_SECONDS = 0.1  # a process that ends lets go of its files one after another


class Segment:
    """One slot's file, open and mapped. It only grows, so a mapping stays valid for as long as it is held.

    A segment has all its pages, because touching a hole through a mapping ends in SIGBUS on a full tmpfs.
    The exception is a `sparse` one, of which only the header may be touched until `fill_holes` has run.
    """

    def __init__(self, path: Path, fd: int, budget: Budget) -> None:
        self.path = path
        self.fd = fd
        self.view = memoryview(b"")
        self.sparse = False
        self._budget = budget
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)  # nobody else holds it for more than an instant
            self._map()
        except OSError:
            os.close(fd)
            raise
        budget.count(self.capacity)

    @property
    def capacity(self) -> int:
        return len(self.view)

    @property
    def linked(self) -> bool:
        """Whether it still has its name. systemd's RemoveIPC and Slurm epilogs remove such files."""
        return os.fstat(self.fd).st_nlink > 0

    def file(self) -> pb.SlotFile:
        """Returns what a trainer needs to map it."""
        inode = os.fstat(self.fd).st_ino
        return pb.SlotFile(path=str(self.path), inode=inode, capacity=self.capacity, sparse=self.sparse)

    def grow(self, capacity: int, *, sparse: bool = False) -> None:
        """Enlarges it within the budget. With `sparse`, a new segment gets pages for its header alone."""
        extra = capacity - self.capacity
        if extra <= 0:
            return
        sparse = sparse and not self.capacity
        with self._budget.allocating(extra), self._explaining_shortage(extra):
            try:
                if not self.capacity:  # before Linux 6.12, huge=within_size goes by the size so far
                    os.ftruncate(self.fd, capacity)
                os.posix_fallocate(self.fd, self.capacity, min(extra, slot.HEADER_BYTES) if sparse else extra)
            except OSError:
                os.ftruncate(self.fd, self.capacity)
                raise
            self._map()
            if sparse:
                self.note_holes()

    def note_holes(self) -> None:
        """Marks it as sparse if it lacks pages."""
        if self._hole_bytes():
            self.sparse = True
            self._budget.track_holes(self._hole_bytes)

    def fill_holes(self) -> None:
        """Allocates the pages that a sparse segment still lacks. It changes no byte."""
        if self.sparse:
            with self._explaining_shortage(self._hole_bytes()):
                os.posix_fallocate(self.fd, 0, self.capacity)
            self.sparse = False
            self._budget.untrack_holes(self._hole_bytes)

    def read_header(self) -> slot.Header:
        """Reads the header without the mapping, since an agent may have died before it allocated a page."""
        return slot.read(str(self.path), os.pread(self.fd, slot.HEADER_BYTES, 0))

    def data(self, seal: pb.Seal) -> memoryview:
        """Returns the bytes that become the rank's data file on disk."""
        return self.view[seal.origin : seal.origin + seal.size]

    def index(self, seal: pb.Seal) -> memoryview:
        """Returns the bytes of the index, which follows the data."""
        rest = self.view[seal.origin + seal.size :]
        size = index.total_size(str(self.path), rest)
        if seal.origin < slot.HEADER_BYTES or size > len(rest):
            raise DamagedError(f"{self.path} is damaged: its contents do not fit in it")
        return rest[:size]

    def close(self) -> None:
        """Lets go of it, and leaves the file for another agent."""
        self._budget.untrack_holes(self._hole_bytes)
        self._budget.count(-self.capacity)
        slot_files.promise(self.fd, False)  # the mapping has a copy of the descriptor
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        os.close(self.fd)

    def remove(self) -> None:
        """Deletes the file. Its memory is freed when the last mapping of it ends."""
        self.path.unlink(missing_ok=True)
        self.close()

    def _hole_bytes(self) -> int:
        status = os.fstat(self.fd)
        return max(0, status.st_size - status.st_blocks * 512)

    @contextmanager
    def _explaining_shortage(self, nbytes: int) -> Iterator[None]:
        """Turns the kernel's refusal of `nbytes` into an error that names the limit."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                raise self._budget.room().refusal(nbytes) from error
            raise

    def _map(self) -> None:
        if size := os.fstat(self.fd).st_size:
            self.view = memoryview(mmap.mmap(self.fd, size))


class Segments:
    """Creates and finds this agent's segments, whose names carry the user, the runtime folder and the format.

    A page counts against the cgroup of the process that allocates it. So only an agent that a job has started
    `on_demand` makes sparse segments, whose pages the trainer allocates. A service has a memory limit of its
    own, where the `limit` of such an agent is only that job's.
    """

    def __init__(self, folder: Path, runtime: Path, limit: int | None, *, on_demand: bool = False) -> None:
        self.folder = folder
        self.on_demand = on_demand
        self.default_job_limit = limit if on_demand else None
        self.budget = Budget(folder, None if on_demand else limit)
        self.prefix = (
            f"{slot_files.users_prefix()}{xxhash.xxh3_64_hexdigest(os.fsencode(runtime))}-v{VERSION}-"
        )

    def create(self, capacity: int, *, sparse: bool = False) -> Segment:
        """Makes a segment of `capacity` bytes, or raises and leaves no file."""
        path = self.folder / f"{self.prefix}{secrets.token_hex(8)}"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            segment = Segment(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), self.budget)
        except OSError as error:
            raise CheckpointError(
                f"Cannot make a slot in {self.folder}: {error.strerror}. Set FLASHCKPT_SHM_DIR to a tmpfs."
            ) from error
        try:
            segment.grow(capacity, sparse=sparse and self.on_demand)
        except BaseException:
            segment.remove()
            raise
        return segment

    def copy_of(self, lost: Segment) -> Segment:
        """Returns a new segment with all the bytes of another but its header. It does not hold the GIL."""
        copy, position = self.create(lost.capacity), slot.HEADER_BYTES
        while position < lost.capacity:
            position += os.pwrite(copy.fd, lost.view[position:], position)
        return copy

    def left_behind(self) -> list[Segment]:
        """Returns the segments that have this runtime folder's prefix, and that no living agent holds."""
        paths = sorted(self.folder.glob(f"{self.prefix}*"))
        segments = self.hold(paths)
        if rest := set(paths).difference(segment.path for segment in segments):
            time.sleep(_EXIT_SECONDS)
            segments += self.hold(sorted(rest))
        return segments

    def hold(self, paths: Sequence[Path]) -> list[Segment]:
        """Returns the segments among `paths` that no other agent holds."""
        return self._open(paths, lambda fds: list(filter(slot_files.try_to_hold, fds)))

    def ask_for(self, paths: Sequence[Path], timeout: float) -> list[Segment]:
        """Returns the segments among `paths` that no other agent holds, or that theirs lets go of."""

        def ask(fds: list[int]) -> list[int]:
            held = slot_files.ask_for(fds, timeout)
            if any(slot_files.is_promised(fd) for fd in fds if fd not in held):
                raise DeadlineError(f"After {timeout:g} s, another agent is still writing from {paths[0]}.")
            return held

        return self._open(paths, ask)

    def _open(self, paths: Sequence[Path], choose: Callable[[list[int]], list[int]]) -> list[Segment]:
        """Opens the files, and returns a segment for each that `choose` holds and that still has its name."""
        opened: dict[int, Path] = {}
        segments = []
        try:
            for path in paths:
                with suppress(OSError):
                    opened[slot_files.open_slot(path)] = path
            for fd in choose(list(opened)):
                if os.fstat(fd).st_nlink:
                    with suppress(OSError):
                        segments.append(Segment(opened.pop(fd), fd, self.budget))
        finally:
            for fd in opened:
                os.close(fd)
        return segments
