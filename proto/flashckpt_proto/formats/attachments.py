"""Attachments are named bytes that a save carries beside its state. They are its last plain values."""

import json
import zlib
from typing import Any

OMITTED = "omitted"  # the fingerprints of the frozen weights that this rank has left out
FILE = "file:"  # and a path: the contents of a file for the save's folder
WEIGHTS = "weights:"  # and a path: the name and the saved key of each tensor of a safetensors file
_MAX_BYTES = 1 << 30


def pack(data: bytes, level: int = 1) -> bytes:
    return zlib.compress(data, level)


def pack_json(document: Any) -> bytes:
    return pack(json.dumps(document, separators=(",", ":")).encode())


def unpack(data: bytes | memoryview) -> bytes:
    """Raises one of `parsing.MALFORMED`."""
    inflater = zlib.decompressobj()
    unpacked = inflater.decompress(data, _MAX_BYTES)
    if not inflater.eof:
        raise ValueError(f"an attachment is cut short or larger than {_MAX_BYTES} bytes")
    return unpacked


def file_name(attachment: str) -> str | None:
    """Returns the path of the file that an attachment stands for, below the save's folder."""
    return attachment.partition(":")[2] if attachment.startswith((FILE, WEIGHTS)) else None
