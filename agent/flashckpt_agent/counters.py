"""Counts what the agent has done since it started. `metrics` shows the counts, if it is asked for."""

import bisect
from dataclasses import dataclass, field

SOURCES = ("memory", "peer", "disk")
FAILURES = ("save", "persist", "prune", "trainer")


@dataclass
class Durations:
    """A histogram of durations in seconds, with these upper bounds for its buckets."""

    bounds: tuple[float, ...]
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = [0] * (len(self.bounds) + 1)  # the last is for what exceeds every bound

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, seconds)] += 1
        self.total += seconds


@dataclass
class Counters:
    """All of the agent's counts. The node's lock guards them.

    They are not kept for each run, so that a run's last failure outlives the run.
    """

    stalls: Durations = field(
        default_factory=lambda: Durations((0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60))
    )
    persists: Durations = field(
        default_factory=lambda: Durations((0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600))
    )
    persisted_bytes: int = 0
    restores: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    failures: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAILURES, 0))
