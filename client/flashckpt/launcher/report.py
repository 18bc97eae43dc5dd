"""The launcher's own lines on stderr, among them the one that sums up a restart."""

import contextlib
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from flashckpt.liveness import Resume

_FASTEST_FIRST = ("memory", "peer", "disk")
_WAIT_FOR_OTHER_RANKS = 2.0  # the script may restore on one rank only
_WAIT_FOR_A_RESTORE = 60.0  # or on none


def say(text: str) -> None:
    # A path or a script's exception may hold a terminal's escape codes.
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    with contextlib.suppress(OSError):  # a terminal that hung up must not stop the wait for the disk
        sys.stderr.write(f"flashckpt: {text}\n")
        sys.stderr.flush()


@dataclass(frozen=True)
class Restart:
    """One restart, from its cause until the new workers have resumed."""

    number: int
    cause: str
    last_progress: float
    started: float
    expects_restore: bool

    def is_over(self, resumes: Sequence[Resume | None]) -> bool:
        """Returns whether the new workers have said all that they are going to."""
        times = [resume.time for resume in resumes if resume]
        if times:
            return len(times) == len(resumes) or time.monotonic() > min(times) + _WAIT_FOR_OTHER_RANKS
        return not self.expects_restore and time.monotonic() > self.started + _WAIT_FOR_A_RESTORE

    def line(self, resumes: Sequence[Resume | None]) -> str:
        reported = [resume for resume in resumes if resume]
        if found := [resume for resume in reported if resume.step]:
            slowest = max(found, key=lambda resume: _FASTEST_FIRST.index(resume.source))
            outcome = f"resumed step {slowest.step} from {slowest.source}"
        else:
            outcome = "nothing was saved, so training began afresh" if reported else "no restore was reported"
        back = max((resume.time for resume in reported), default=self.started)
        return f"restart {self.number}: {self.cause}; {outcome}; {back - self.last_progress:.1f} s lost"
