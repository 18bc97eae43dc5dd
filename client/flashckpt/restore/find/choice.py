"""Which save to try next, and what to say when none is left. No I/O.

The newest comes first, from memory and then from disk. Every rank has the same candidates and hears of the
same failures, so all choose alike.
"""

from flashckpt.session.catalog import Candidate
from flashckpt_proto.errors import AbsentError, DamagedError, some_of
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder


class Choice:
    def __init__(self, step: int | None, folder: str | None) -> None:
        """`step` and `folder` are what the caller has asked for, if anything."""
        self._step, self._folder = step, folder
        self._passed: dict[tuple[SaveId, int, bool], str] = {}  # what has been tried, and what was wrong

    def next(self, candidates: list[Candidate]) -> tuple[Candidate, bool] | None:
        """The save, and whether to read it from memory."""
        if self._step is not None:  # an older save of that step is not what was asked for
            candidates = [candidate for candidate in candidates if candidate.step == self._step][:1]
        for candidate in candidates:
            if candidate.in_memory and (candidate.id, candidate.step, True) not in self._passed:
                return candidate, True
            if candidate.problem:
                self.pass_over(candidate, False, candidate.problem)
            elif candidate.folder is not None and (candidate.id, candidate.step, False) not in self._passed:
                return candidate, False
        return None

    def pass_over(self, candidate: Candidate, use_memory: bool, reason: str) -> None:
        self._passed[candidate.id, candidate.step, use_memory] = reason.rstrip(".")

    def reasons(self) -> str:
        """Empty if nothing has been passed over."""
        return some_of(list(dict.fromkeys(self._passed.values())), "; ")

    def give_up(self, run: Folder, candidates: list[Candidate], *, spoiled: bool) -> None:
        """Raises, unless this is a fresh start. `spoiled`: a read that failed has written to the state."""
        if self._passed:
            touched = " The state may have been partly overwritten." * spoiled
            raise DamagedError(f"Cannot restore from {run.location}: {self.reasons()}.{touched}")
        if self._folder:
            step = "" if self._step is None else f" at step {self._step}"
            raise AbsentError(f"{run.path(self._folder)} has no save{step}, in memory or on disk.")
        if self._step is not None:
            steps = some_of([str(step) for step in sorted({c.step for c in candidates}, reverse=True)])
            raise AbsentError(
                f"{run.location} has no step {self._step}: it was pruned, or never saved. "
                f"Its steps are: {steps or 'none'}."
            )
        if spoiled:
            raise DamagedError(f"{run.location} was emptied while it was read. The state is undefined.")
