"""Identifies runs and saves, and tells whether the ranks' seals belong to one save."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import xxhash

from flashckpt_proto.rpc import agent_pb2 as pb

SAME_SAVES = (
    "Every rank of the group must make the same calls in the same order; for a run of one rank alone, "
    "pass process_group=flashckpt.LOCAL."
)
UNSHARE = 'If they are meant to differ, pass replicated="none".'
_CALL = "call"


class SaveId(NamedTuple):
    """Orders the saves of a run: the newest has the highest id, whatever its step."""

    attempt: int
    sequence: int

    @classmethod
    def of(cls, message: pb.Seal | pb.SaveId) -> "SaveId":
        return cls(message.attempt, message.sequence)

    def message(self) -> pb.SaveId:
        return pb.SaveId(attempt=self.attempt, sequence=self.sequence)

    def __str__(self) -> str:
        return f"{self.attempt}-{self.sequence}"


NO_SAVE = SaveId(0, 0)  # below every save's id


def run_key(run: pb.Run) -> str:
    """Returns a run's key. It covers the path and the id stored there, so a copy is another run."""
    return xxhash.xxh3_128_hexdigest(os.fsencode(f"{run.id}\0{run.directory}"))[:24]


def compared_fields(seal: pb.Seal) -> dict[str, str]:
    """Returns the fields of a seal on which all ranks that have them must agree."""
    folder = f" as {seal.folder!r}" if seal.folder else ""
    return {_CALL: f"step {seal.step} to {pb.Storage.Name(seal.storage)}{folder}", **seal.samples}


def contradiction(topic: str, one: str, other: str) -> str:
    """Returns the message for two ranks that differ in one of the compared fields."""
    if topic == _CALL:
        return f"One rank saved {one} where another saved {other}. {SAME_SAVES}"
    return (
        f"Tensors that should be equal on {topic} differ, so the save was dropped. Replicas drift apart if a "
        f"parameter is added or changed after DDP has wrapped the model. {UNSHARE}"
    )


def find_conflict(statements: Iterable[Mapping[str, str]]) -> str | None:
    """Returns why these ranks' compared fields are not those of one save, or None if they are."""
    agreed: dict[str, str] = {}
    for statement in statements:
        for topic, value in sorted(statement.items()):
            if agreed.setdefault(topic, value) != value:
                return contradiction(topic, agreed[topic], value)
    return None
