"""Decides which of a run's committed saves go. It does no I/O: `pruning.py` removes what this says.

A new reason to keep a save is a field of `RetentionPolicy` and one more set in `plan_retention`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from flashckpt_proto.branches import NO_MARKS, Marks, abandoned
from flashckpt_proto.findings import Health
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.rpc import agent_pb2 as pb


class RetentionPolicy(NamedTuple):
    """The Checkpointer's arguments of the same names. 0 stands for None."""

    keep_last: int = 0
    keep_every: int = 0
    keep_best: int = 0
    best_metric: str = ""
    best_is_highest: bool = False
    is_exact: bool = False  # `keep_last` is a framework's limit, so a rescue goes once a newer save is there
    best_step: int | None = None  # a framework's best save, which counts against `keep_last` as its own would

    @classmethod
    def of(cls, run: pb.Run, newest: pb.Seal) -> "RetentionPolicy":
        best_step = newest.best_step if newest.HasField("best_step") else None
        return cls(
            run.keep_last,
            run.keep_every,
            run.keep_best,
            run.best_metric,
            run.best_is_highest,
            newest.prunes_whole_folders,
            best_step,
        )


class RetentionPlan(NamedTuple):
    """What becomes of the saves. One that is in neither list stays for now. Both are oldest first."""

    expired: list[Manifest]
    # No later save can make these expire, and they decide no other's fate. So a caller may leave them out
    # for as long as the policy stays the same.
    permanent: list[Manifest]


def plan_retention(
    saves: Iterable[Manifest], policy: RetentionPolicy, marks: Marks = NO_MARKS
) -> RetentionPlan:
    """Returns the saves that `policy` no longer keeps, and those that it keeps for good.

    Saves are ordered by id and not by step, so that those after a rollback are the newer ones, and abandoned
    saves go first. A rescued save does not count towards `keep_last`, or a job that keeps crashing would push
    out the ones it asked for. Nor does a pinned one.
    """
    oldest_first = sorted(saves, key=lambda save: save.id)
    present = [save for save in oldest_first if not marks.is_removed(save.id, save.step)]
    left_behind = abandoned([(save.id, save.step) for save in reversed(present)], marks)
    least_wanted_first = sorted(present, key=lambda save: save.id not in left_behind)
    pinned = {save for save in present if save.step in marks.pinned}
    requested = [save for save in least_wanted_first if not save.rescued and save not in pinned]
    rescued = [save for save in present if save.rescued]

    recent = set(requested[-max(policy.keep_last, 1) :])
    if chosen := {save for save in present if save.step == policy.best_step} - recent:
        recent = chosen.union(requested[-max(policy.keep_last - 1, 1) :])
    newest_rescue = {save for save in rescued[-1:] if not policy.is_exact or save is present[-1]}
    older = set(requested) - recent
    permanent = [save for save in present if save in older and _never_expires(save, policy)]
    ways_back = set()
    for health in (Health.FINITE, Health.SUSPECT):
        ways_back.update([save for save in least_wanted_first if save.finding.health <= health][-1:])

    best = _best(present, policy)
    kept = recent | newest_rescue | set(permanent) | pinned | ways_back | best
    if any(marks.is_rolled_back(save.id) for save in recent | newest_rescue):
        kept.update(save for save in present if save.id == marks.rollback_target)
    return RetentionPlan(
        [save for save in oldest_first if save not in kept], [save for save in permanent if save not in best]
    )


def _best(oldest_first: list[Manifest], policy: RetentionPolicy) -> set[Manifest]:
    """Of saves with equal metrics, the older stays. A poisoned one is never among the best."""
    scores = {
        save: -score if policy.best_is_highest else score
        for save in (oldest_first if policy.keep_best else ())
        if (score := dict(save.metrics).get(policy.best_metric)) is not None
        and save.finding.health < Health.POISONED
    }
    return set(sorted(scores, key=scores.__getitem__)[: policy.keep_best])


def _never_expires(save: Manifest, policy: RetentionPolicy) -> bool:
    return not policy.keep_last or (policy.keep_every > 0 and save.step % policy.keep_every == 0)
