"""Lets contenders take turns, so that a slow spell of the machine falls on each of them."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from suite import names
from suite.contenders import PEERS, Contender
from suite.processes import Failed, Job
from suite.versions import Version
from suite.workloads import Workload

_TIMEOUT = 60  # seconds for any one call


@dataclass(frozen=True)
class Settings:
    """What the command line has asked for."""

    rounds: int
    scale: float
    versions: tuple[Version, ...]  # of flashckpt
    with_peers: bool


@dataclass(frozen=True)
class Entry:
    """A contender before it has started: its name in the results, its class, and for flashckpt its source."""

    name: str
    kind: type[Contender]
    version: Version | None = None

    def build(self, work: Workload, root: Path, *, to_memory: bool = False) -> Contender:
        """Starts the contender in this process."""
        if self.version:
            self.version.activate(root)
        return self.kind(work, root / self.name.replace(", ", "-"), to_memory=to_memory)


def peer_entries(settings: Settings) -> list[Entry]:
    return [Entry(name, kind) for name, kind in PEERS.items()] if settings.with_peers else []


class Lineup:
    """The contenders of one measurement. One that fails drops out with its error, and the others go on.

    `make(entry, rank)` runs in each rank's process, and builds the object that answers the calls.
    """

    def __init__(
        self, entries: list[Entry], make: Callable[[Entry, int], Any], root: Path, ranks: int = 1
    ) -> None:
        self._entries, self._make, self._root, self._ranks = entries, make, root, ranks
        missing = [entry for entry in entries if importlib.util.find_spec(entry.kind.package) is None]
        self.errors = {entry.name: names.NOT_INSTALLED for entry in missing}

    def remaining(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.name not in self.errors]

    def start(self, entry: Entry) -> Job:
        return Job(partial(self._make, entry), self._ranks, log=self._log(entry), timeout=_TIMEOUT)

    @contextmanager
    def running(self) -> Iterator[dict[str, Job]]:
        """Starts all contenders, yields their jobs by name, and ends them."""
        with ExitStack() as stack:
            jobs = {}
            for entry in self.remaining():
                with self.noting_failure(entry):
                    jobs[entry.name] = stack.enter_context(self.start(entry))
            yield jobs

    @contextmanager
    def noting_failure(self, entry: Entry) -> Iterator[None]:
        """Drops a peer that fails. A failure of this working tree's flashckpt ends the measurement."""
        try:
            yield
        except Failed as error:
            print(f"{entry.name} failed: {error}", file=sys.stderr)
            if entry.version and entry.version.name == names.OURS:
                print(self._log(entry).read_text()[-4000:], file=sys.stderr)
                raise
            self.errors[entry.name] = str(error)

    def results(self, figures: Callable[[str], dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Returns, by name, each contender's `figures(name)` or its error."""
        return {
            name: {"error": self.errors[name]} if name in self.errors else figures(name)
            for name in (entry.name for entry in self._entries)
        }

    def _log(self, entry: Entry) -> Path:
        return self._root / f"{entry.name}.log"
