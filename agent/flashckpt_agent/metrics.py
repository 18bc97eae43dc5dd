"""Serves Prometheus metrics, which are read from the node at each scrape. Only `--metrics` imports it."""

import itertools
import math
import re
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from flashckpt_agent.counters import Counters, Durations
from flashckpt_agent.node import Node
from flashckpt_agent.run import Run
from flashckpt_proto import goodput
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import journal
from flashckpt_proto.helper_threads import Task
from flashckpt_proto.storage import Folder

_ADDRESS = re.compile(r"(?:(?:\[([^\]]+)\]|([^:/\[\]\s]*)):)?([0-9]{1,5})")
_JOURNAL_SECONDS = 30.0
_RUN_GAUGES = {
    "trainers": "Trainers of the run on this node.",
    "pending_writes": "Saves on their way to disk.",
    "peer_problems": "Reasons why the run's replicas are not up to date.",
    "durable_age_seconds": "Since the newest save on disk was taken; with none, since the run came here.",
}


def _parse_address(text: str) -> tuple[str, int]:
    """Returns a host and a port. A bare port is on loopback, and `:PORT` is on every IPv4 address."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise UsageError(
            f"--metrics takes PORT or HOST:PORT, like 9464, 0.0.0.0:9464 or [::]:9464, not {text!r}."
        )
    host = match[1] or match[2]
    return "127.0.0.1" if host is None else host or "0.0.0.0", int(match[3])


def serve(node: Node, address: str) -> None:
    """Starts the HTTP server on a background thread."""
    host, port = _parse_address(address)
    registry = CollectorRegistry()
    registry.register(_NodeCollector(node))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot serve metrics on port {port} of {host}: {error}") from error


class _NodeCollector(Collector):
    """Reads the node's figures whenever Prometheus asks."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._goodput: dict[str, float | None] = {}  # by the run's folder
        self._reading: Task[None] | None = None
        self._read_at = -math.inf

    def collect(self) -> list[Metric]:
        budget = self._node.store.budget
        memory = [
            GaugeMetricFamily("flashckpt_memory_used_bytes", "Shared memory in slots.", budget.used),
            GaugeMetricFamily(
                "flashckpt_memory_budget_bytes", "What the tightest limit allows.", budget.total()
            ),
        ]
        with self._node.lock:
            runs = list(self._node.runs.values())
            figures = [*memory, *_counts(self._node.counters), *_runs(runs)]
            folders = [run.persister.folder for run in runs if any(not t.rank for t in run.trainers.values())]
        return [*figures, self._goodput_of(folders)]

    def _goodput_of(self, runs: list[Folder]) -> Metric:
        """Reads the journals in the background, so that a share which hangs cannot hold a scrape up."""

        def read() -> None:
            self._goodput = {run.location: goodput.account(journal.read(run)).goodput for run in runs}

        is_stale = time.monotonic() > self._read_at + _JOURNAL_SECONDS
        if (is_stale or not all(self._goodput.get(run.location) for run in runs)) and (
            self._reading is None or self._reading.ended.is_set
        ):
            self._read_at, self._reading = time.monotonic(), Task(read).start()
            self._reading.ended.wait(1)
        family = GaugeMetricFamily(
            "flashckpt_goodput_ratio", "The share of the run's time that trained.", labels=["run"]
        )
        for location in {run.location for run in runs}:
            if (ratio := self._goodput.get(location)) is not None:
                family.add_metric([location], ratio)
        return family


def _counts(counters: Counters) -> Iterator[Metric]:
    """Yields the metrics that count events since the agent started."""
    yield _histogram("stall", "A rank's time in save_checkpoint, up to its seal.", counters.stalls)
    yield _histogram("persist", "From the start of a save's write to its commit.", counters.persists)
    yield CounterMetricFamily(
        "flashckpt_persisted_bytes", "Data written to storage.", counters.persisted_bytes
    )
    for name, label, meaning, counts in (
        (
            "restores",
            "source",
            "Restores by one rank, by the slowest source that it used.",
            counters.restores,
        ),
        ("failures", "kind", "Failures, by what failed.", counters.failures),
    ):
        family = CounterMetricFamily(f"flashckpt_{name}", meaning, labels=[label])
        for value, count in counts.items():
            family.add_metric([value], count)
        yield family


def _histogram(name: str, meaning: str, durations: Durations) -> Metric:
    bounds = [*(str(float(bound)) for bound in durations.bounds), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(durations.counts)))
    return HistogramMetricFamily(f"flashckpt_{name}_seconds", meaning, buckets, durations.total)


def _runs(runs: list[Run]) -> Iterator[Metric]:
    """Yields the gauges that have one series for each run."""
    # A folder that was deleted and made again is two runs for a while, and a series may appear only once.
    figures = {
        run.policy.directory: _figures(run)
        for run in sorted(runs, key=lambda run: (bool(run.trainers), run.known_since))
        if run.trainers or run.ledger.slots
    }
    for name, meaning in _RUN_GAUGES.items():
        family = GaugeMetricFamily(f"flashckpt_{name}", meaning, labels=["run"])
        for directory, values in figures.items():
            family.add_metric([directory], values[name])
        yield family


def _figures(run: Run) -> dict[str, float]:
    status, durable = run.status(), run.durable
    return {
        "trainers": status.trainers,
        "pending_writes": len(status.pending_steps),
        "peer_problems": len(status.peer_problems),
        "durable_age_seconds": max(0.0, time.time() - (durable.time if durable else run.known_since)),
    }
