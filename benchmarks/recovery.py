"""Seconds from `kill -9` of a worker to the end of the next training step, under three launchers.

    python benchmarks/recovery.py [--kills 5] [--ranks 2]

All three run this file as the same DDP job, which saves to memory at every step and resumes from there, so
only the restart differs. Exits with 1 if `--standby` takes more than a quarter of torchrun's time.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

TARGET = 0.25
TORCHRUN, STANDBY = "torchrun", "flashckpt run --standby"
LAUNCHERS = {
    TORCHRUN: ["torch.distributed.run"],
    "flashckpt run": ["flashckpt", "run"],
    STANDBY: ["flashckpt", "run", "--standby"],
}


@dataclass(frozen=True)
class Step:
    number: int
    pid: int
    time: float


def train(folder: Path) -> None:
    import torch
    import torch.distributed as dist

    from flashckpt import MEMORY, Checkpointer

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 512) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    checkpointer = Checkpointer(folder / "run")
    resumed = checkpointer.restore(state)
    for step in range(resumed.step + 1 if resumed else 1, sys.maxsize):
        optimizer.zero_grad()
        model(torch.randn(32, 512)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == dist.get_world_size() - 1:
            os.write(1, f"step {step} {os.getpid()} {time.monotonic()}\n".encode())
        checkpointer.save_checkpoint(step, state, storage=MEMORY)


def steps_of(launcher: subprocess.Popen[str]) -> Iterator[Step]:
    assert launcher.stdout
    other = []
    for line in launcher.stdout:
        if line.startswith("step "):
            _, number, pid, when = line.split()
            yield Step(int(number), int(pid), float(when))
        else:
            other.append(line)
    raise SystemExit(f"the job ended early:\n{''.join(other[-40:])}")


def cpu_times(launcher: int) -> list[float]:
    return [child.cpu_times().user for child in psutil.Process(launcher).children()]


def settle(launcher: int, ranks: int, steps: Iterator[Step]) -> Step:
    """Train on until only the workers are busy, which means that any spares have done their imports."""
    step = next(steps)
    while True:
        before, until = cpu_times(launcher), step.time + 2
        while step.time < until:
            step = next(steps)
        busy = sum(now - then > 0.05 for then, now in zip(before, cpu_times(launcher)))
        if busy <= ranks:
            return step


@contextlib.contextmanager
def job(launcher: list[str], ranks: int, kills: int) -> Iterator[subprocess.Popen[str]]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        env = {
            **os.environ,
            "FLASHCKPT_RUNTIME_DIR": f"{folder}/runtime",
            "FLASHCKPT_SHM_DIR": shm,
            "OMP_NUM_THREADS": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or most of torchrun's restarts would fail
        }
        flags = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={kills}"]
        command = [sys.executable, "-m", *launcher, *flags, __file__, "--train", folder]
        with agent(env), ending(command, env) as process:
            yield process


@contextlib.contextmanager
def ending(command: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield process
    finally:
        process.terminate()
        process.communicate()


@contextlib.contextmanager
def agent(env: dict[str, str]) -> Iterator[None]:
    """An agent of our own, so that it is not the launcher's child and does not outlast the benchmark."""
    flashckpt = [sys.executable, "-m", "flashckpt"]
    with ending([*flashckpt, "agent"], env) as process:
        while subprocess.run([*flashckpt, "status"], env=env, capture_output=True).returncode:
            if process.poll() is not None:
                raise SystemExit(f"the agent did not start:\n{process.communicate()[0]}")
        yield


def recoveries(launcher: list[str], ranks: int, kills: int) -> Iterator[float]:
    with job(launcher, ranks, kills) as process:
        steps = steps_of(process)
        for _ in range(kills):
            last = settle(process.pid, ranks, steps)
            killed = time.monotonic()
            os.kill(last.pid, signal.SIGKILL)
            first = next(step for step in steps if step.pid != last.pid)
            if first.number < last.number - 1:
                raise SystemExit(f"killed after step {last.number}, but went on at {first.number}")
            yield first.time - killed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.kills, args.ranks) < 1:
        parser.error("--kills and --ranks must be at least 1")
    if args.train:
        train(args.train)
    medians = {}
    for name, launcher in LAUNCHERS.items():
        seconds = sorted(recoveries(launcher, args.ranks, args.kills))
        medians[name] = statistics.median(seconds)
        ratio = medians[name] / medians[TORCHRUN]
        print(
            f"{name:24} {medians[name]:5.2f} s ({seconds[0]:.2f} to {seconds[-1]:.2f})  {ratio:.2f}x",
            flush=True,
        )
    return int(medians[STANDBY] > TARGET * medians[TORCHRUN])


if __name__ == "__main__":
    sys.exit(main())
