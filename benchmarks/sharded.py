"""The stall of a steady save of a live FSDP model with Adam, against a bare copy of the rank's shards.

    python benchmarks/sharded.py [--rounds 15]

Two ranks on the CPU, with one thread each, copy and save at the same time. The bare copy is
`torch._foreach_copy_` into warm buffers. Exits with 1 if a save takes more than 1.5 times as long.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from suite.processes import private_node
from suite.workloads import Block, Gpt
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

from flashckpt import MEMORY, Checkpointer

TARGET, RANKS = 1.5, 2
_WARM_UP = 3
_REST = 0.1  # lets the agent finish its checksums, as a training step would


def fsdp1(model: Gpt, *, original: bool) -> nn.Module:
    policy, device = ModuleWrapPolicy({Block}), torch.device("cpu")
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=device, use_orig_params=original
    )


def fsdp2(model: Gpt) -> nn.Module:
    for module in (*model.blocks, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    return model


LAYOUTS: dict[str, Callable[[Gpt], nn.Module]] = {
    "FSDP1": partial(fsdp1, original=False),
    "FSDP1, use_orig_params": partial(fsdp1, original=True),
    "FSDP2": fsdp2,
}


def timed(work: Callable[[], object]) -> float:
    """The slowest rank's time."""
    time.sleep(_REST)
    dist.barrier()
    started = time.perf_counter()
    work()
    dist.all_reduce(took := torch.tensor(time.perf_counter() - started), dist.ReduceOp.MAX)
    return took.item()


def measure(folder: Path, model: nn.Module, rounds: int) -> tuple[float, float, float]:
    """This rank's bytes, and the median seconds of the copy and of the save."""
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(1, 4, dtype=torch.long)).backward()
    optimizer.step()
    optimizer.zero_grad()
    tensors = [*model.parameters(), *(t for state in optimizer.state.values() for t in state.values())]
    shards = [(t.to_local() if isinstance(t, DTensor) else t).detach() for t in tensors]
    buffers, state = [shard.clone() for shard in shards], {"model": model, "optimizer": optimizer}
    copies, saves = [], []
    with Checkpointer(folder, rescue=False) as checkpointer:
        for step in range(_WARM_UP + rounds):
            copies.append(timed(partial(torch._foreach_copy_, buffers, shards)))
            saves.append(timed(partial(checkpointer.save_checkpoint, step, state, MEMORY)))
            checkpointer.wait()
    nbytes = sum(shard.nbytes for shard in shards)
    return nbytes, statistics.median(copies[_WARM_UP:]), statistics.median(saves[_WARM_UP:])


def work(rank: int, root: Path, width: int, rounds: int) -> None:
    os.environ.update(FLASHCKPT_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=RANKS)
    results = {
        name: measure(root / str(number), shard(Gpt(width, words=32 * width)), rounds)
        for number, (name, shard) in enumerate(LAYOUTS.items())
    }
    if rank == 0:
        (root / "results").write_text(json.dumps(results))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--heads", type=int, default=8, help="the model is 64 times as wide")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.heads) < 1:
        parser.error("--rounds and --heads must be at least 1")
    with private_node(Path(tempfile.gettempdir())) as root:
        torch.multiprocessing.spawn(work, (root, 64 * arguments.heads, arguments.rounds), nprocs=RANKS)
        results = json.loads((root / "results").read_text())
    print(f"{'':24}{'MB a rank':>10}{'copy, ms':>10}{'save, ms':>10}{'ratio':>8}")
    for name, (nbytes, copy, save) in results.items():
        print(f"{name:24}{nbytes / 1e6:10.0f}{copy * 1e3:10.1f}{save * 1e3:10.1f}{save / copy:8.2f}")
    sys.exit(any(save > TARGET * copy for _, copy, save in results.values()))


if __name__ == "__main__":
    main()
