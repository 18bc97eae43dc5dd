"""Turns whatever a parser trips over in stored bytes into one error that names the file."""

import signal
import struct
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf.message import DecodeError

from flashckpt_proto.errors import DamagedError

VERSION = 1
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
    struct.error,
    zlib.error,
    DecodeError,
)


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Turns a parser's errors within the block into a DamagedError that names `name`."""
    try:
        yield
    except MALFORMED as error:
        reraise_interrupt(error)
        raise DamagedError(f"{name} is damaged: {str(error)[:200]}") from error


def reraise_interrupt(error: BaseException) -> None:
    """Raises `error` again if a signal handler has raised it. Taking it for damage would pass a save over."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def check_version(name: str, version: object, newest: int = VERSION) -> None:
    if version not in range(1, newest + 1):
        raise DamagedError(
            f"{name} has format version {str(version)[:20]}, and this release reads version {newest}. "
            "Upgrade flashckpt."
        )
