"""A folder on a POSIX file system, local or shared."""

import builtins
import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.storage.direct import DirectReader
from flashckpt_proto.storage.interface import Folder
from flashckpt_proto.storage.mounts import writes_in_order

_PAGE = 4096
_WRITE_BYTES = 16 << 20
_WRITERS = 4
_REMOVERS, _REMOVALS_PER_THREAD = 64, 16
_IOV_MAX = 1024
_CACHED_LOOKUP_SECONDS = 70  # NFS keeps a failed look-up for up to a minute
_DIRECT_READ_BYTES = 1 << 20  # shorter reads gain more from the kernel's reading ahead
_NO_DIRECT_IO = (errno.EINVAL, errno.EOPNOTSUPP, errno.EFAULT)


@contextmanager
def _opened(path: str, flags: int, umask: int | None = None) -> Iterator[int]:
    fd = os.open(path, flags, 0o666 & ~(umask or 0))
    try:
        _grant(fd, 0o666, umask)
        yield fd
    finally:
        os.close(fd)


@dataclass
class FileSource:
    """A file from `origin` on. It is opened for each read, so any number of sources may exist."""

    name: str
    origin: int = 0
    _direct: DirectReader | None = None

    def bypass_cache(self) -> None:
        """Reads with direct I/O from now on.

        That suits a file that no other process here is about to read.
        """
        self._direct = DirectReader()

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills the buffers in turn. It falls back to the page cache where direct I/O is refused."""
        position, left = self.origin + offset, list(buffers)
        if (direct := self._direct) and sum(map(len, buffers)) >= _DIRECT_READ_BYTES:
            try:
                with _opened(self.name, os.O_RDONLY | os.O_NONBLOCK | os.O_DIRECT) as fd:
                    return direct.read_into(fd, position, buffers)
            except OSError as error:
                if error.errno not in _NO_DIRECT_IO:
                    raise
                self._direct = None
        with _opened(self.name, os.O_RDONLY | os.O_NONBLOCK) as fd:
            while left:
                batch, left = left[:_IOV_MAX], left[_IOV_MAX:]
                count = os.preadv(fd, batch, position)
                position += count
                if count < sum(map(len, batch)):
                    if not count:
                        raise OSError(errno.EIO, f"it ends before byte {position + 1}")
                    left = _after(batch, count) + left

    def size(self) -> int:
        return os.stat(self.name).st_size - self.origin


@dataclass(frozen=True)
class LocalFolder:
    """A `Folder` on a file system. `Folder` says what each method does.

    `umask` gives the one for new files and folders, or None for the process's own.
    """

    location: str
    umask: Callable[[], int | None] = field(default=type(None), compare=False, repr=False)

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path(name), self.umask)

    def make(self, *, parents: bool = False) -> None:
        parent = LocalFolder(os.path.dirname(self.location))
        if parents:
            if os.path.isdir(self.location):
                return
            if not os.path.lexists(parent.location):
                parent.make(parents=True)
        try:
            os.mkdir(self.location, 0o777 & ~(self.umask() or 0))
            _grant(self.location, 0o777, self.umask())
        except FileExistsError:
            if not _is_folder_once_visible(self.location):
                raise NotADirectoryError(errno.ENOTDIR, "it is a file, not a folder", self.location) from None
        parent.sync()  # also if it was there: its maker may not have synced yet

    def list(self) -> builtins.list[str]:
        try:
            return os.listdir(self.location)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str, limit: int) -> bytes:
        with _opened(self.path(name), os.O_RDONLY | os.O_NONBLOCK) as fd:
            info = os.fstat(fd)
            if info.st_size > limit or not stat.S_ISREG(info.st_mode):
                raise OSError(errno.EFBIG, f"it is not a regular file of at most {limit} bytes")
            with open(fd, "rb", closefd=False) as file:
                return file.read()

    def source(self, name: str) -> FileSource:
        return FileSource(self.path(name))

    def write(self, name: str, data: memoryview) -> None:
        try:
            in_parallel_parts = len(data) >= _WRITE_BYTES and not writes_in_order(self.location)
            self._write(name, data, os.O_DIRECT if in_parallel_parts else 0)
        except OSError as error:
            # Some file systems refuse direct I/O at the open, others only at the first write.
            if error.errno not in _NO_DIRECT_IO:
                raise
            self._write(name, data, 0)
        self.sync()

    def _write(self, name: str, data: memoryview, direct: int) -> None:
        """Writes and syncs a file, with several writers if the I/O is `direct`.

        A failed fsync is never retried: the kernel may have dropped the pages, and would report success.
        """
        aligned = len(data) // _PAGE * _PAGE if direct else 0
        with _opened(self.path(name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, self.umask()) as fd:
            if aligned:
                os.ftruncate(fd, len(data))  # writes that extend a file would run one at a time
                with (
                    _opened(self.path(name), os.O_WRONLY | direct) as raw,
                    ThreadPoolExecutor(_WRITERS, "write", _lower_priority) as pool,
                ):
                    starts = range(0, aligned, _WRITE_BYTES)
                    list(
                        pool.map(
                            lambda at: _write_at(raw, data[at : min(at + _WRITE_BYTES, aligned)], at), starts
                        )
                    )
            _write_at(fd, data[aligned:], aligned)
            os.fsync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def publish(self, name: str, chunks: Sequence[bytes | memoryview]) -> None:
        with self.drafting(name, chunks) as draft:
            os.replace(self.path(draft), self.path(name))
        self.sync()

    @contextmanager
    def drafting(self, name: str, chunks: Iterable[bytes | memoryview]) -> Iterator[str]:
        """Yields the name of a durable draft of a file, for the block to rename.

        After a failure it is gone.
        """
        draft = f"{name}.tmp-{secrets.token_hex(6)}"
        try:
            with _opened(self.path(draft), os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.umask()) as fd:
                position = 0
                for chunk in chunks:
                    _write_at(fd, memoryview(chunk), position)
                    position += len(chunk)
                os.fsync(fd)
            yield draft
        except Exception:
            with suppress(OSError):
                self.remove(draft)
            raise

    def share(self, folder: Folder, source: str, name: str) -> None:
        os.link(folder.path(source), self.path(name))
        self.sync()

    def claim(self, name: str) -> bool:
        try:
            with _opened(self.path(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.umask()) as fd:
                os.fsync(fd)
        except FileExistsError:
            return False
        self.sync()
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def remove_all(self, names: Sequence[str]) -> None:
        in_parallel(self.remove, names, min(_REMOVERS, 1 + len(names) // _REMOVALS_PER_THREAD))

    def sync(self) -> None:
        try:
            with _opened(self.location, os.O_RDONLY | os.O_DIRECTORY) as fd:
                os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # mounts that cannot sync a folder
                raise

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.location)


def is_link(folder: Folder) -> bool:
    """Returns whether the folder's own name is a symbolic link."""
    return isinstance(folder, LocalFolder) and os.path.islink(folder.location)


def remove_tree(folder: Folder, name: str) -> None:
    """Removes a file, a link, or a folder with all that is in it. It follows no link."""
    with suppress(FileNotFoundError):
        if is_link(folder.child(name)) or not os.path.isdir(folder.path(name)):
            folder.remove(name)
        else:
            shutil.rmtree(folder.path(name))


def remove_link(folder: Folder) -> None:
    """Removes the link, unless another node has done so, and perhaps made a folder in its place."""
    with suppress(FileNotFoundError, IsADirectoryError):
        os.unlink(folder.location)


def _grant(file: int | str, mode: int, umask: int | None) -> None:
    """Adds the permissions of `mode` that `umask` allows, and that the process's own has taken away."""
    if umask is not None:
        with suppress(OSError):  # a file system without modes
            present = stat.S_IMODE((os.fstat(file) if isinstance(file, int) else os.lstat(file)).st_mode)
            if mode & ~umask & ~present:
                os.chmod(file, present | mode & ~umask)


def _is_folder_once_visible(path: str) -> bool:
    """Returns whether a name that exists is a folder's. A share may still remember that it was not there."""
    deadline = time.monotonic() + _CACHED_LOOKUP_SECONDS
    while not os.path.lexists(path) and time.monotonic() < deadline:
        os.listdir(os.path.dirname(path))  # which makes NFS look again
        time.sleep(0.05)
        with suppress(FileExistsError):  # retention may also have removed it meanwhile
            os.mkdir(path)
    return os.path.isdir(path)


def _lower_priority() -> None:
    """Nices a thread that does nothing but write, and so hardly ever holds the GIL when it is set aside."""
    with suppress(OSError):
        os.nice(10)


def _write_at(fd: int, data: memoryview, position: int) -> None:
    while data:
        count = os.pwrite(fd, data, position)
        data, position = data[count:], position + count


def _after(buffers: list[memoryview], count: int) -> list[memoryview]:
    """Returns what is still to be filled of the buffers after a short read of `count` bytes."""
    done = 0
    while count >= len(buffers[done]):
        count -= len(buffers[done])
        done += 1
    return [buffers[done][count:], *buffers[done + 1 :]]
