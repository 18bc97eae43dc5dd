"""Writes pickles of torch's classes without importing them. Nothing here reads a pickle."""

import struct
from collections.abc import Iterable

START, STOP, POP, MARK = b"\x80\x02", b".", b"0", b"("
FALSE, EMPTY_DICT, SET_ITEMS, PERSISTENT_ID = b"\x89", b"}", b"u", b"Q"
NEW, BUILD = b")\x81", b"b"


def integer(value: int) -> bytes:
    if value < 256:
        return b"K%c" % value
    return struct.pack("<ci", b"J", value) if value < 1 << 31 else struct.pack("<2sq", b"\x8a\x08", value)


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return struct.pack("<cI", b"X", len(data)) + data


def name(module: str, attribute: str) -> bytes:
    return f"c{module}\n{attribute}\n".encode()


def tuple_of(items: Iterable[bytes]) -> bytes:
    return b"(%bt" % b"".join(items)


def list_of(items: Iterable[bytes]) -> bytes:
    return b"](%be" % b"".join(items)


def integers(values: Iterable[int]) -> bytes:
    return tuple_of(map(integer, values))


def call(function: bytes, *arguments: bytes) -> bytes:
    return function + tuple_of(arguments) + b"R"


def instance(cls: bytes, state: bytes) -> bytes:
    return cls + NEW + state + BUILD


def attributes(*names_and_values: bytes) -> bytes:
    return b"}(%bu" % b"".join(names_and_values)


def remember(number: int) -> bytes:
    return struct.pack("<cI", b"r", number)


def recall(number: int) -> bytes:
    return b"h%c" % number if number < 256 else struct.pack("<cI", b"j", number)
