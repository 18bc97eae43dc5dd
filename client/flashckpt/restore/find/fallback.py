"""Decides which save a restore tries next, and what error it raises when none is left. It does no I/O.

The newest save comes first, from memory and then from disk. Every rank has the same candidates and hears of
the same failures, so all ranks decide alike.
"""

from typing import NamedTuple

from flashckpt.session.restorable import NOT_OURS, Candidate
from flashckpt_proto.branches import abandoned
from flashckpt_proto.catalog import LostSave
from flashckpt_proto.errors import AbsentError, DamagedError, some_of
from flashckpt_proto.findings import Health
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder


class SaveCopy(NamedTuple):
    """A save as it is in memory, or as it is on disk. One of the two may be damaged and the other sound."""

    candidate: Candidate
    from_memory: bool

    @property
    def key(self) -> tuple[SaveId, int, bool]:
        """The same in every listing. It has the step because other tools' checkpoints all share one id."""
        return self.candidate.id, self.candidate.step, self.from_memory


class FallbackOrder:
    """Hands out the copies of a run's saves, newest first, and remembers why each was passed over."""

    def __init__(self, step: int | None, folder: str | None, check_finite: bool = True) -> None:
        """`step` and `folder` are what the caller has asked for, if anything."""
        self._step, self._folder, self._check_finite = step, folder, check_finite
        self._listed: list[Candidate] = []
        self._candidates: list[Candidate] = []  # those of them that the caller would take
        self._passed_over: dict[tuple[SaveId, int, bool], str] = {}

    def next(self, candidates: list[Candidate]) -> SaveCopy | None:
        """Returns the first copy that has not been passed over. `candidates` are sorted newest first."""
        self._listed = candidates
        if self._step is not None:  # an older save of that step is not what was asked for
            candidates = [candidate for candidate in candidates if candidate.step == self._step][:1]
        self._candidates = candidates
        for candidate in candidates if self._step is not None or self._folder else self._in_order():
            in_memory, on_disk = SaveCopy(candidate, True), SaveCopy(candidate, False)
            if candidate.in_memory and in_memory.key not in self._passed_over:
                return in_memory
            if candidate.problem:
                self.pass_over(on_disk, f"step {candidate.step}: {candidate.problem}")
            elif candidate.folder is not None and on_disk.key not in self._passed_over:
                return on_disk
        for candidate in candidates:
            if candidate.is_rolled_back and self._step is None and not self._folder:
                self.pass_over(
                    SaveCopy(candidate, False),
                    f"step {candidate.step} was abandoned by a rollback, and needs step=",
                )
        return None

    def _in_order(self) -> list[Candidate]:
        """Poisoned saves come last, and on the way past them, those that the run had left behind do too."""
        wanted = [candidate for candidate in self._candidates if not candidate.is_rolled_back]
        if not any(map(self._is_poisoned, wanted)):
            return wanted
        left_behind = abandoned([(save.id, save.step) for save in wanted if not save.is_copied_in])
        return sorted(wanted, key=lambda save: (self._is_poisoned(save), save.id in left_behind))

    def _is_poisoned(self, save: Candidate) -> bool:
        return self._check_finite and save.finding.health == Health.POISONED

    def steps_passed_over(self, chosen: Candidate) -> dict[int, str]:
        """Returns the reason for each step that was passed over on the way to `chosen`."""
        return {
            step: reason
            for (save, step, _), reason in self._passed_over.items()
            if (save, step) != (chosen.id, chosen.step)
        }

    def caution(self, chosen: Candidate) -> str | None:
        """Returns the warning for a save that is restored although it is not finite."""
        if not (self._check_finite and chosen.finding.health):
            return None
        older = self._listed[self._listed.index(chosen) :]
        finite = [save for save in older if not (save.finding.health or save.problem or save.is_rolled_back)]
        finite = [save for save in finite if save.step < chosen.step]
        advice = f" To go back to the last finite save, pass step={finite[0].step}." if finite else ""
        return f"Step {chosen.step} was restored with {chosen.finding.describe()}.{advice}"

    def pass_over(self, copy: SaveCopy, reason: str) -> None:
        self._passed_over[copy.key] = reason.rstrip(".")

    def note_outranked(self, chosen: Candidate, lost: list[LostSave], *, resumes: bool) -> None:
        """Passes over what ranks below the chosen save, and yet may be newer to the user."""
        for newer in self._candidates[: self._candidates.index(chosen)]:
            if self._is_poisoned(newer) and not newer.is_rolled_back:
                self.pass_over(
                    SaveCopy(newer, False), f"step {newer.step}, which has {newer.finding.describe()}"
                )
        for save in lost:
            if save.id > chosen.id or (save.is_foreign and save.step > chosen.step):
                self._passed_over[save.id, save.step, False] = save.reason
        for other in self._candidates[self._candidates.index(chosen) + 1 :]:
            if other.problem and other.id == NOT_OURS and other.step > chosen.step:
                self.pass_over(SaveCopy(other, False), f"step {other.step}: {other.problem}")
            elif other.foreign and not chosen.foreign and other.step > chosen.step:
                reason = f"{other.home}, which another tool wrote. To restore that, pass step={other.step}"
                self.pass_over(SaveCopy(other, False), reason)
            elif (
                other.is_copied_in
                and not chosen.is_copied_in
                and (other.id > chosen.id or (resumes and other.step > chosen.step))
            ):
                reason = f"{other.home}, which another run wrote. To restore that, pass it as folder="
                self.pass_over(SaveCopy(other, False), reason)

    def reasons(self) -> list[str]:
        """Returns what was wrong with the copies that were passed over, each reason once."""
        return list(dict.fromkeys(self._passed_over.values()))

    def raise_unless_fresh(self, run: Folder, candidates: list[Candidate], *, overwritten: bool) -> None:
        """Raises the reason why no save is left, unless the run never had one.

        `overwritten` tells that a read which then failed has already written to the state.
        """
        if reasons := self.reasons():
            caution = " The state may have been partly overwritten." if overwritten else ""
            raise DamagedError(f"Cannot restore from {run.location}: {some_of(reasons, '; ')}.{caution}")
        if self._folder:
            step = "" if self._step is None else f" at step {self._step}"
            raise AbsentError(f"{run.path(self._folder)} has no save{step}, in memory or on disk.")
        if self._step is not None:
            steps = some_of([str(step) for step in sorted({c.step for c in candidates}, reverse=True)])
            raise AbsentError(
                f"{run.location} has no step {self._step}: it was pruned, or never saved. "
                f"Its steps are: {steps or 'none'}."
            )
        if overwritten:
            raise DamagedError(f"{run.location} was emptied while it was read. The state is undefined.")
