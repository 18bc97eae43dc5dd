"""Saves to disk and cold restores, of flashckpt and its peers."""

import mmap
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from suite import names
from suite.contenders import Flashckpt, RawWrite
from suite.processes import Failed
from suite.turns import Entry, Lineup, Settings, peer_entries
from suite.workloads import Workload, digest

_FREE_MEMORY_FACTOR = 3
_MOST_RESTORES = 3  # each needs a new process, and they vary little


class SaveTimes(NamedTuple):
    stall: float
    durable: float


class Trainer:
    """One contender's process."""

    def __init__(self, work: Workload, root: Path, entry: Entry) -> None:
        self._work, self._contender = work, entry.build(work, root)

    def save(self, step: int) -> SaveTimes:
        contender = self._contender
        shutil.rmtree(contender.path(step - 1), ignore_errors=True)
        os.sync()
        self._work.stamp(step)
        if step == 1:
            _touch_free_memory(_FREE_MEMORY_FACTOR * self._work.nbytes)
        started = time.perf_counter()
        contender.save(step)
        stall = time.perf_counter() - started
        contender.finish(step)
        if not contender.syncs:
            _for_each_file(contender.path(step), os.fsync)
        durable = time.perf_counter() - started
        contender.settle()
        _drop_from_page_cache(contender.path(step))
        return SaveTimes(stall, durable)

    def restore(self, step: int, expected_digest: str) -> float:
        self._work.erase()
        _drop_from_page_cache(self._contender.path(step))
        started = time.perf_counter()
        restored = self._contender.restore(step)
        seconds = time.perf_counter() - started
        if digest(restored or self._work.plain()) != expected_digest:
            raise Failed("it restored other bytes than it was given")
        return seconds


def measure(work: Workload, root: Path, settings: Settings) -> dict[str, Any]:
    """Times each contender's first save, its steady saves, and restores of its last save by new processes."""
    entries = [Entry(names.RAW, RawWrite)]
    entries += [Entry(version.name, Flashckpt, version) for version in settings.versions]
    lineup = Lineup(entries + peer_entries(settings), lambda entry, _: Trainer(work, root, entry), root)
    last_step = 1 + settings.rounds
    saves: dict[str, list[SaveTimes]] = defaultdict(list)
    with lineup.running() as jobs:
        for step in range(1, last_step + 1):
            for entry in lineup.remaining():
                with lineup.noting_failure(entry):
                    saves[entry.name] += jobs[entry.name].call("save", step)

    work.stamp(last_step)
    expected = digest(work.plain())
    restores: dict[str, list[float]] = defaultdict(list)
    for turn in range(min(settings.rounds, _MOST_RESTORES)):
        for entry in lineup.remaining():
            # dcp.async_save's files are read as dcp.save's are, so one restore, to check them, is enough.
            if entry.name == names.RAW or (entry.name == names.DCP_ASYNC_SAVE and turn > 0):
                continue
            for segment in Path("/dev/shm").glob(f"{root.name}-*"):  # or DLRover would restore from there
                segment.unlink()
            with lineup.noting_failure(entry), lineup.start(entry) as job:
                restores[entry.name] += job.call("restore", last_step, expected)
    restores.pop(names.DCP_ASYNC_SAVE, None)

    def figures(name: str) -> dict[str, float]:
        first, *steady = saves[name]
        found = {
            "first": first.stall,
            "stall": median(times.stall for times in steady),
            "durable": median(times.durable for times in steady),
        }
        if name in restores:
            found["restore"] = median(restores[name])
        return found

    return lineup.results(figures)


def _touch_free_memory(nbytes: int) -> None:
    """Uses and frees memory, so that a first save gets pages that a virtual machine's host has mapped.

    Any other page costs three times as much, and which kind a contender gets would depend on its turn.
    """
    mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def _drop_from_page_cache(folder: Path) -> None:
    _for_each_file(folder, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def _for_each_file(folder: Path, action: Callable[[int], None]) -> None:
    for path in (*folder.rglob("*"), folder):
        fd = os.open(path, os.O_RDONLY)
        action(fd)
        os.close(fd)
