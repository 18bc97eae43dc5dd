"""Works out from a run's journal where its time went. It does no I/O."""

from dataclasses import dataclass, field
from typing import NamedTuple

from flashckpt_proto.formats.journal import Stretch

TRAINING, STALLS, DETECTION, RESTART, RESTORE, REPEATED = KINDS = (
    "training",
    "stalls",
    "detection",
    "restart",
    "restore",
    "repeated_steps",
)


class Span(NamedTuple):
    """A part of the timeline. One of training has its stalls in it."""

    kind: str
    start: float
    end: float


@dataclass
class Incident:
    """One time that the job stopped and went on from a save."""

    time: float
    cause: str
    reached_step: int
    resumed_step: int
    source: str
    lost: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS[2:], 0.0))  # seconds


@dataclass
class Report:
    """The account of a run's time. The time between a finished job and the next one is in none of it."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    incidents: list[Incident] = field(default_factory=list)
    timeline: list[Span] = field(default_factory=list)

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def goodput(self) -> float | None:
        """The share of the time that went into steps which were kept."""
        return self.seconds[TRAINING] / self.total if self.total else None


def account(journal: list[Stretch]) -> Report:
    report, stretches = Report(), [*map(_extended, journal, journal[1:]), *journal[-1:]]
    incidents = [None, *map(_incident, stretches, stretches[1:])]
    report.incidents = [incident for incident in incidents if incident]
    went_back_to: tuple[int, Incident | None] | None = None  # the lowest step of the later restores
    for number, stretch in reversed(list(enumerate(stretches))):
        steps, length = stretch.last_step - stretch.first_step, max(stretch.last_saved - stretch.began, 0)
        repeated = (
            min(max(stretch.last_step - went_back_to[0], 0) / steps, 1) if went_back_to and steps > 0 else 0
        )
        working = max(length - stretch.stall, 0)
        kept_until = stretch.began + length * (1 - repeated)
        before = _gap(stretches[number - 1] if number else None, stretch)
        trained = [
            Span(TRAINING, stretch.began, kept_until),
            Span(REPEATED, kept_until, stretch.began + length),
        ]
        report.timeline += [span for span in (*before, *trained) if span.end > span.start]
        report.seconds[TRAINING] += working * (1 - repeated)
        report.seconds[REPEATED] += working * repeated
        report.seconds[STALLS] += length - working
        if went_back_to and went_back_to[1]:
            went_back_to[1].lost[REPEATED] += working * repeated
        for span in before:
            report.seconds[span.kind] += span.end - span.start
            if incident := incidents[number]:
                incident.lost[span.kind] = span.end - span.start
        if went_back_to is None or stretch.first_step <= went_back_to[0]:
            went_back_to = stretch.first_step, incidents[number]
    report.timeline.sort(key=lambda span: span.start)
    return report


def _extended(stretch: Stretch, following: Stretch) -> Stretch:
    """Adds the steps that a killed job made after its last entry, as far as the next one has found them."""
    reached = max(following.first_step, following.newest_step)
    steps, more = stretch.last_step - stretch.first_step, reached - stretch.last_step
    length = stretch.last_saved - stretch.began
    if min(steps, more, length) <= 0:
        return stretch
    room = max((following.noticed or following.restore_began) - stretch.last_saved, 0)
    added = min(more * length / steps, room)
    return stretch._replace(
        last_step=reached,
        last_saved=stretch.last_saved + added,
        stall=stretch.stall * (1 + added / length),
    )


def _gap(before: Stretch | None, stretch: Stretch) -> list[Span]:
    """Returns the spans up to a stretch's start. None is negative, though the nodes' clocks may differ."""
    restore = Span(RESTORE, min(stretch.restore_began, stretch.began), stretch.began)
    if before is None or (before.is_finished and not stretch.cause):
        return [restore]
    stopped = min(before.last_saved, restore.start)
    noticed = restore.start if before.attempt == stretch.attempt else stretch.noticed
    noticed = min(max(noticed, stopped), restore.start)
    return [Span(DETECTION, stopped, noticed), Span(RESTART, noticed, restore.start), restore]


def _incident(before: Stretch, stretch: Stretch) -> Incident | None:
    if before.is_finished and not stretch.cause and stretch.first_step >= before.last_step:
        return None
    went_back = before.attempt == stretch.attempt or before.is_finished
    cause = stretch.cause or ("the run went back" if went_back else "the job ended and was started again")
    if stretch.passed_over:
        cause += f"; passed over {stretch.passed_over}"
    return Incident(before.last_saved, cause, before.last_step, stretch.first_step, stretch.source)
