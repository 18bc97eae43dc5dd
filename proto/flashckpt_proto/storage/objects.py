"""A folder in an object store: the keys below one prefix."""

import builtins
import errno
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from flashckpt_proto.storage.interface import Folder

GET_BYTES = 16 << 20
_UPLOADS = 3

Reader = Callable[[int], bytes]  # gives so many bytes more


class UploadLostError(OSError):
    """An upload must start again from its first byte."""


class Store(Protocol):
    """One account of one service. Each call has been retried, and its OSErrors hold no secret."""

    @property
    def access(self) -> str:
        """What another process needs to act as this one. It is a secret."""

    def list(self, url: str) -> builtins.list[str]: ...

    def size(self, url: str) -> int: ...

    def get(self, url: str, start: int, end: int) -> bytes:
        """Returns a range of an object, or fewer bytes if the object ends first."""

    def put(self, url: str, size: int, read: Reader) -> None:
        """Uploads `size` bytes from `read`. The object appears whole or not at all."""

    def copy(self, source: str, url: str) -> None:
        """Has the service copy an object. The copy appears whole or not at all."""

    def claim(self, url: str) -> bool: ...

    def delete(self, url: str) -> None: ...

    def delete_all(self, urls: Sequence[str]) -> None:
        """Deletes objects of one bucket, in any order. One that is not there is no error."""


@dataclass
class ObjectSource:
    """A `Source` that fetches ranges of one object."""

    name: str
    store: Store

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        end, data = offset + sum(map(len, buffers)), memoryview(b"")
        for buffer in buffers:
            while buffer:
                if not data:
                    data = memoryview(self.store.get(self.name, offset, min(end, offset + GET_BYTES)))
                    if not data:
                        raise OSError(errno.EIO, f"it ends before byte {offset + 1}")
                    offset += len(data)
                count = min(len(buffer), len(data))
                buffer[:count] = data[:count]
                buffer, data = buffer[count:], data[count:]

    def size(self) -> int:
        return self.store.size(self.name)


@dataclass(frozen=True)
class ObjectFolder:
    """A `Folder` in an object store. It exists while it has an object, and a put is durable at once."""

    location: str
    store: Store

    def path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def child(self, name: str) -> "ObjectFolder":
        return ObjectFolder(self.path(name), self.store)

    def make(self, *, parents: bool = False) -> None:
        pass

    def list(self) -> builtins.list[str]:
        return self.store.list(self.location)

    def read(self, name: str, limit: int) -> bytes:
        """Returns a whole object. A small one takes one request, and a large one is measured first."""
        first = self.store.get(self.path(name), 0, min(limit + 1, GET_BYTES))
        size = self.store.size(self.path(name)) if len(first) == GET_BYTES else len(first)
        if size > limit:
            raise OSError(errno.EFBIG, f"it is not a regular file of at most {limit} bytes")
        # From the start again, so that a file which is being replaced never comes half old and half new.
        return first if size == len(first) else self.store.get(self.path(name), 0, limit)

    def source(self, name: str) -> ObjectSource:
        return ObjectSource(self.path(name), self.store)

    def write(self, name: str, data: memoryview) -> None:
        self.publish(name, [data])

    def publish(self, name: str, chunks: Sequence[bytes | memoryview]) -> None:
        for tries_left in reversed(range(_UPLOADS)):
            try:
                return self.store.put(self.path(name), sum(map(len, chunks)), _reader(chunks))
            except UploadLostError:
                if not tries_left:
                    raise

    def share(self, folder: Folder, source: str, name: str) -> None:
        self.store.copy(folder.path(source), self.path(name))
        if self.store.size(self.path(name)) != self.store.size(folder.path(source)):
            raise OSError(errno.EOPNOTSUPP, "the store has taken a copy for an empty upload")

    def claim(self, name: str) -> bool:
        return self.store.claim(self.path(name))

    def remove(self, name: str) -> None:
        self.store.delete(self.path(name))

    def remove_all(self, names: Sequence[str]) -> None:
        """Removes the files that are there, in any order. After an error, any of them may be left."""
        if names:
            self.store.delete_all([self.path(name) for name in names])

    def sync(self) -> None:
        pass

    def remove_if_empty(self) -> None:
        pass


def _reader(chunks: Sequence[bytes | memoryview]) -> Reader:
    left = [memoryview(chunk) for chunk in reversed(chunks)]

    def read(count: int) -> bytes:
        taken = []
        while count and left:
            chunk = left.pop()
            taken.append(chunk[:count])
            if len(chunk) > count:
                left.append(chunk[count:])
            count -= len(taken[-1])
        return b"".join(taken)

    return read
