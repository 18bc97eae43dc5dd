"""The peer port's parser, and the address's, under seeded fuzzing."""

import random
import tracemalloc

import pytest

from flashckpt_proto.errors import CheckpointError, PeerError, UsageError
from flashckpt_proto.formats.slot import HEADER_BYTES
from flashckpt_proto.peers import wire
from flashckpt_proto.peers.address import Address
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.peer_pb2 import GO, PeerMessage, PeerPut, PeerRead

KEY, NONCE, OTHER_NONCE = b"k" * 32, b"n" * 16, b"m" * 16
SEAL = pb.Seal(run_id="r", rank=1, world_size=2, origin=HEADER_BYTES, size=100, samples={"a": "b"})
MESSAGES = [
    PeerMessage(put=PeerPut(seal=SEAL, index_size=200, capacity=1 << 20)),
    PeerMessage(read=PeerRead(save=pb.SaveId(attempt=1, sequence=2), rank=3, offset=-4, length=5)),
    PeerMessage(digest=b"12345678"),
    PeerMessage(answer=GO),
    PeerMessage(refusal="no"),
]


def mutate(choices, data):
    data = bytearray(data)
    for _ in range(choices.randint(1, 4)):
        at = choices.randrange(len(data) + 1)
        patch = choices.choice([b"", b"\xff" * choices.randint(1, 9) + b"\x01", choices.randbytes(1), b"\0"])
        data[at : at + choices.randint(0, 3)] = patch
    return bytes(data)


def refused(function, *arguments):
    try:
        function(*arguments)
    except CheckpointError:
        return True
    return False


def test_both_sides_reach_the_same_keys_and_never_send_the_secret():
    hello = wire.hello(KEY, NONCE)
    welcome, keys = wire.welcome(KEY, hello, OTHER_NONCE)
    assert wire.check_welcome(KEY, NONCE, welcome) == keys
    assert len({KEY, *keys}) == 3 and not any(key in hello + welcome for key in (KEY, *keys))
    assert wire.welcome(KEY, hello, NONCE)[1] != keys
    assert refused(wire.welcome, b"x" * 32, hello, NONCE)
    assert refused(wire.check_welcome, KEY, OTHER_NONCE, welcome)


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message.WhichOneof("kind"))
def test_a_frame_is_good_once_and_under_one_key(message):
    frame = wire.frame(KEY, 7, message.SerializeToString())
    assert wire.parse(KEY, 7, frame) == message
    assert refused(wire.parse, KEY, 8, frame) and refused(wire.parse, NONCE, 7, frame)


def test_a_huge_length_is_refused_from_the_head_alone():
    with pytest.raises(PeerError, match="declares 4294967295 bytes"):
        wire.body_size(b"\xff" * wire.HEAD.size)


def test_fuzzed_bytes_give_only_checkpoint_errors_in_bounded_memory():
    choices, hello = random.Random(5), wire.hello(KEY, NONCE)
    welcome, _ = wire.welcome(KEY, hello, OTHER_NONCE)
    parsed = 0
    tracemalloc.start()
    try:
        for _ in range(4000):
            body = choices.choice(MESSAGES).SerializeToString()
            for good, parse in (
                (hello, lambda data: wire.welcome(KEY, data, NONCE)),
                (welcome, lambda data: wire.check_welcome(KEY, NONCE, data)),
                (wire.frame(KEY, 0, body), lambda data: wire.parse(KEY, 0, data)),
            ):
                data = mutate(choices, good) if choices.random() < 0.8 else choices.randbytes(len(good))
                assert refused(parse, data) == (data != good)
            signed = wire.frame(KEY, 0, mutate(choices, body))  # from a peer that has the secret, and a bug
            if not refused(wire.parse, KEY, 0, signed):
                put, parsed = wire.parse(KEY, 0, signed).put, parsed + 1
                assert put.seal.origin + put.seal.size + put.index_size <= put.capacity <= wire.MAX_SLOT_BYTES
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert parsed > 100 and peak < 1 << 20


def test_the_largest_and_deepest_bodies_are_refused():
    for body in (b"\x0b" * wire.MAX_BODY_BYTES, b"\xff" * wire.MAX_BODY_BYTES, b"", bytes(1 << 20)):
        assert refused(wire.parse, KEY, 0, wire.frame(KEY, 0, body))


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.7", ("10.0.0.7", 0)),
        (" node-1.local:29600\n", ("node-1.local", 29600)),
        ("fd00::7", ("fd00::7", 0)),
        ("[::1]:80", ("::1", 80)),
    ],
)
def test_addresses_are_read_as_people_write_them(text, address):
    assert Address.parse(text) == address == Address.parse(str(Address(*address)))


@pytest.mark.parametrize("text", ["", "29600", ":29600", "a:65536", "tcp://a:1", "a b", "a" * 10**6], ids=len)
def test_other_addresses_are_refused_by_name(text):
    with pytest.raises(UsageError, match="FLASHCKPT_PEER_ADDRESS must be HOST or HOST:PORT"):
        Address.parse(text)
