"""Tells what a mount cannot do that a disk can. That matters for the mounts of object stores."""

import errno
import os
import secrets
from contextlib import suppress

_MOUNT_TABLE = "/proc/self/mountinfo"
# Mountpoint for S3 answers ENOSYS. Other mounts refuse a rename with one of the rest.
_REFUSALS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EINVAL)


def rename_problem(folder: str) -> str | None:
    """Returns a message if the existing `folder` takes a new file but refuses to rename it, and else None.

    A full or read-only disk gives None, because a save reports those in its own words.
    """
    probe = os.path.join(folder, f".flashckpt-probe-{secrets.token_hex(6)}")
    renamed = f"{probe}-renamed"
    try:
        refusal = _refusal(probe, renamed)
    finally:
        for path in (probe, renamed):
            with suppress(OSError):
                os.unlink(path)
    if refusal is None:
        return None
    message = (
        f"The file system of {folder} cannot rename a file ({refusal}), which a save needs for its commit. "
        "If it is a mounted bucket, as with Mountpoint for S3, name the bucket itself: s3://bucket/path."
    )
    if os.path.lexists(probe):
        message += f" It cannot delete either, so the test file {os.path.basename(probe)} is left there."
    return message


def _refusal(probe: str, renamed: str) -> str | None:
    """Writes a small file and renames it. Returns the system's words if the rename is refused."""
    try:
        with open(probe, "xb") as file:
            file.write(b"\n")
    except OSError:
        return None
    try:
        os.replace(probe, renamed)
    except OSError as error:
        if error.errno in _REFUSALS:
            return os.strerror(error.errno)
    return None


def writes_in_order(path: str) -> bool:
    """Returns whether `path`, which need not exist yet, is on a FUSE mount. It never raises.

    gcsfuse streams a file that is written from start to end, but stages any other on a disk first, and
    Mountpoint for S3 refuses any other. `fuseblk` does not count, since a real disk is behind it.
    """
    try:
        device = _device(os.path.abspath(path))
        wanted = f"{os.major(device)}:{os.minor(device)}".encode()
        with open(_MOUNT_TABLE, "rb") as table:
            for line in table:
                mount, _, file_system = line.partition(b" - ")
                if mount.split(b" ")[2:3] == [wanted]:
                    return file_system.startswith((b"fuse ", b"fuse."))
    except (OSError, ValueError):
        pass
    return False


def _device(path: str) -> int:
    """Returns the device of an absolute path, or of the nearest folder above it that exists."""
    while path != os.path.dirname(path):
        with suppress(FileNotFoundError):
            return os.stat(path).st_dev
        path = os.path.dirname(path)
    return os.stat(path).st_dev
