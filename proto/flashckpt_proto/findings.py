"""What a scan for NaNs and infinities has found in one rank's part of a save, or in all parts."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

from flashckpt_proto.rpc import agent_pb2 as pb

MAX_TOLERATED = 2048  # so that a slot's header and a manifest can hold them
MAX_KEY_LENGTH = 200


class Health(enum.IntEnum):
    """Whether a save has a NaN or an infinity in a tensor that had none before."""

    FINITE = 0
    SUSPECT = 1  # it has, and that tensor is not known to be a parameter or optimizer state
    POISONED = 2


class Finding(NamedTuple):
    """The default is that of a save which was not scanned. It travels and is stored as a JSON list."""

    health: int = Health.FINITE
    key: str = ""  # of one such tensor
    # The baseline for the next save: hashes of the keys that may hold such values. None if there is none.
    tolerated: tuple[int, ...] | None = None

    @classmethod
    def of(cls, message: pb.Finding) -> "Finding":
        return cls(message.health, message.key, tuple(message.tolerated) if message.has_baseline else None)

    @classmethod
    def from_json(cls, fields: Any) -> "Finding":
        """Raises ValueError or TypeError if `fields` are malformed."""
        health, key, tolerated = fields
        if tolerated is not None and not all(type(each) is int and 0 <= each < 1 << 32 for each in tolerated):
            raise ValueError("its baseline is malformed")
        return cls(Health(health), str.__str__(key), None if tolerated is None else tuple(tolerated))

    def message(self) -> pb.Finding:
        has_baseline = self.tolerated is not None
        return pb.Finding(
            health=self.health, key=self.key, has_baseline=has_baseline, tolerated=self.tolerated
        )

    def describe(self) -> str:
        return f"a NaN or an infinity in {self.key or 'a tensor'}"


UNSCANNED = Finding()
CLEAN = Finding(tolerated=())


def baseline_of(hashes: Iterable[int]) -> tuple[int, ...] | None:
    distinct = sorted(set(hashes))
    return tuple(distinct) if len(distinct) <= MAX_TOLERATED else None


def merge(findings: Iterable[Finding]) -> Finding:
    """Returns the finding of several parts together: the worst health, and all that any part tolerates."""
    parts = list(findings) or [UNSCANNED]
    worst = max(parts, key=lambda part: (part.health, bool(part.key)))
    if any(part.tolerated is None for part in parts):
        return worst._replace(tolerated=None)
    return worst._replace(tolerated=baseline_of(each for part in parts for each in part.tolerated or ()))
