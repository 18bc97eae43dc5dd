"""Finds this user's slots in shared memory, whichever agent made them, and passes them between processes.

The agent that holds a slot keeps its file flocked. Three bytes of the file, which lie above those of the
tickets, carry signals. They work between containers that share nothing but /dev/shm.
"""

import fcntl
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from flashckpt_proto.errors import DamagedError
from flashckpt_proto.file_locks import is_locked, set_lock
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId, run_key

_MAPPED, _WANTED, _PROMISED = range((1 << 62) + 1, (1 << 62) + 4)
_ANSWER_SECONDS = 1.5  # an agent looks four times a second
_POLL = 0.01


class SlotFile(NamedTuple):
    """What a slot's file showed at one moment."""

    path: Path
    nbytes: int
    header: header.Header
    is_mapped: bool  # by a trainer


class HeldRun(NamedTuple):
    """The slots that name one run."""

    policy: pb.Run
    files: list[SlotFile]

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    @property
    def is_live(self) -> bool:
        return any(file.is_mapped for file in self.files)

    @property
    def newest(self) -> pb.Seal | None:
        """A seal of the newest save that a restart might use, since all ranks of some node have sealed it."""
        sealed = [file.header.record for file in self.files if file.header.state is header.State.SEALED]
        present = {(SaveId.of(record.seal), record.seal.rank) for record in sealed}
        whole = (
            record.seal
            for record in sealed
            if record.replica
            or all((SaveId.of(record.seal), rank) in present for rank in record.seal.node_ranks)
        )
        return max(whole, key=SaveId.of, default=None)


def users_prefix() -> str:
    return f"flashckpt-{os.getuid()}-"


def scan(folder: Path, prefix: str = "") -> list[SlotFile]:
    """Returns this user's slots whose names start with `prefix`. It leaves out those that it cannot read."""
    found = []
    for path in sorted(folder.glob(f"{prefix or users_prefix()}*")):
        with suppress(OSError, DamagedError), open(open_slot(path), "rb", buffering=0) as file:
            parsed = header.read(str(path), file.read(header.HEADER_BYTES))
            found.append(
                SlotFile(path, os.fstat(file.fileno()).st_size, parsed, _is_set(file.fileno(), _MAPPED))
            )
    return found


def by_run(files: Iterable[SlotFile]) -> dict[str, HeldRun]:
    """Groups slots by run key. An empty slot names no run."""
    runs: dict[str, HeldRun] = {}
    used = (file for file in files if file.header.state is not header.State.EMPTY)
    for file in sorted(used, key=lambda file: SaveId.of(file.header.record.seal), reverse=True):
        policy = file.header.record.run
        runs.setdefault(run_key(policy), HeldRun(policy, [])).files.append(file)
    return runs


def open_slot(path: Path) -> int:
    """Returns a descriptor of a slot's file, or raises OSError if it is not a file of this user's."""
    if path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)


def try_to_hold(fd: int) -> bool:
    """Makes this process the slot's holder, and returns False if another is."""
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def ask_for(fds: Sequence[int], timeout: float) -> list[int]:
    """Asks the holders of these slots to let go, and returns those that this process then holds.

    An agent that has a trainer on the run does not answer. Any other promises the slots, and lets go once it
    has finished writing from them, which may take until `timeout`.
    """
    held, started = [fd for fd in fds if try_to_hold(fd)], time.monotonic()
    deadline = started + _ANSWER_SECONDS
    for fd in fds:
        _set(fd, _WANTED, True)
    while (rest := [fd for fd in fds if fd not in held]) and time.monotonic() < deadline:
        time.sleep(_POLL)
        held += filter(try_to_hold, rest)
        if any(_is_set(fd, _PROMISED) for fd in rest):
            deadline = min(time.monotonic() + _ANSWER_SECONDS, started + _ANSWER_SECONDS + timeout)
    for fd in fds:
        _set(fd, _WANTED, False)
    return held


def is_wanted(fd: int) -> bool:
    return _is_set(fd, _WANTED)


def is_promised(fd: int) -> bool:
    return _is_set(fd, _PROMISED)


def promise(fd: int, promised: bool = True) -> None:
    _set(fd, _PROMISED, promised)


def mark_mapped(fd: int, mapped: bool = True) -> None:
    _set(fd, _MAPPED, mapped)


def _set(fd: int, signal: int, on: bool) -> None:
    with suppress(OSError):  # a kernel without such locks
        set_lock(fd, signal, fcntl.F_RDLCK if on else fcntl.F_UNLCK)


def _is_set(fd: int, signal: int) -> bool:
    with suppress(OSError):
        return is_locked(fd, signal)
    return False
