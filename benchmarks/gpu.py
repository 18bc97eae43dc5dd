"""Saves and restores a transformer with Adam's state on a GPU, against the bus's own rates in the same run.

Without a GPU it runs small on the CPU, which shows that it works and says nothing about the targets.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from suite import report, workloads
from suite.ours import settle
from suite.processes import private_node, run_in_child
from suite.report import Row
from suite.workloads import Workload

from flashckpt import MEMORY, Checkpointer, RngState

ROUNDS = 7
TIMEOUT = 450
WIDTH, WORDS = 2048, 50257


def timed(function: Callable[[], object]) -> tuple[float, float]:
    """The seconds until the call returns, and until the training's stream has caught up."""
    catch_up = torch.cuda.current_stream().synchronize if torch.cuda.is_available() else lambda: None
    catch_up()
    started = time.perf_counter()
    function()
    returned = time.perf_counter()
    catch_up()
    return returned - started, time.perf_counter() - started


def bus_rates(device: str, nbytes: int) -> dict[str, float]:
    there = torch.ones(nbytes, dtype=torch.uint8, device=device)
    here = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=there.is_cuda)
    ways = {"to_host": (here, there), "to_device": (there, here)}
    return {
        name: nbytes / statistics.median(timed(partial(to.copy_, source, True))[1] for _ in range(ROUNDS))
        for name, (to, source) in ways.items()
    }


def fingerprint(work: Workload) -> list[int]:
    sums = [tensor.view(torch.int32).sum() for tensor in workloads.tensors_of(work.plain())]
    return [int(each) for each in sums]


def checked_restore(ckpt: Checkpointer, work: Workload, expected: list[int]) -> float:
    work.erase()
    _, seconds = timed(partial(ckpt.restore, work.state))
    if fingerprint(work) != expected:
        raise RuntimeError("The restored state is not the one that was saved.")
    return seconds


def blocking(work: Workload, folder: Path) -> dict[str, float]:
    with Checkpointer(folder, rescue=False) as ckpt:
        _, warming = timed(lambda: (ckpt.prepare(work.state), ckpt.wait()))
        saves = []
        for step in range(ROUNDS):
            work.stamp(step)
            saves.append(timed(partial(ckpt.save_checkpoint, step, work.state, MEMORY))[1])
            settle(ckpt)
        expected = fingerprint(work)
        restores = [checked_restore(ckpt, work, expected) for _ in range(3)]
    return {
        "prepare": warming,
        "first": saves[0],
        "save": statistics.median(saves),
        "restore": statistics.median(restores),
    }


def overlapped(work: Workload, folder: Path, tokens: torch.Tensor, seconds: float) -> dict[str, float]:
    """Steps with and without a save take turns. Gradients accumulate for about `seconds`."""
    model, optimizer = work.state["model"], work.state["optimizer"]
    state = {**work.state, "rng": RngState()}
    calls: list[float] = []

    def train(batches: int, ckpt: Checkpointer | None = None) -> None:
        if ckpt:
            started = time.perf_counter()
            ckpt.save_checkpoint(len(calls), state, MEMORY)
            calls.append(time.perf_counter() - started)
        for _ in range(batches):
            with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
                loss = model(tokens)
            loss.backward()
            loss.item()  # a transfer of the training's own, which must not wait behind the save's
        optimizer.step()
        optimizer.zero_grad()

    batches = max(1, round(2 * seconds / min(timed(partial(train, 2))[1] for _ in range(3))))
    plain, saving = [], []
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        ckpt.prepare(state)
        for _ in range(2 * ROUNDS):
            settle(ckpt)
            plain.append(timed(partial(train, batches))[1])
            expected = fingerprint(work)
            saving.append(timed(partial(train, batches, ckpt))[1])
        checked_restore(ckpt, work, expected)
    cost = statistics.median(a - b for a, b in zip(saving, plain))
    return {"call": statistics.median(calls), "step": statistics.median(plain), "cost": cost}


def measure(root: Path, gigabytes: float) -> dict[str, Any]:
    if torch.cuda.is_available():
        device, name, shape, seconds = "cuda", torch.cuda.get_device_name(), (4, 1024), 1.0
        layers = max(1, round((gigabytes * 1e9 / 12 - WIDTH * WORDS) / (12 * WIDTH**2)))
        work, many = (
            workloads.gpt(device, width=WIDTH, layers=layers),
            workloads.flat(10_000, 16 << 10, device),
        )
    else:
        device, name, shape, seconds = "cpu", "no GPU", (1, 16), 0.02
        work, many = workloads.gpt(width=64, layers=2, words=1000), workloads.flat(100, 16 << 10)
    tokens = torch.randint(1000, shape, device=device)
    return {
        "device": name,
        "torch": str(torch.__version__),
        "bytes": work.nbytes,
        "tensors": len(work.tensors),
        "bus": bus_rates(device, min(work.nbytes, 1 << 30)),
        "blocking": blocking(work, root / "blocking"),
        "many": blocking(many, root / "many"),
        "overlap": overlapped(work, root / "overlap", tokens, seconds),
    }


def rows(found: dict[str, Any]) -> list[Row]:
    def share(key: str, way: str) -> float:
        return float(100 * found["bytes"] / found["blocking"][key] / found["bus"][way])

    overlap = found["overlap"]
    return [
        Row("blocking save / pinned device-to-host rate", share("save", "to_host"), 90, "%", at_least=True),
        Row("call with overlap", 1000 * overlap["call"], 2, " ms"),
        Row(
            f"cost of a save to a step of {overlap['step']:.2f} s",
            100 * overlap["cost"] / overlap["step"],
            1,
            "%",
        ),
        Row("restore / pinned host-to-device rate", share("restore", "to_device"), 80, "%", at_least=True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=16, help="of state, if two slots of it fit in memory"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="where gpu.json goes")
    arguments = parser.parse_args()
    room = shutil.disk_usage(os.environ.get("FLASHCKPT_SHM_DIR", "/dev/shm")).free / 2.2e9
    with private_node(arguments.out) as root:  # CUDA starts in the child: it cannot be forked
        found = run_in_child(partial(measure, root, min(arguments.gigabytes, room)), TIMEOUT)
    (arguments.out / "gpu.json").write_text(json.dumps(found, indent=1) + "\n")
    print(json.dumps(found, indent=1))
    print(f"\n{found['device']}, {found['bytes'] / 1e9:.3g} GB in {found['tensors']} tensors")
    print(report.against_targets(rows(found)))
    if found["device"] == "no GPU":
        print("There is no GPU here, so these figures say nothing about the targets.", file=sys.stderr)


if __name__ == "__main__":
    main()
