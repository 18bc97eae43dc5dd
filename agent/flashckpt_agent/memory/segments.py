"""The files in shared memory that back slots."""

import errno
import fcntl
import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from flashckpt_agent.memory.budget import Budget
from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.formats import index, slot
from flashckpt_proto.formats.parsing import VERSION
from flashckpt_proto.rpc import agent_pb2 as pb


class Segment:
    """A segment only grows, so a mapping of it stays valid for as long as anyone holds one."""

    def __init__(self, path: Path, fd: int, budget: Budget) -> None:
        self.path = path
        self._fd = fd
        self._budget = budget
        self.view = memoryview(b"")
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)  # an agent that has lost its socket may still be leaving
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
        """False if someone has removed its name, as systemd's RemoveIPC and Slurm epilogs do."""
        return os.fstat(self._fd).st_nlink > 0

    def file(self) -> pb.SlotFile:
        return pb.SlotFile(path=str(self.path), inode=os.fstat(self._fd).st_ino, capacity=self.capacity)

    def grow(self, capacity: int) -> None:
        """Takes the pages now: a sparse file would end in SIGBUS on a full tmpfs."""
        extra = capacity - self.capacity
        if extra <= 0:
            return
        with self._budget.allocating(extra):
            try:
                if not self.capacity:  # before Linux 6.12, huge=within_size goes by the size so far
                    os.ftruncate(self._fd, capacity)
                os.posix_fallocate(self._fd, self.capacity, extra)
            except OSError as error:
                os.ftruncate(self._fd, self.capacity)
                if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                    raise self._budget.room().refusal(extra) from error
                raise
            self._map()

    def data(self, seal: pb.Seal) -> memoryview:
        """The data file."""
        return self.view[seal.origin : seal.origin + seal.size]

    def index(self, seal: pb.Seal) -> memoryview:
        rest = self.view[seal.origin + seal.size :]
        size = index.total_size(str(self.path), rest)
        if seal.origin < slot.HEADER_BYTES or size > len(rest):
            raise DamagedError(f"{self.path} is damaged: its contents do not fit in it")
        return rest[:size]

    def close(self) -> None:
        self._budget.count(-self.capacity)
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        os.close(self._fd)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.close()

    def _map(self) -> None:
        if size := os.fstat(self._fd).st_size:
            self.view = memoryview(mmap.mmap(self._fd, size))


class Segments:
    """This agent's segments. Their names carry the user, the runtime folder and the format version."""

    def __init__(self, folder: Path, runtime: Path, limit: int | None) -> None:
        self.folder = folder
        self.budget = Budget(folder, limit)
        self._prefix = f"flashckpt-{os.getuid()}-{xxhash.xxh3_64_hexdigest(os.fsencode(runtime))}-v{VERSION}-"

    def create(self, capacity: int) -> Segment:
        path = self.folder / f"{self._prefix}{secrets.token_hex(8)}"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            segment = Segment(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), self.budget)
        except OSError as error:
            raise CheckpointError(
                f"Cannot make a slot in {self.folder}: {error.strerror}. Set FLASHCKPT_SHM_DIR to a tmpfs."
            ) from error
        try:
            segment.grow(capacity)
        except BaseException:
            segment.remove()
            raise
        return segment

    def relink(self, lost: Segment) -> Segment:
        """A named copy of a segment that has lost its name. The header goes last."""
        copy = self.create(lost.capacity)
        copy.view[slot.HEADER_BYTES :] = lost.view[slot.HEADER_BYTES :]
        copy.view[: slot.HEADER_BYTES] = lost.view[: slot.HEADER_BYTES]
        lost.remove()
        return copy

    def left_behind(self) -> Iterator[Segment]:
        for path in sorted(self.folder.glob(f"{self._prefix}*")):
            with suppress(OSError):
                if path.lstat().st_uid == os.getuid():
                    yield Segment(path, os.open(path, os.O_RDWR | os.O_NOFOLLOW), self.budget)
