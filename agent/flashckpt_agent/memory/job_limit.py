"""Holds each job to its own FLASHCKPT_MEMORY_LIMIT, since the jobs of a node share one agent."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from flashckpt_agent.memory.budget import Room
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.sizes import show_size

if TYPE_CHECKING:
    from flashckpt_agent.memory.slots import Slots


def job_room(own: "Slots", runs: "Iterable[Slots]", default_limit: int | None) -> Room | None:
    """Returns what the limit of a run's job leaves free, or None if it has none.

    It counts the runs of that job, and the dead ones that had the same limit. An older trainer names no
    limit, and gets the one that the agent was started with.
    """

    def limit_of(slots: "Slots") -> int | None:
        terms = _terms(slots)
        return terms.memory_limit if terms.HasField("memory_limit") else default_limit

    def counts(other: "Slots") -> bool:
        is_same_job = _terms(own).job and _terms(other).job == _terms(own).job
        return bool(other is own or is_same_job or (not other.ledger.trainers and limit_of(other) == limit))

    if not (limit := limit_of(own)):
        return None
    used = sum(slots.nbytes for slots in runs if counts(slots))
    return Room(limit - used, f"the job's limit of {show_size(limit)}", "Raise FLASHCKPT_MEMORY_LIMIT.")


def _terms(slots: "Slots") -> pb.Run:
    newest = max(slots.ledger.trainers.values(), key=lambda trainer: trainer.attempt, default=None)
    return newest.run if newest else slots.ledger.policy
