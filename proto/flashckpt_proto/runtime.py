"""Locates a node's agent: its private folder, its socket, and its trainers' leases."""

import os
import stat
from pathlib import Path

from flashckpt_proto.errors import UsageError

SOCKET = "agent-v1.sock"
LOCK = "agent-v1.lock"
ON_DEMAND = b"on demand\n"  # in the lock file of an agent that a job has started
LOG = "agent-v1.log"
LEASE_SUFFIX = ".lease-v1"
LEASE_DRAFT_SUFFIX = ".draft"
EXIT_UNFINISHED = 3  # the agent served, but left work to the next one
ERROR_KIND = "flashckpt-error"  # trailing gRPC metadata: the class name of the error


def runtime_dir() -> Path:
    """Returns the folder of the socket. It ignores TMPDIR, which schedulers change from job to job."""
    return _folder("FLASHCKPT_RUNTIME_DIR", f"/tmp/flashckpt-{os.getuid()}")


def shm_dir() -> Path:
    return _folder("FLASHCKPT_SHM_DIR", "/dev/shm")


def _folder(variable: str, default: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(os.environ.get(variable) or default)))


def open_private(folder: Path) -> int:
    """Creates the runtime folder if need be and returns a descriptor of it.

    The socket has no peer credentials, so this folder's owner and mode are all the access control.
    """
    advice = "Set FLASHCKPT_RUNTIME_DIR to a folder of your own."
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UsageError(f"Cannot use the runtime folder {folder}: {error.strerror}. {advice}") from error
    info = os.fstat(fd)
    if info.st_uid != os.getuid():
        os.close(fd)
        raise UsageError(f"The runtime folder {folder} belongs to user {info.st_uid}, not to you. {advice}")
    if info.st_mode & stat.S_ISVTX:
        os.close(fd)
        raise UsageError(f"The runtime folder {folder} is shared with other users. {advice}")
    if info.st_mode & 0o077:
        os.fchmod(fd, 0o700)
    return fd


def socket_address(folder_fd: int) -> str:
    """Returns the socket's address by way of its folder's descriptor, since such a path ends at 107 bytes."""
    return f"unix:/proc/self/fd/{folder_fd}/{SOCKET}"
