"""Says what a storage back end and a source of bytes must do. All their failures are OSErrors."""

import builtins
from collections.abc import Sequence
from typing import Protocol


class Source(Protocol):
    """One rank's data file, wherever it is. Safe to read from several threads."""

    name: str

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills the buffers in turn, or raises."""

    def size(self) -> int: ...


class Folder(Protocol):
    """A folder of immutable files. What a call has written is durable when it returns."""

    @property
    def location(self) -> str: ...

    def path(self, name: str) -> str:
        """Returns a file's full name, for messages."""

    def child(self, name: str) -> "Folder": ...

    def make(self, *, parents: bool = False) -> None: ...

    def list(self) -> builtins.list[str]:
        """Returns the names of the files and folders in it, or none if this folder is not there."""

    def read(self, name: str, limit: int) -> bytes:
        """Returns a whole file. Raises if it is larger than `limit`."""

    def source(self, name: str) -> Source: ...

    def write(self, name: str, data: memoryview) -> None:
        """Writes a large file from page-aligned memory. A failure may leave part of it."""

    def publish(self, name: str, chunks: Sequence[bytes | memoryview]) -> None:
        """Creates or replaces a file atomically."""

    def share(self, folder: "Folder", source: str, name: str) -> None:
        """Gives it a file of another folder of the same storage, whose bytes do not pass through here."""

    def claim(self, name: str) -> bool:
        """Creates an empty file atomically, and returns False if it exists."""

    def remove(self, name: str) -> None:
        """Removes a file if it is there. Durable after `sync`."""

    def remove_all(self, names: Sequence[str]) -> None:
        """Removes these files in any order, with few requests or many at once."""

    def sync(self) -> None:
        """Makes the folder's entries durable."""

    def remove_if_empty(self) -> None: ...
