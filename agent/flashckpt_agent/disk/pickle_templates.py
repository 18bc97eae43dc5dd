"""Pickles one object for each row of a table. A thousand ranks make a million, so it is done in bulk."""

import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from flashckpt_proto.formats import opcodes as op
from flashckpt_proto.formats.index import Table

# The holes of a stencil. Each takes the row's next number: as an integer, or as that of a remembered object.
INTEGER, RECALL = b"<integer>", b"<recall>"
_HOLES = re.compile(b"(%b|%b)" % (INTEGER, RECALL))
_LIMITS = np.array([1 << 8, 1 << 16, 1 << 31])
# The opcode and its width, for numbers below each limit and for the rest.
_FORMS = {
    INTEGER: [(b"K", 1), (b"M", 2), (b"J", 4), (b"\x8a\x08", 8)],
    RECALL: [(b"h", 1), (b"j", 4), (b"j", 4)],
}
_FEW = 4


def fill(stencil: bytes, rows: Table) -> bytes:
    """The numbers are not negative."""
    if len(rows) <= _FEW:
        template, holes = _template(stencil)
        writers = [op.integer if hole == INTEGER else op.recall for hole in holes]
        return b"".join(template % tuple(write(n) for write, n in zip(writers, row)) for row in rows.tolist())
    forms = np.searchsorted(_LIMITS, rows.max(axis=0), "right")
    blank, targets, sources = _compiled(stencil, tuple(forms.tolist()))
    filled = np.tile(blank, (len(rows), 1))
    filled[:, targets] = np.ascontiguousarray(rows, "<i8").view(np.uint8)[:, sources]
    return filled.tobytes()


@lru_cache(maxsize=256)
def _template(stencil: bytes) -> tuple[bytes, list[bytes]]:
    return _HOLES.sub(b"%b", stencil.replace(b"%", b"%%")), _HOLES.findall(stencil)


@lru_cache(maxsize=1024)
def _compiled(stencil: bytes, forms: tuple[int, ...]) -> tuple[NDArray[np.uint8], list[int], list[int]]:
    """One object with zeros for numbers, where their bytes go in it, and where they are in a row."""
    first, *rest = _HOLES.split(stencil)
    blank, targets, sources = bytearray(first), list[int](), list[int]()
    for column, (hole, after, form) in enumerate(zip(rest[::2], rest[1::2], forms, strict=True)):
        opcode, width = _FORMS[hole][form]
        blank += opcode
        targets += range(len(blank), len(blank) + width)
        sources += range(8 * column, 8 * column + width)
        blank += bytes(width) + after
    return np.frombuffer(blank, np.uint8), targets, sources
