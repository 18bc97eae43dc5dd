"""Tickets, with which a trainer takes the slot for its next save without a call to the agent.

A ticket is a lock that the agent holds on one byte of the slot's file, and the byte's position names the
save. So a ticket changes nothing in the slot, and it ends with the agent that issued it.

To claim a ticket, the trainer locks the claim byte, checks that the ticket is there, marks the slot's header
as reserved, and unlocks. To revoke one, the agent drops its lock, waits until the claim byte is unlocked, and
reads the header. Each side acts before it looks at the other, so they never both take the slot for theirs.
"""

import fcntl

from flashckpt_proto.file_locks import is_locked, set_lock
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

_CLAIM_BYTE = 0


def issue(fd: int, save: SaveId) -> None:
    """Lets the trainer of `save` claim the slot that the agent has open as `fd`."""
    set_lock(fd, _ticket_byte(save), fcntl.F_WRLCK)


def withdraw(fd: int, save: SaveId) -> None:
    """Makes every later claim fail. One that has begun may still succeed: see `claim_is_under_way`."""
    set_lock(fd, _ticket_byte(save), fcntl.F_UNLCK)


def claim_is_under_way(fd: int) -> bool:
    """Returns whether a trainer may be about to write the slot's header."""
    return is_locked(fd, _CLAIM_BYTE)


def claim(fd: int, record: pb.SlotRecord) -> bool:
    """Takes a slot for the save in `record` if it has a ticket. Returns whether the trainer may fill it."""
    ticket = _ticket_byte(SaveId.of(record.seal))
    if not is_locked(fd, ticket):
        return False
    try:
        set_lock(fd, _CLAIM_BYTE, fcntl.F_WRLCK)
        if claimed := is_locked(fd, ticket):
            header.write_to_file(fd, header.State.RESERVED, record)
            # An agent that knows no tickets may have adopted the slot before that write, if ours just died.
            claimed = is_locked(fd, ticket)
        set_lock(fd, _CLAIM_BYTE, fcntl.F_UNLCK)  # not in a `finally`, where an interrupt could skip it
    except BaseException:
        set_lock(fd, _CLAIM_BYTE, fcntl.F_UNLCK)
        raise
    return claimed


def _ticket_byte(save: SaveId) -> int:
    """Returns a position that differs from save to save."""
    return _CLAIM_BYTE + 1 + ((save.attempt << 36) + save.sequence) % (1 << 62)
