"""Encodes the calls to a worker. Each way there is a line of JSON, and then the bytes that it counts."""

import errno
import io
import json
from typing import Any

from flashckpt_proto.storage.objects import UploadLostError

# A worker's first message. It may be of another version than the agent, which uses it only if READY is the
# same in both. So raise the number whenever a call is added or changed.
READY = b"ready for calls of version 1"
NO_LIBRARY = b"no library"


def line(**fields: Any) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def read_line(stream: io.BufferedReader) -> dict[str, Any]:
    text = stream.readline()
    if not text.endswith(b"\n"):
        raise ConnectionResetError(errno.ECONNRESET, "the other process has ended")
    return dict(json.loads(text))


def read_bytes(stream: io.BufferedReader, count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise ConnectionResetError(errno.ECONNRESET, "the other process has ended")
    return data


def describe(error: OSError) -> list[Any]:
    return [isinstance(error, UploadLostError), error.errno, error.strerror]


def rebuild(lost: bool, number: int, message: str) -> OSError:
    return UploadLostError(number, message) if lost else OSError(number, message)
