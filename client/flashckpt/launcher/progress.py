"""Counts the starts in a row after which the job was no further than before."""

from collections.abc import Sequence

from flashckpt.liveness import Resume


class Progress:
    """A start shows its progress in the step that the next one resumes. One that never restores has none."""

    def __init__(self) -> None:
        self.fruitless = 0
        self._step: int | None = None  # that the last start resumed, until it has been judged; -1 if fresh
        self._has_resumed = self._counts = False

    def note_resumes(self, resumes: Sequence[Resume | None]) -> bool:
        """Returns True, once for each start, if it resumed no later step than the start before."""
        reported = [int(resume.step or -1) for resume in resumes if resume]
        if self._has_resumed or not reported:
            return False
        before, self._step, self._has_resumed = self._step, max(reported), True
        if before is not None and self._step > before:
            self.fruitless = 0
        elif before is not None and self._counts:
            self.fruitless += 1
            return True
        return False

    def note_restart(self, *, is_failure: bool) -> bool:
        """Returns True if the start that has just failed never got as far as a restore."""
        never_resumed = is_failure and not self._has_resumed
        self.fruitless += never_resumed
        self._has_resumed, self._counts = False, is_failure and not never_resumed
        return never_resumed
