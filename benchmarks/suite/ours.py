"""The figures that concern flashckpt alone. Each is taken in turns with its yardstick."""

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flashckpt import DISK, MEMORY, Checkpointer
from flashckpt.session.agent_client import AgentClient
from suite import workloads
from suite.contenders import BareCopy
from suite.processes import Failed, agent_pid, apart, memory, private_node
from suite.workloads import Workload, digest

Figures = dict[str, Any]
median = statistics.median


def timed(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def settle(ckpt: Checkpointer) -> None:
    """Waits until the agent has taken its checksums, as it would have during a training step."""
    ckpt.wait()
    ckpt._session.offer(hold=True)
    ckpt._session.call("Release", ckpt._session.reference)


def in_memory(work: Workload, root: Path, rounds: int) -> Figures:
    figures = apart(partial(_stalls, work, root / "blocking", 5 * rounds, overlap=False))
    if "optimizer" in work.state:
        figures["overlap"] = apart(partial(_stalls, work, root / "overlap", 5 * rounds, overlap=True))
    work.stamp(5 * rounds)
    found = [apart(partial(_restore, work, root / "blocking", digest(work.plain()))) for _ in range(rounds)]
    figures["restore"] = {key: median(each[key] for each in found) for key in found[0]}
    return figures | apart(partial(_footprint, work, root / "footprint"))


def _stalls(work: Workload, folder: Path, rounds: int, *, overlap: bool) -> Figures:
    """Leaves its last save in memory."""
    ckpt, bare = Checkpointer(folder, overlap=overlap, rescue=False), BareCopy(work)
    ckpt.prepare(work.state)
    stalls, copies = [], []
    for step in range(rounds + 1):
        settle(ckpt)
        work.stamp(step)
        copies.append(bare.timed())
        stalls.append(timed(partial(ckpt.save_checkpoint, step, work.state, MEMORY)))
    settle(ckpt)
    if overlap:
        _timed_restore(ckpt, work, digest(work.plain()))
        ckpt.close()
    return {"bare": median(copies), "first": stalls[0], "stall": median(stalls[1:])}


def _restore(work: Workload, folder: Path, expected: str) -> Figures:
    bare = BareCopy(work)
    copy = median(bare.timed() for _ in range(3))
    return {"bare": copy, "seconds": _timed_restore(Checkpointer(folder, rescue=False), work, expected)}


def _timed_restore(ckpt: Checkpointer, work: Workload, expected: str) -> float:
    work.erase()
    started = time.perf_counter()
    restored = ckpt.restore(work.state)
    seconds = time.perf_counter() - started
    if not restored or restored.source != "memory" or digest(work.plain()) != expected:
        raise Failed(f"flashckpt restored other bytes than it was given: {restored}")
    return seconds


def _footprint(work: Workload, folder: Path) -> Figures:
    """The most private memory that saving and restoring add to the trainer, and what the agent then holds."""
    private = partial(memory, os.getpid(), "RssAnon")
    samples, ended = [private()], threading.Event()

    def watch() -> None:
        while not ended.wait(0.002):
            samples.append(private())

    threading.Thread(target=watch).start()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        for step, storage in enumerate([MEMORY, DISK, MEMORY, MEMORY]):
            ckpt.save_checkpoint(step, work.state, storage).wait()
        ckpt.restore(work.state)
        agent = memory(agent_pid()["pid"], "RssAnon", "RssFile")
    ended.set()
    return {"trainer_bytes": max(samples) - samples[0], "agent_bytes": agent}


def loop(work: Workload, root: Path, rounds: int, seconds: float) -> Figures:
    """Real steps of about `seconds` on one core, in turns: after no save, an overlapped or a blocking."""
    model, optimizer = work.state["model"], work.state["optimizer"]
    tokens = torch.randint(model.words.num_embeddings, (1, 32))

    def train(ckpt: Checkpointer | None, step: int) -> None:
        if ckpt:
            ckpt.save_checkpoint(step, work.state, MEMORY)
        optimizer.zero_grad(set_to_none=False)
        model(tokens).backward()
        optimizer.step()

    train(None, 0)
    while min(timed(partial(train, None, 0)) for _ in range(2)) < 0.95 * seconds and tokens.numel() < 1000:
        tokens = torch.randint(model.words.num_embeddings, (1, tokens.numel() + 8))
    ways = {
        "none": None,
        "overlap": Checkpointer(root / "overlap", overlap=True, rescue=False),
        "blocking": Checkpointer(root / "blocking", rescue=False),
    }
    for ckpt in filter(None, ways.values()):
        ckpt.prepare(work.state)
        ckpt.wait()
    times: dict[str, list[float]] = {name: [] for name in ways}
    for step in range(5 * rounds):
        for name, ckpt in ways.items():
            times[name].append(timed(partial(train, ckpt, step)))
            if ckpt:
                settle(ckpt)  # what a step has not hidden must not slow the yardstick
    ratios = {name: median(a / b for a, b in zip(found, times["none"])) for name, found in times.items()}
    return {"step": median(times["none"]), "overlap": ratios["overlap"], "blocking": ratios["blocking"]}


def scaling(sizes: list[tuple[int, int]], root: Path, rounds: int) -> Figures:
    """`sizes` are the count and the bytes of the tensors of a small state, and of one ten times as large."""

    def measure(count: int, nbytes: int) -> Figures:
        work = workloads.flat(count, nbytes)
        with private_node(root) as own:
            return apart(partial(_path_times, work, own / "run", rounds))

    return {name: apart(partial(measure, *size)) for name, size in zip(("small", "large"), sizes)}


def _path_times(work: Workload, folder: Path, rounds: int) -> Figures:
    ckpt = Checkpointer(folder, rescue=False)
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


def agent(rounds: int) -> Figures:
    starts, sizes = [], []
    for _ in range(3 * rounds):
        link, started = AgentClient(), time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "flashckpt_agent"]) as process:
            while link.status() is None and process.poll() is None:
                time.sleep(0.002)
            starts.append(time.perf_counter() - started)
            sizes.append(memory(process.pid, "RssAnon", "RssFile"))
            process.terminate()
        link.close()
    return {"start": median(starts), "bytes": max(sizes)}
