"""Puts frozen weights on the storage once. Each later save gets a hard link, or a copy within the store."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import xxhash

from flashckpt_agent.disk.commit import Commit
from flashckpt_proto.catalog import NewestSaves
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.index import Index
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder

_READ_BYTES = 16 << 20
_TRUSTED_SECONDS = 3600.0  # after which a file is read again, since all saves share its fate
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EACCES)


class _KnownFile(NamedTuple):
    """A rank's last file of frozen weights."""

    folder: Folder
    name: str
    digest: int  # of its spans' checksums
    attempt: int
    stamp: tuple[int, ...]
    verified_at: float  # when it was written, or last compared with a slot


class FrozenFiles:
    """Writes or shares the frozen files of one run. Only the persister's thread calls `store`."""

    def __init__(self) -> None:
        self._known: dict[int, _KnownFile] = {}  # by rank
        self._can_share = True

    def distrust(self) -> None:
        """Has each file verified before it is shared again."""
        self._known = {}

    def store(self, commit: Commit, index: Index, data: memoryview) -> int:
        """Gives a save its file with `data`, and returns how many bytes had to be written for that."""
        seal, folder, verified_at = index.seal, commit.folder, None
        name = names.save_file(commit.save, names.FROZEN, seal.rank)
        spans = index.frozen_spans
        on_disk = index.spans.starts[spans.start : spans.stop] >= 0
        digest = xxhash.xxh3_128_intdigest(index.checksums[spans.start : spans.stop][on_disk].tobytes())
        if not seal.replicas:  # with replicas, a file that is there is whole, and may be another node's
            folder.remove(name)
        if self._can_share:
            verified_at = self._share(commit, name, seal.rank, digest, data)
        if verified_at is None:
            commit.write_file(name, data)
        self._known[seal.rank] = _KnownFile(
            folder, name, digest, seal.attempt, _stamp(folder, name), verified_at or time.monotonic()
        )
        return 0 if verified_at else len(data)

    def _share(self, commit: Commit, name: str, rank: int, digest: int, data: memoryview) -> float | None:
        """Links or copies an equal file. Returns when that was last verified, or None if there is none."""
        known = self._known.pop(rank, None)
        if known and known.attempt == commit.save.attempt:
            if known.digest != digest:
                return None
            with suppress(OSError):
                is_recent = time.monotonic() < known.verified_at + _TRUSTED_SECONDS
                if is_recent and _stamp(known.folder, known.name) == known.stamp:
                    commit.folder.share(known.folder, known.name, name)
                    return known.verified_at
        with suppress(OSError, DamagedError):
            for folder, source in _last_committed(commit.run, rank):
                if _holds(folder, source, data):
                    try:
                        commit.folder.share(folder, source, name)
                    except OSError as error:
                        self._can_share = error.errno not in _NO_LINKS
                        raise
                    return time.monotonic()
        return None


def _last_committed(run: Folder, rank: int) -> Iterator[tuple[Folder, str]]:
    """Yields the rank's frozen file in the run's newest save, if that has one."""
    saves = (save for save in NewestSaves(run).saves if save.manifest)
    if newest := max(saves, key=lambda save: save.id, default=None):
        name = names.save_file(newest.id, names.FROZEN, rank)
        if name in newest.listing.save_names:
            yield newest.listing.folder, name


def _holds(folder: Folder, name: str, data: memoryview) -> bool:
    """Returns whether a file has just these bytes."""
    source = folder.source(name)
    if source.size() != len(data):
        return False
    for start in range(0, len(data), _READ_BYTES):
        expected = data[start : start + _READ_BYTES]
        source.read_into(start, [memoryview(found := bytearray(len(expected)))])
        if found != expected:
            return False
    return True


def _stamp(folder: Folder, name: str) -> tuple[int, ...]:
    """Returns a value that changes if a program replaces, cuts or writes to the file."""
    if not isinstance(folder, LocalFolder):
        return (folder.source(name).size(),)
    status = os.stat(folder.path(name))
    return status.st_size, status.st_ino, status.st_mtime_ns
