"""Keeps the garbage collector out of a save or a restore.

Both make a few objects for each tensor, none in a cycle. That would set off collections, and a full one of a
process that has imported torch takes longer than copying a gigabyte.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
