"""The `torch.save` frame around each item of a data file, which stock PyTorch needs and we skip.

A frame is a stored zip. A tensor's depends only on its dtype and shape, so it is laid into a slot
once and only the payload inside it changes.
"""

import math
import struct
import zlib
from functools import lru_cache

from flashckpt_proto.formats import opcodes as op
from flashckpt_proto.formats.schema import ITEM_SIZES

ALIGNMENT = 64
_ZIP32_MAX = 0xFFFFFFFF
_DATE = 0x21  # 1980-01-01
_FIXED = ((b"archive/version", b"3\n"), (b"archive/byteorder", b"little"))


@lru_cache(maxsize=4096)
def tensor_frame(dtype: str, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """Returns the bytes before and after a contiguous payload. Those before are a multiple of ALIGNMENT."""
    nbytes = math.prod(shape) * ITEM_SIZES[dtype]
    strides = [math.prod(shape[n + 1 :]) for n in range(len(shape))]
    storage = [op.text("storage"), op.name("torch.storage", "UntypedStorage"), op.text("0"), op.text("cpu")]
    arguments = [
        op.tuple_of([*storage, op.integer(nbytes)]) + op.PERSISTENT_ID,
        op.integer(0),
        op.integers(shape),
        op.integers(strides),
        op.FALSE,
        op.call(op.name("collections", "OrderedDict")),
        op.name("torch", dtype),
    ]
    pickled = op.START + op.call(op.name("torch._utils", "_rebuild_tensor_v3"), *arguments) + op.STOP
    return _zip((*_FIXED, (b"archive/data.pkl", pickled)), b"archive/data/0", nbytes)


@lru_cache(maxsize=1024)
def value_frame(nbytes: int) -> tuple[bytes, bytes]:
    """Returns the bytes before and after a plain value's pickle."""
    return _zip(_FIXED, b"archive/data.pkl", nbytes)


def _zip(members: tuple[tuple[bytes, bytes], ...], last: bytes, nbytes: int) -> tuple[bytes, bytes]:
    """Returns the bytes before and after the last member, with a zero CRC, as `torch.load` allows."""
    head = directory = b""
    for name, data in members:
        fields = _fields(name, zlib.crc32(data), len(data))
        directory += _listed(fields, name, b"", len(head))
        head += _local(fields, name, b"") + data
    large = nbytes >= _ZIP32_MAX - 4096
    fields = _fields(last, 0, _ZIP32_MAX if large else nbytes)
    extra = struct.pack("<HHQQ", 1, 16, nbytes, nbytes) if large else b""
    directory += _listed(fields, last, extra, len(head))
    padding = -(len(head) + len(_local(fields, last, extra)) + 4) % ALIGNMENT
    head += _local(fields, last, extra + struct.pack("<2sH", b"FB", padding) + bytes(padding))
    count, start = len(members) + 1, len(head) + nbytes
    tail = directory
    if large:
        tail += struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, count, count, len(directory), start)
        tail += struct.pack("<4sIQI", b"PK\6\7", 0, start + len(directory), 1)
    end = struct.pack("<4sHHHHIIH", b"PK\5\6", 0, 0, count, count, len(directory), min(start, _ZIP32_MAX), 0)
    return head, tail + end


def _fields(name: bytes, crc: int, size: int) -> bytes:
    """Returns the fields that a member's local header and its directory entry share."""
    return struct.pack("<HHHHHIIIH", 45, 0, 0, 0, _DATE, crc, size, size, len(name))


def _local(fields: bytes, name: bytes, extra: bytes) -> bytes:
    return b"PK\3\4" + fields + struct.pack("<H", len(extra)) + name + extra


def _listed(fields: bytes, name: bytes, extra: bytes, offset: int) -> bytes:
    return b"PK\1\2\x2d\0" + fields + struct.pack("<HHHHII", len(extra), 0, 0, 0, 0, offset) + name + extra
