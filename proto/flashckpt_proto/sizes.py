"""Parses and prints byte counts as people write them."""

import re
from fractions import Fraction

from flashckpt_proto.errors import UsageError

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([kmgt])(i?)(b?)|b|bytes)?")


def parse_size(text: str, setting: str) -> int:
    """Returns a size in bytes. `GB` is decimal; `GiB`, `Gi` and, as in Docker and Slurm, `G` are binary."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if not match:
        raise UsageError(f"{setting}={text!r} is not a size. Write it like 64GiB, 1.5TB, 512M or 1000000.")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    size = int(Fraction(number) * base ** (" kmgt".index(prefix or " ")))
    if size <= 0:
        raise UsageError(f"{setting}={text!r} must be more than zero.")
    return size


def show_size(nbytes: int) -> str:
    power = min(4, max(0, (nbytes.bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"
