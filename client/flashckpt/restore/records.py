"""What the caller of a restore asks for, and what it gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flashckpt.restore.match.plan import Plan
from flashckpt.restore.match.warm_start import AS_SAVED, WarmStart
from flashckpt.session.restorable import Candidate


@dataclass(frozen=True)
class Restored:
    """What a restore found.

    `source` is the slowest of "memory", "peer" and "disk" that this rank read from. With `strict=False`,
    `missing` are the keys that only the state has, and `unexpected` those that only the save has.
    `passed_over` has the reason for each newer step that was not restored.
    """

    step: int
    source: str
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    folder: str = field(default="", compare=False)  # below the run's; a MEMORY save's may not exist yet
    passed_over: dict[int, str] = field(default_factory=dict, compare=False)
    skipped: list[str] = field(default_factory=list)  # the live keys that `skip=` has left alone


@dataclass(frozen=True)
class LatestSave:
    """The save that a restore would pick. The fields mean what they do in `Restored`."""

    step: int
    source: str
    folder: str


@dataclass(frozen=True)
class Request:
    """What the caller of a restore asks for."""

    state: Any = None
    template: bool = True  # False: no state is given, and the saved tree is the result
    step: int | None = None
    strict: bool = True
    allow_pickle: bool = False
    union: bool = False  # the saved tree has the keys of all ranks, and not only this rank's
    folder: str | None = None  # only the save of this folder, below the run's
    extend: Callable[[Plan], None] = lambda _: None  # adds reads to the plan that the state does not ask for
    warm_start: WarmStart = AS_SAVED
    takes_parts: bool = False  # a nested dict, like the state itself, may lack some of the saved keys


@dataclass(frozen=True)
class Outcome:
    """A finished restore: the user's result, the save that was read, and the plan that was carried out."""

    restored: Restored
    candidate: Candidate
    plan: Plan
