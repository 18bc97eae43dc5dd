"""Reads and writes durable storage through one narrow interface, `Folder`.

`local` is the back end for file systems. `objects` is the one for object stores, on top of `stores`.
"""

import os

from flashckpt_proto.errors import UsageError
from flashckpt_proto.storage import urls
from flashckpt_proto.storage.interface import Folder, Source
from flashckpt_proto.storage.local import LocalFolder
from flashckpt_proto.storage.objects import ObjectFolder

__all__ = ["Folder", "Source", "open_folder"]


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Returns the folder that a user has named. Every spelling of one folder gives the same `location`."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"A checkpoint folder must be a path or a URL, not {location!r}.")
    text = urls.clean(text)
    if not urls.is_url(text):
        return LocalFolder(os.path.realpath(os.path.expanduser(text)))
    from flashckpt_proto.storage.stores import own_store  # it imports fsspec

    return ObjectFolder(text, own_store(text))
