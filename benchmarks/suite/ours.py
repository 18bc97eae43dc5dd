"""The figures that concern flashckpt alone. Each is taken in turns with its yardstick.

flashckpt is imported inside the functions, in the process that has chosen its version.
"""

import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from suite import workloads
from suite.contenders import BareCopy
from suite.processes import (
    Failed,
    Worker,
    agent_pid,
    memory,
    private_node,
    run_in_child,
    timed,
    wait_until_idle,
)
from suite.turns import Settings
from suite.versions import CURRENT, Version
from suite.workloads import Workload, digest

if TYPE_CHECKING:
    from flashckpt import Checkpointer

Figures = dict[str, Any]
_QUICK_TURNS = 4  # of a quick measurement, for each round


class Timing(NamedTuple):
    """The seconds of an operation, and of the bare copy that was taken just before it."""

    seconds: float
    bare: float


def settle(ckpt: "Checkpointer") -> None:
    """Waits until the agent has taken its checksums, as it would have during a training step."""
    ckpt.wait()
    pid = agent_pid()
    assert pid
    wait_until_idle(pid)


def in_memory(work: Workload, root: Path, settings: Settings) -> Figures:
    """Returns, for each version, the stalls of MEMORY saves and the time of a restore by a new process."""
    turns = _QUICK_TURNS * settings.rounds
    with private_node(root) as node:
        figures = _stalls(work, node, settings.versions, turns, overlap=False)
        work.stamp(turns)
        expected, restores = digest(work.plain()), defaultdict(list)
        for _ in range(settings.rounds):
            for version in settings.versions:
                restores[version.name].append(run_in_child(partial(_restore, work, node, version, expected)))
    for name, timings in restores.items():
        figures[name]["restore"] = {
            "bare": median(timing.bare for timing in timings),
            "seconds": median(timing.seconds for timing in timings),
        }
    if "optimizer" in work.state:  # overlap defers only what an optimizer owns
        with private_node(root) as node:
            for name, found in _stalls(work, node, settings.versions, turns // 2, overlap=True).items():
                figures[name]["overlap"] = found
    with private_node(root) as node:
        figures[CURRENT.name] |= run_in_child(partial(_footprint, work, node))
    return figures


class _MemorySaver:
    """One version's process. It calls `prepare` before its first save."""

    def __init__(self, work: Workload, root: Path, version: Version, overlap: bool) -> None:
        version.activate(root)
        from flashckpt import MEMORY, Checkpointer

        self._work, self._bare = work, BareCopy(work, root)
        self._ckpt = Checkpointer(root / version.name, overlap=overlap, rescue=False)
        self._save = partial(self._ckpt.save_checkpoint, state=work.state, storage=MEMORY)
        self._ckpt.prepare(work.state)
        settle(self._ckpt)

    def save(self, step: int) -> Timing:
        self._work.stamp(step)
        bare = timed(self._bare.save)
        stall = timed(partial(self._save, step))
        settle(self._ckpt)
        return Timing(stall, bare)

    def check_last_save(self) -> None:
        _timed_restore(self._ckpt, self._work, digest(self._work.plain()))


def _stalls(
    work: Workload, root: Path, versions: tuple[Version, ...], turns: int, *, overlap: bool
) -> Figures:
    """Times steps 0 to `turns` of each version. The last save stays in the agent's memory."""
    timings = defaultdict(list)
    with ExitStack() as stack:
        workers = {}
        for version in versions:
            worker = stack.enter_context(Worker(partial(_MemorySaver, work, root, version, overlap)))
            worker.receive()
            workers[version.name] = worker
        for step in range(turns + 1):
            for name, worker in workers.items():
                worker.send("save", step)
                timings[name].append(worker.receive())
        if overlap:  # the caller restores the blocking saves, in new processes
            for worker in workers.values():
                worker.send("check_last_save")
                worker.receive()
    return {
        name: {
            "bare": median(timing.bare for timing in steady),
            "first": first.seconds,
            "stall": median(timing.seconds for timing in steady),
        }
        for name, (first, *steady) in timings.items()
    }


def _restore(work: Workload, root: Path, version: Version, expected: str) -> Timing:
    version.activate(root)
    from flashckpt import Checkpointer

    copy = BareCopy(work, root)
    bare = median(timed(copy.save) for _ in range(3))
    return Timing(_timed_restore(Checkpointer(root / version.name, rescue=False), work, expected), bare)


def _timed_restore(ckpt: "Checkpointer", work: Workload, expected: str) -> float:
    work.erase()
    started = time.perf_counter()
    restored = ckpt.restore(work.state)
    seconds = time.perf_counter() - started
    if not restored or restored.source != "memory" or digest(work.plain()) != expected:
        raise Failed(f"flashckpt restored other bytes than it was given: {restored}")
    return seconds


def _footprint(work: Workload, root: Path) -> Figures:
    """Returns the most private memory that saves and a restore add to the trainer, and the agent's then."""
    CURRENT.activate(root)
    from flashckpt import DISK, MEMORY, Checkpointer

    private_bytes = partial(memory, os.getpid(), "RssAnon")
    samples, ended = [private_bytes()], threading.Event()

    def watch() -> None:
        while not ended.wait(0.002):
            samples.append(private_bytes())

    threading.Thread(target=watch).start()
    with Checkpointer(root / "run", overlap="optimizer" in work.state, rescue=False) as ckpt:
        for step, storage in enumerate([MEMORY, DISK, MEMORY, MEMORY]):
            ckpt.save_checkpoint(step, work.state, storage).wait()
        ckpt.restore(work.state)
        agent_bytes = memory(agent_pid() or 0, "RssAnon", "RssFile")
    ended.set()
    return {"trainer_bytes": max(samples) - samples[0], "agent_bytes": agent_bytes}


def training_loop(work: Workload, root: Path, rounds: int, seconds: float) -> Figures:
    """Times real steps of about `seconds` on one core: after no save, an overlapped one or a blocking one."""
    CURRENT.activate(root)
    from flashckpt import MEMORY, Checkpointer

    model, optimizer = work.state["model"], work.state["optimizer"]
    tokens = torch.randint(model.words.num_embeddings, (1, 32))

    def train(ckpt: Checkpointer | None, step: int) -> None:
        if ckpt:
            ckpt.save_checkpoint(step, work.state, MEMORY)
        optimizer.zero_grad(set_to_none=False)
        model(tokens).backward()
        optimizer.step()

    train(None, 0)
    while timed(partial(train, None, 0)) < 0.95 * seconds and tokens.numel() < 1000:
        tokens = torch.randint(model.words.num_embeddings, (1, tokens.numel() + 8))
    checkpointers = {
        "none": None,
        "overlap": Checkpointer(root / "overlap", overlap=True, rescue=False),
        "blocking": Checkpointer(root / "blocking", rescue=False),
    }
    for ckpt in filter(None, checkpointers.values()):
        ckpt.prepare(work.state)
        ckpt.wait()
    times = defaultdict(list)
    for step in range(3 * rounds):
        for name, ckpt in checkpointers.items():
            times[name].append(timed(partial(train, ckpt, step)))
            if ckpt:
                settle(ckpt)  # what a step has not hidden must not slow the yardstick
    ratios = {name: median(a / b for a, b in zip(found, times["none"])) for name, found in times.items()}
    return {"step": median(times["none"]), "overlap": ratios["overlap"], "blocking": ratios["blocking"]}


def growth(small: Callable[[], Workload], large: Callable[[], Workload], root: Path, rounds: int) -> Figures:
    """Times a small state and one ten times as large, each in a process and with an agent of its own."""
    figures = {}
    for name, build in (("small", small), ("large", large)):
        with private_node(root) as node:
            figures[name] = run_in_child(partial(_save_and_restore_times, build, node, rounds))
    return figures


def tenfold(what: str, root: Path, settings: Settings) -> Figures:
    """Measures the growth with ten times the "bytes" or the "tensors"."""
    if what == "bytes":
        nbytes = round(2e6 * settings.scale)
        small, large = partial(workloads.flat, 150, nbytes), partial(workloads.flat, 150, 10 * nbytes)
    else:
        count = round(1e4 * settings.scale)
        small, large = partial(workloads.flat, count, 16 << 10), partial(workloads.flat, 10 * count, 16 << 10)
    return growth(small, large, root, min(settings.rounds, 3))


def _save_and_restore_times(build: Callable[[], Workload], root: Path, rounds: int) -> Figures:
    CURRENT.activate(root)
    from flashckpt import DISK, MEMORY, Checkpointer

    work, ckpt = build(), Checkpointer(root / "run", rescue=False)
    ckpt.prepare(work.state)
    stalls, durables = [], []
    for step in range(2 + rounds):
        settle(ckpt)
        stalls.append(timed(partial(ckpt.save_checkpoint, step, work.state, MEMORY)))
    for step in range(rounds):
        settle(ckpt)
        durables.append(timed(lambda step=step: ckpt.save_checkpoint(step, work.state, DISK).wait()))
    expected = digest(work.plain())
    restores = [_timed_restore(ckpt, work, expected) for _ in range(rounds)]
    return {"stall": median(stalls[2:]), "durable": median(durables), "restore": median(restores)}


def agent_start(root: Path, rounds: int) -> Figures:
    """Times an agent from its start to its first answer, and takes its memory then."""
    CURRENT.activate(root)
    from flashckpt.session.agent_client import AgentClient

    starts, sizes = [], []
    for _ in range(2 * rounds):
        client, started = AgentClient(), time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "flashckpt_agent"]) as process:
            while client.status() is None and process.poll() is None:
                time.sleep(0.002)
            starts.append(time.perf_counter() - started)
            sizes.append(memory(process.pid, "RssAnon", "RssFile"))
            process.terminate()
        client.close()
    return {"start": median(starts), "bytes": max(sizes)}
