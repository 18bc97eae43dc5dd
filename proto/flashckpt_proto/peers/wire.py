"""The bytes on the peer port, as pure functions. Whatever does not parse is a PeerError.

    caller:  hello   = magic, nonce, HMAC(key, "hello" + nonce)
    agent:   welcome = nonce, HMAC(key, "welcome" + both nonces)
    either:  frame   = length, HMAC(its direction's key, count + body), body

The agent says nothing before a valid hello. A recorded hello earns a welcome and no more, because the frames'
keys depend on both nonces. The key itself is never sent.
"""

import hmac
import struct
from typing import NamedTuple

from google.protobuf.message import DecodeError

from flashckpt_proto.errors import PeerError
from flashckpt_proto.formats import index
from flashckpt_proto.formats.slot import HEADER_BYTES
from flashckpt_proto.rpc import peer_pb2

MAGIC = b"FLASHPR1"
NONCE_BYTES = 16
_TAG_BYTES = 32
HELLO_BYTES = len(MAGIC) + NONCE_BYTES + _TAG_BYTES
WELCOME_BYTES = NONCE_BYTES + _TAG_BYTES
HEAD = struct.Struct(f"<I{_TAG_BYTES}s")
MAX_BODY_BYTES = 64 << 10
MAX_SLOT_BYTES = 1 << 42
UNWANTED = "the save has been given up"  # a refusal that is no fault of the peer's
_WRONG_SECRET = "it does not have this run's secret"


class Keys(NamedTuple):
    """The keys that sign one connection's frames, one for each direction."""

    caller: bytes
    agent: bytes


def run_secret(secret: bytes, run_id: str) -> bytes:
    """Derives a run's key, so that runs that share a secret file cannot be taken for each other."""
    return _tag(secret, b"run", run_id.encode())


def fingerprint(key: bytes) -> str:
    """Tells whether two keys are equal, and nothing else."""
    return _tag(key, b"fingerprint").hex()[:16]


def hello(key: bytes, nonce: bytes) -> bytes:
    return MAGIC + nonce + _tag(key, b"hello", nonce)


def welcome(key: bytes, received: bytes, nonce: bytes) -> tuple[bytes, Keys]:
    """Checks a hello, and returns the answer to it and the connection's keys."""
    theirs = received[len(MAGIC) : len(MAGIC) + NONCE_BYTES]
    if not hmac.compare_digest(received, hello(key, theirs)):
        raise PeerError(_WRONG_SECRET)
    return nonce + _tag(key, b"welcome", theirs, nonce), _keys(key, theirs, nonce)


def check_welcome(key: bytes, nonce: bytes, received: bytes) -> Keys:
    """Checks the agent's answer to our hello, and returns the connection's keys."""
    theirs, tag = received[:NONCE_BYTES], received[NONCE_BYTES:]
    if not hmac.compare_digest(tag, _tag(key, b"welcome", nonce, theirs)):
        raise PeerError(_WRONG_SECRET)
    return _keys(key, nonce, theirs)


def frame(key: bytes, count: int, body: bytes) -> bytes:
    return HEAD.pack(len(body), _tag(key, count.to_bytes(8, "little"), body)) + body


def body_size(head: bytes) -> int:
    if len(head) != HEAD.size:
        raise PeerError("a message is cut short")
    size: int = HEAD.unpack(head)[0]
    if size > MAX_BODY_BYTES:
        raise PeerError(f"a message declares {size} bytes, and the limit is {MAX_BODY_BYTES}")
    return size


def parse(key: bytes, count: int, data: bytes) -> peer_pb2.PeerMessage:
    """Verifies and parses frame number `count` of one direction. Protobuf sees only what has been signed."""
    body = data[HEAD.size :][: body_size(data[: HEAD.size])]
    if not hmac.compare_digest(data, frame(key, count, body)):
        raise PeerError("a message fails its signature")
    try:
        message = peer_pb2.PeerMessage.FromString(body)
    except (DecodeError, UnicodeDecodeError) as error:
        raise PeerError("a message is malformed") from error
    kind = message.WhichOneof("kind")
    if kind is None or (kind == "put" and not _fits(message.put)) or message.read.length > MAX_SLOT_BYTES:
        raise PeerError("a message is of no known kind, or its sizes are out of range")
    return message


def _fits(put: peer_pb2.PeerPut) -> bool:
    """Returns whether the sizes that an offered replica declares are consistent and within the limits."""
    seal = put.seal
    return (
        seal.rank < seal.world_size <= index.MAX_WORLD_SIZE
        and seal.origin >= HEADER_BYTES
        and index.HEAD.size < put.index_size <= index.MAX_BYTES
        and seal.origin + seal.size + put.index_size <= put.capacity <= MAX_SLOT_BYTES
    )


def _keys(key: bytes, callers: bytes, agents: bytes) -> Keys:
    return Keys(_tag(key, b"caller", callers, agents), _tag(key, b"agent", callers, agents))


def _tag(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")
