"""Tickets, with which a trainer takes the slot for its next save without a call to the agent.

A ticket is a lock that the agent holds on one byte of the slot's file, and the byte's position names the
save. So a ticket changes nothing in the slot, and it ends with the agent that issued it.

To claim a ticket, the trainer locks the claim byte, checks that the ticket is there, marks the slot's header
as reserved, and unlocks. To revoke one, the agent drops its lock, waits until the claim byte is unlocked, and
reads the header. Each side acts before it looks at the other, so they never both take the slot for theirs.

These are open file description locks. Unlike the older record locks, they do not end when another thread
closes the same file.
"""

import fcntl
import os
import struct

from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

_FLOCK = struct.Struct("hhqqi4x")  # C's struct flock: type, whence, start, length, pid
_CLAIM_BYTE = 0


def issue(fd: int, save: SaveId) -> None:
    """Lets the trainer of `save` claim the slot that the agent has open as `fd`."""
    _set_lock(fd, _ticket_byte(save), fcntl.F_WRLCK)


def withdraw(fd: int, save: SaveId) -> None:
    """Makes every later claim fail. One that has begun may still succeed: see `claim_is_under_way`."""
    _set_lock(fd, _ticket_byte(save), fcntl.F_UNLCK)


def claim_is_under_way(fd: int) -> bool:
    """Returns whether a trainer may be about to write the slot's header."""
    return _is_locked(fd, _CLAIM_BYTE)


def claim(fd: int, record: pb.SlotRecord) -> bool:
    """Takes a slot for the save in `record` if it has a ticket. Returns whether the trainer may fill it."""
    ticket = _ticket_byte(SaveId.of(record.seal))
    if not _is_locked(fd, ticket):
        return False
    try:
        _set_lock(fd, _CLAIM_BYTE, fcntl.F_WRLCK)
        if not _is_locked(fd, ticket):
            return False
        header.write_to_file(fd, header.State.RESERVED, record)
        # An agent that knows no tickets may have adopted the slot before that write, if ours has just died.
        return _is_locked(fd, ticket)
    finally:
        _set_lock(fd, _CLAIM_BYTE, fcntl.F_UNLCK)


def _ticket_byte(save: SaveId) -> int:
    """Returns a position that differs from save to save. A lock may lie beyond the end of its file."""
    return _CLAIM_BYTE + 1 + ((save.attempt << 36) + save.sequence) % (1 << 62)


def _set_lock(fd: int, position: int, kind: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, position, 1, 0))


def _is_locked(fd: int, position: int) -> bool:
    """Returns whether someone else has locked a byte."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, position, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
