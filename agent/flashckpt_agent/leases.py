"""Notices a trainer's end through a file that it keeps locked.

A record lock ends with its process, is not inherited by forked loader workers, and works across pid
namespaces. Neither a connection nor a pid has all three.
"""

import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from flashckpt_proto.errors import UsageError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.runtime import LEASE_DRAFT_SUFFIX, LEASE_SUFFIX

_DRAFT_SECONDS = 2.0  # in which a trainer has long since locked the draft of its lease


def watch(runtime: Path, token: str, ended: Callable[[], None]) -> None:
    """Calls `ended` on a new thread once the trainer with this token has unlocked its lease, or died."""
    if not token.isalnum():
        raise UsageError("A trainer's token must be letters and digits.")
    path = runtime / f"{token}{LEASE_SUFFIX}"
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"The agent cannot open the trainer's lease {path}: {error.strerror}.") from error

    def wait() -> None:
        with file:
            fcntl.lockf(file, fcntl.LOCK_SH)
        path.unlink(missing_ok=True)
        ended()

    threading.Thread(target=wait, name="lease", daemon=True).start()


def sweep(runtime: Path) -> None:
    """Removes the leases and drafts of trainers that died before they could call Open."""
    for path in (*runtime.glob(f"*{LEASE_SUFFIX}"), *runtime.glob(f"*{LEASE_DRAFT_SUFFIX}")):
        with suppress(OSError), path.open("rb") as file:
            if path.suffix == LEASE_SUFFIX or path.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()


def living(runtime: Path) -> Iterator[pb.Trainer]:
    """Yields the trainers that have outlived an earlier agent, and removes the leases of the others."""
    for path in runtime.glob(f"*{LEASE_SUFFIX}"):
        with suppress(OSError, DecodeError), path.open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                yield pb.Trainer.FromString(file.read())
            else:
                path.unlink()
