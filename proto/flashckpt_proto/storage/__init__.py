"""Durable storage behind one narrow interface."""

import os

from flashckpt_proto.errors import UsageError
from flashckpt_proto.storage.interface import Folder, Source
from flashckpt_proto.storage.local import LocalFolder

__all__ = ["Folder", "Source", "open_folder"]


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """The folder that a user named. Every spelling of one folder gives the same `location`."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"A checkpoint folder must be a path, not {location!r}.")
    if "://" in text:
        raise UsageError(f"{text} is a URL, and a checkpoint folder must be a path.")
    return LocalFolder(os.path.realpath(os.path.expanduser(text)))
