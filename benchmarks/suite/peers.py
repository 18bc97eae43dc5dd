"""Runs all contenders in turns, so that a slow spell of the machine falls on each of them."""

import importlib.util
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from suite.contenders import CONTENDERS, OURS, RAW
from suite.processes import Failed, Worker
from suite.workloads import Workload, digest

Results = dict[str, dict[str, Any]]
_TIMEOUT = 60


def saves(work: Workload, root: Path, rounds: int) -> Results:
    """The first save, then the steady ones. The last is read back and compared."""
    results, samples = _take_turns(work, root, 1 + rounds)
    for name, found in samples.items():
        with _noting_failure(name, results):
            if name != RAW:
                _restore(name, work, root, 1 + rounds)
            results[name] = {"first": found[0]["stall"]}
            results[name].update(
                {key: statistics.median(each[key] for each in found[1:]) for key in found[0]}
            )
    return results


def restores(work: Workload, root: Path, rounds: int) -> Results:
    """In a new process, from files that are not in the page cache."""
    results, samples = _take_turns(work, root, 1, but=(RAW, "dcp.async_save"))
    times: dict[str, list[float]] = {name: [] for name in samples}
    for _ in range(rounds):
        for name in [name for name in times if name not in results]:
            with _noting_failure(name, results):
                times[name].append(_restore(name, work, root, 1))
    return {name: {"restore": statistics.median(found)} for name, found in times.items() if found} | results


def _take_turns(
    work: Workload, root: Path, last: int, but: tuple[str, ...] = ()
) -> tuple[Results, dict[str, list[dict[str, float]]]]:
    failures: Results = {}
    samples: dict[str, list[dict[str, float]]] = {}
    with ExitStack() as stack:
        stack.callback(_remove_leftovers, root)
        workers = {}
        for name, kind in CONTENDERS.items():
            if importlib.util.find_spec(kind.needs) is None:
                failures[name] = {"error": "not installed"}
            elif name not in but:
                with _noting_failure(name, failures):
                    workers[name] = stack.enter_context(_start(name, work, root))
        for step in range(1, last + 1):
            for name, worker in workers.items():
                if name not in failures:
                    with _noting_failure(name, failures):
                        samples.setdefault(name, []).append(worker("timed_save", step))
    return failures, {name: found for name, found in samples.items() if name not in failures}


def _start(name: str, work: Workload, root: Path) -> Worker:
    kind = CONTENDERS[name]
    return Worker(partial(kind, work, root / kind.__name__), log=root / "log", timeout=_TIMEOUT)


def _restore(name: str, work: Workload, root: Path, step: int) -> float:
    work.stamp(step)
    with _start(name, work, root) as worker:
        seconds, found = worker("timed_restore", step)
    _remove_leftovers(root)
    if found != digest(work.plain()):
        raise Failed("it restored other bytes than it was given")
    return float(seconds)


@contextmanager
def _noting_failure(name: str, results: Results) -> Iterator[None]:
    try:
        yield
    except Failed as error:
        if name == OURS:
            raise
        results[name] = {"error": str(error)}


def _remove_leftovers(root: Path) -> None:
    for segment in Path("/dev/shm").glob(f"{root.name}-*"):  # DLRover's
        segment.unlink()
