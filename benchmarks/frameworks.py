"""The stall of a steady save under DeepSpeed, Megatron-Core and torchtitan, against each one's own save.

    python benchmarks/frameworks.py [--rounds 7] [deepspeed] [megatron] [torchtitan]

Two ranks on the CPU, with one thread each, train the models of the examples at a larger size. Each figure is
the median of the slowest rank's times. The bare copy is one `copy_` of as many bytes as the rank saves. Exits
with 1 if a save takes over 1.5 bare copies, or over a fifth of the framework's own blocking save.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from suite.processes import private_node

from flashckpt import DISK, MEMORY, Checkpointer

ROOT = Path(__file__).resolve().parents[1]
COPIES, SHARE = 1.5, 0.2
_WARM_UP = 3
_REST = 0.4  # lets the agent finish its checksums, as a longer step would


class Way(NamedTuple):
    """One way to save. `save` is timed, and `before` and `after` are not."""

    save: Callable[[int], object]
    after: Callable[[], object] = lambda: None
    before: Callable[[], object] = lambda: None


def deepspeed_ways(folder: Path) -> dict[str, Way]:
    import deepspeed_zero as example

    example.deepspeed.init_distributed("gloo")
    engine = example.build(3, width=1024, depth=48)
    example.train_step(engine, 1, width=1024)
    state = {"model": engine}
    blocking, overlapped = Checkpointer(folder / "ours"), Checkpointer(folder / "overlap", overlap=True)
    blocking.save_checkpoint(0, state, DISK).wait()
    return {
        "ours": Way(lambda step: blocking.save_checkpoint(step, state, MEMORY)),
        "ours, overlapped": Way(
            lambda step: overlapped.save_checkpoint(step, state, MEMORY), overlapped.wait
        ),
        "its own": Way(lambda _: engine.save_checkpoint(folder / "own", "same")),
    }


def megatron_ways(folder: Path) -> dict[str, Way]:
    import megatron_gpt as example
    from megatron.core import dist_checkpointing as stock
    from megatron.core.dist_checkpointing.strategies import async_utils, filesystem_async

    job = example.Job(tp=2, sharding="dp_reshardable", num_layers=12, hidden_size=512)
    job.train_step(1)
    ours, queue, states, own = (
        example.dist_checkpointing,
        async_utils.AsyncCallsQueue(),
        [],
        str(folder / "own"),
    )
    ours.save(job.sharded_state(), folder / "ours/step-0")
    ours.wait()
    filesystem_async._results_queue = None  # the shim's would not reach the process that writes

    def describe() -> None:  # every way needs Megatron's description of the state first
        os.makedirs(own, exist_ok=True)
        states[:] = [job.sharded_state()]

    def save_asynchronously(_: int) -> None:
        queue.schedule_async_request(
            stock.save(states[0], own, async_sharded_save=True, async_strategy="mcore")
        )

    return {
        "ours": Way(
            lambda step: ours.save(states[0], folder / f"ours/step-{step}", storage=MEMORY), before=describe
        ),
        "its own": Way(lambda _: stock.save(states[0], own), before=describe),
        "its own, asynchronous": Way(
            save_asynchronously, lambda: queue.maybe_finalize_async_calls(True), describe
        ),
    }


def torchtitan_ways(folder: Path) -> dict[str, Way]:
    import torchtitan_llama as example
    from torchtitan.components.checkpointer import CheckpointManager as Stock
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = example.small_llama(folder, 10)
    config.model_spec = llama3_debugmodel().model_spec
    layers = config.model_spec.model.layers
    for part in (part for layer in layers for part in (layer.feed_forward.w1, layer.feed_forward.w3)):
        part.out_features = 12288
    for layer in layers:
        layer.feed_forward.w2.in_features = 12288
    trainer = config.build()
    trainer.train_step(trainer.batch_generator(trainer.dataloader))

    def manager(kind: Any, name: str, **options: Any) -> Any:
        parts = {
            key: getattr(trainer, key) for key in ("dataloader", "model_parts", "optimizers", "lr_schedulers")
        }
        made = kind.Config(enable=True, folder=name, keep_latest_k=0, **options)
        return made.build(**parts, states={"train_state": trainer}, sd_adapter=None, base_folder=str(folder))

    ours, overlapped = (
        manager(example.CheckpointManager, "ours"),
        manager(example.CheckpointManager, "overlap", overlap=True),
    )
    own, threaded = manager(Stock, "own", interval=1), manager(Stock, "own", interval=1, async_mode="async")
    ours.save(0)
    ours.maybe_wait_for_saving()
    return {
        "ours": Way(ours.save),
        "ours, overlapped": Way(overlapped.save, overlapped.maybe_wait_for_saving),
        "its own": Way(lambda _: own.save(1)),
        "its own, asynchronous": Way(lambda _: threaded.save(1), threaded.maybe_wait_for_saving),
    }


FRAMEWORKS = {"deepspeed": deepspeed_ways, "megatron": megatron_ways, "torchtitan": torchtitan_ways}


def measure(framework: str, folder: Path, rounds: int) -> None:
    """Runs in each rank. The ways take turns, and rank 0 writes their times to `result.json`."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    ways, steps = FRAMEWORKS[framework](folder), count(1)
    nbytes = next(folder.glob(f"ours/*/*.rank-{dist.get_rank()}.distcp")).stat().st_size
    source, target = torch.ones(nbytes, dtype=torch.uint8), torch.zeros(nbytes, dtype=torch.uint8)
    ways = {"bare copy": Way(lambda _: target.copy_(source)), **ways}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for turn in range(_WARM_UP + rounds):
        for name, way in ways.items():
            if name.startswith("its own") and not 1 < turn < _WARM_UP + 3:  # these take seconds each
                continue
            way.before()
            time.sleep(_REST)
            dist.barrier()
            started = time.perf_counter()
            way.save(next(steps))
            took = torch.tensor(time.perf_counter() - started)
            way.after()
            dist.all_reduce(took, dist.ReduceOp.MAX)
            times[name] += [took.item()] if turn >= _WARM_UP else []
    if dist.get_rank() == 0:
        medians = {name: statistics.median(found) for name, found in times.items()}
        (folder / "result.json").write_text(json.dumps([nbytes, medians]))
    dist.barrier()
    for child in multiprocessing.active_children():  # Megatron's, which would outlive this process
        child.kill()
    os._exit(0)  # nothing here is worth a rescue


def run(framework: str, rounds: int) -> bool:
    """Prints one framework's figures, and returns whether they meet the targets."""
    folder = Path(tempfile.mkdtemp(prefix="flashckpt-frameworks-"))
    try:
        with private_node(folder):
            path = [ROOT / f".venv-{framework}", ROOT / "examples", os.environ.get("PYTHONPATH", "")]
            settings = {
                "PYTHONPATH": os.pathsep.join(map(str, path)),
                "GLOO_SOCKET_IFNAME": "lo",
                "HF_HOME": str(folder),
            }
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
            ]
            command += [
                "--nproc-per-node=2",
                __file__,
                framework,
                f"--rounds={rounds}",
                f"--as-rank-in={folder}",
            ]
            done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            nbytes, times = json.loads((folder / "result.json").read_text())
    finally:
        shutil.rmtree(folder)
    print(f"{framework}, {nbytes >> 20} MiB on rank 0")
    for name, seconds in times.items():
        ratios = (
            f"{seconds / times['bare copy']:6.2f} bare copies, {seconds / times['its own']:.3f} of its own"
        )
        print(f"  {name:22} {1000 * seconds:8.1f} ms {ratios}")
    return bool(times["ours"] <= min(COPIES * times["bare copy"], SHARE * times["its own"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("frameworks", nargs="*", default=list(FRAMEWORKS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--as-rank-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank_in:
        measure(arguments.frameworks[0], arguments.as_rank_in, arguments.rounds)
    met = [run(framework, arguments.rounds) for framework in arguments.frameworks]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
