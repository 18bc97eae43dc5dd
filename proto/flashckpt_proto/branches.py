"""Tells which saves a run has left behind by going back, and which the user has pinned or removed."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from flashckpt_proto.saves import NO_SAVE, SaveId


class Marks(NamedTuple):
    """What `pin`, `rm` and `rollback` have recorded in a run's folder."""

    pinned: frozenset[int] = frozenset()  # steps
    removed: Mapping[int, SaveId] = MappingProxyType({})  # by step: the newest of its saves that is removed
    # Oldest first: the attempt that each has claimed, so that later jobs have higher ones, and its target.
    rollbacks: tuple[tuple[int, SaveId], ...] = ()

    @property
    def rollback_target(self) -> SaveId | None:
        return self.rollbacks[-1][1] if self.rollbacks else None

    def is_removed(self, save: SaveId, step: int) -> bool:
        return NO_SAVE < save <= self.removed.get(step, NO_SAVE)

    def is_rolled_back(self, save: SaveId) -> bool:
        """A rollback is undone by a later one whose target was saved before it."""
        later_target = None
        for attempt, target in reversed(self.rollbacks):
            if later_target is None or later_target.attempt > attempt:
                if target < save < SaveId(attempt, 0):
                    return True
                later_target = target
        return False


NO_MARKS = Marks()


def abandoned(newest_first: Sequence[tuple[SaveId, int]], marks: Marks = NO_MARKS) -> set[SaveId]:
    """Returns the saves that a rollback, or a later save of a lower step, has left behind."""
    found, lowest = set(), math.inf
    for save, step in newest_first:
        if marks.is_rolled_back(save) or step > lowest:
            found.add(save)
        else:
            lowest = step
    return found
