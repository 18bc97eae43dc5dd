"""The result of one of the doctor's checks."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """What one check found.

    Saves fail with a problem, are at risk or slow with a warning, and could be better with a note.
    """

    state: Literal["ok", "note", "warning", "problem"]
    detail: str
    fix: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # bytes, and bytes per second
