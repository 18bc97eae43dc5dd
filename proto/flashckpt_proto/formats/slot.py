"""A slot starts with a header that describes it, so that a new agent can adopt it.

The state, the flags and the verdict are single bytes outside the checksummed record. A record changes only
while the state is EMPTY, so a kill at any instant leaves either an empty slot or a whole record.
"""

import enum
import os
import struct
from typing import NamedTuple

import xxhash

from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats.parsing import VERSION, check_version, parsing
from flashckpt_proto.rpc import agent_pb2 as pb

HEADER_BYTES = 32 << 10
PAGE = 4096
_MAGIC = b"FLASHSLT"
_FIXED = struct.Struct("<8sIBBxxIQ")  # magic, version, state, flags, the record's length and checksum
_STATE_AT, _FLAGS_AT, _VERDICT_AT = 12, 13, 14  # the last lies in the padding: 0, or 1 + the save's health


class State(enum.IntEnum):
    """Whether a slot holds nothing, is being filled, or holds a rank's whole part of a save."""

    EMPTY = 0
    RESERVED = 1
    SEALED = 2


class Flag(enum.IntFlag):
    """What has happened to a sealed slot and its save since the seal."""

    HASHED = 1  # the index is finished
    COMPLETE = 2  # every rank of the job has sealed this save
    PROMOTED = 4  # a MEMORY save that was later asked for on disk
    COMMITTED = 8  # it is on disk
    REPLICATED = 16  # every rank's part has reached its peers
    GIVEN_UP = 32  # it never will
    KEPT = 64  # the job falls back to it if a node is lost
    WAY_BACK = 128  # an earlier attempt's save that a verdict has sent to disk


class Header(NamedTuple):
    """A parsed slot header."""

    state: State
    flags: Flag
    record: pb.SlotRecord
    health: int | None = None  # of the whole save, once it has its verdict


def write(slot: memoryview, state: State, record: pb.SlotRecord) -> None:
    """Replaces the header of a mapped slot, and clears its flags. The state is written last."""
    encoded = _encode_as_empty(record)
    clear(slot)
    slot[: len(encoded)] = encoded
    slot[_STATE_AT] = state


def write_to_file(fd: int, state: State, record: pb.SlotRecord) -> None:
    """Does the same as `write`, through a file descriptor."""
    encoded = _encode_as_empty(record)
    os.pwrite(fd, bytes([State.EMPTY]), _STATE_AT)
    os.pwrite(fd, encoded, 0)
    os.pwrite(fd, bytes([state]), _STATE_AT)


def clear(slot: memoryview) -> None:
    """Marks a slot as empty."""
    slot[_STATE_AT] = State.EMPTY


def has_state(slot: memoryview, state: State) -> bool:
    return slot[_STATE_AT] == state


def flags(slot: memoryview) -> Flag:
    return Flag(slot[_FLAGS_AT])


def set_flags(slot: memoryview, value: Flag) -> None:
    slot[_FLAGS_AT] = value


def set_health(slot: memoryview, health: int) -> None:
    slot[_VERDICT_AT] = 1 + health


def read(name: str, slot: bytes | memoryview) -> Header:
    """Parses and verifies the header at the start of `slot`. A DamagedError calls the slot `name`."""
    with parsing(name):
        magic, version, state, flag_bits, length, checksum = _FIXED.unpack_from(slot)
        if state == State.EMPTY:
            return Header(State.EMPTY, Flag(0), pb.SlotRecord())
        if magic != _MAGIC:
            raise ValueError("it has no slot header")
        check_version(name, version)
        data = bytes(slot[_FIXED.size : min(_FIXED.size + length, HEADER_BYTES)])
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise ValueError("its header fails its checksum")
        health = slot[_VERDICT_AT] - 1 if slot[_VERDICT_AT] in (1, 2, 3) else None
        return Header(State(state), Flag(flag_bits), pb.SlotRecord.FromString(data), health)


def _encode_as_empty(record: pb.SlotRecord) -> bytes:
    """Returns a whole header whose state is still EMPTY."""
    data = record.SerializeToString()
    if _FIXED.size + len(data) > HEADER_BYTES:
        raise UsageError(f"A slot's header takes {HEADER_BYTES} bytes at most, and this one has {len(data)}.")
    return _FIXED.pack(_MAGIC, VERSION, State.EMPTY, 0, len(data), xxhash.xxh3_64_intdigest(data)) + data
