"""Takes the file lock that makes an agent the only one in its runtime folder."""

import fcntl
import os
import secrets
import time
from contextlib import suppress

from flashckpt_proto.runtime import LOCK, ON_DEMAND


def take_lock(folder: int, *, on_demand: bool, take_over: bool) -> int | None:
    """Returns the locked descriptor, or None if another agent has the folder and keeps it."""
    lock = os.open(LOCK, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=folder)
    if _take(lock):
        _show_pid(lock)
        os.ftruncate(lock, 0)
        os.write(lock, ON_DEMAND if on_demand else b"")
        return lock
    if take_over and os.read(lock, 64) == ON_DEMAND:
        return _replace_lock(folder, lock)
    return None


def _show_pid(lock: int) -> None:
    """Adds a record lock, through which a trainer learns our pid as its own namespace counts it."""
    with suppress(OSError):
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _take(lock: int) -> bool:
    for _ in range(10):  # a client holds it for an instant, to see whether an agent does
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.007)
    return False


def _replace_lock(folder: int, theirs: int) -> int:
    """Takes the folder from an agent that a trainer started while this supervised one was down.

    That agent may be in another container, and ends when its lock file loses its name. Ours is locked before
    it gets the name, so that no trainer starts a third agent meanwhile.
    """
    draft = f"{LOCK}.{secrets.token_hex(6)}"
    ours = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    fcntl.flock(ours, fcntl.LOCK_EX)
    _show_pid(ours)
    os.rename(draft, LOCK, src_dir_fd=folder, dst_dir_fd=folder)
    fcntl.flock(theirs, fcntl.LOCK_EX)  # returns once its process has ended
    os.close(theirs)
    return ours
