"""Pickles one object for each row of a table. A thousand ranks make a million, so it is done in bulk."""

import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from flashckpt_proto.formats import opcodes as op
from flashckpt_proto.formats.index import Table

# The holes of a template. Each takes the row's next number: as an integer, or as that of a remembered object.
INTEGER, RECALL = b"<integer>", b"<recall>"
_HOLES = re.compile(b"(%b|%b)" % (INTEGER, RECALL))
_LIMITS = np.array([1 << 8, 1 << 16, 1 << 31])
# The opcode and its width, for numbers below each limit and for the rest.
_FORMS = {
    INTEGER: [(b"K", 1), (b"M", 2), (b"J", 4), (b"\x8a\x08", 8)],
    RECALL: [(b"h", 1), (b"j", 4), (b"j", 4)],
}
_FEW = 4


def fill(template: bytes, rows: Table) -> bytes:
    """Returns one copy of the template for each row, with that row's numbers in its holes.

    None is negative.
    """
    if len(rows) <= _FEW:
        formatted, holes = _as_format_string(template)
        writers = [op.integer if hole == INTEGER else op.recall for hole in holes]
        return b"".join(
            formatted % tuple(write(n) for write, n in zip(writers, row)) for row in rows.tolist()
        )
    forms = np.searchsorted(_LIMITS, rows.max(axis=0), "right")
    blank, targets, sources = _compiled(template, tuple(forms.tolist()))
    filled = np.tile(blank, (len(rows), 1))
    filled[:, targets] = np.ascontiguousarray(rows, "<i8").view(np.uint8)[:, sources]
    return filled.tobytes()


@lru_cache(maxsize=256)
def _as_format_string(template: bytes) -> tuple[bytes, list[bytes]]:
    return _HOLES.sub(b"%b", template.replace(b"%", b"%%")), _HOLES.findall(template)


@lru_cache(maxsize=1024)
def _compiled(template: bytes, forms: tuple[int, ...]) -> tuple[NDArray[np.uint8], list[int], list[int]]:
    """Returns the template with zeros in its holes, where their bytes are, and where they are in a row."""
    first, *rest = _HOLES.split(template)
    blank, targets, sources = bytearray(first), list[int](), list[int]()
    for column, (hole, after, form) in enumerate(zip(rest[::2], rest[1::2], forms, strict=True)):
        opcode, width = _FORMS[hole][form]
        blank += opcode
        targets += range(len(blank), len(blank) + width)
        sources += range(8 * column, 8 * column + width)
        blank += bytes(width) + after
    return np.frombuffer(blank, np.uint8), targets, sources
