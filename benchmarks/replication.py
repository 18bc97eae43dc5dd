"""Replication against raw loopback TCP, and what it adds to the stall.

    python benchmarks/replication.py [--mebibytes 512] [--rounds 15]

Two nodes on this machine, with one rank and one agent each. Replication is timed from the return of
`save_checkpoint` to the success of its handle, so with the checksums and the verdict. Raw TCP moves as many
bytes in the same two directions at once, from warm buffer to warm buffer. The rounds take turns, and the
figures are medians. Exits with 1 if a target is missed.
"""

import argparse
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing
import xxhash
from suite import results

from flashckpt import MEMORY, Checkpointer

LEAST_SHARE_OF_TCP = 0.70
MOST_ADDED_STALL = 0.10
_TENSOR_BYTES = 4 << 20
_WARM_UP = 3
_REST = 0.15  # lets the agents finish their checksums, as a training step would


def connect(rank: int) -> list[socket.socket]:
    """One connection to the other rank, and one from it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses: list[tuple[str, int]] = [("", 0)] * 2
        dist.all_gather_object(addresses, listener.getsockname())
        return [socket.create_connection(addresses[1 - rank]), listener.accept()[0]]


def exchange(links: list[socket.socket], source: memoryview, target: memoryview) -> None:
    sender = threading.Thread(target=links[0].sendall, args=(source,))
    sender.start()
    while target:
        target = target[links[1].recv_into(target, 0, socket.MSG_WAITALL) :]
    sender.join()


def checksum_in_cache(data: torch.Tensor) -> None:
    """Hashes as many bytes as `data` has, from one block that stays in the CPU's cache."""
    block = data[: 1 << 20].numpy().data
    for _ in range(len(data) // len(block)):
        xxhash.xxh3_64_intdigest(block)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def together() -> None:
    time.sleep(_REST)
    dist.barrier()


def measure(rank: int, root: Path, nbytes: int, rounds: int) -> dict[str, float]:
    source, target = (torch.full([nbytes], rank + 1, dtype=torch.uint8) for _ in range(2))
    state = {f"tensor {number}": part for number, part in enumerate(source.split(_TENSOR_BYTES))}
    links, times = connect(rank), defaultdict(list)
    with (
        Checkpointer(root / "plain", rescue=False) as plain,
        Checkpointer(root / "replicated", rescue=False, replicas=1) as replicated,
    ):
        for step in range(_WARM_UP + rounds):
            for name, checkpointer in (("plain", plain), ("replicated", replicated)):
                together()
                started = time.perf_counter()
                handle = checkpointer.save_checkpoint(step, state, MEMORY)
                times[f"stall {name}"].append(time.perf_counter() - started)
                idle = psutil.cpu_times().idle
                times[f"wait {name}"].append(seconds(handle.wait))
                times[f"idle {name}"].append((psutil.cpu_times().idle - idle) / psutil.cpu_count())
                checkpointer.wait()
            together()
            times["tcp"].append(seconds(lambda: exchange(links, source.numpy().data, target.numpy().data)))
            together()  # each node checksums what it sends and what it receives
            times["checksums"].append(sum(seconds(partial(checksum_in_cache, source)) for _ in range(2)))
    slowest = torch.tensor([values[_WARM_UP:] for values in times.values()])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return dict(zip(times, map(statistics.median, slowest.tolist())))


def node(rank: int, root: Path, shm: Path, nbytes: int, rounds: int) -> None:
    os.environ.update(
        FLASHCKPT_RUNTIME_DIR=str(root / f"node-{rank}"),
        FLASHCKPT_SHM_DIR=str(shm),
        FLASHCKPT_PEER_ADDRESS="127.0.0.1",
        FLASHCKPT_THREADS="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    medians = measure(rank, root, nbytes, rounds)
    if rank == 0:
        torch.save(medians, root / "medians")
    dist.destroy_process_group()


def report(medians: dict[str, float], nbytes: int) -> bool:
    share = medians["tcp"] / medians["wait replicated"]
    added = medians["stall replicated"] / medians["stall plain"] - 1
    for name, key in (("raw TCP", "tcp"), ("replication", "wait replicated")):
        print(f"{name:18}{medians[key] * 1e3:8.1f} ms  {2 * nbytes / medians[key] / 1e9:5.2f} GB/s in all")
    for name, key in (("stall, replicas=0", "stall plain"), ("stall, replicas=1", "stall replicated")):
        print(f"{name:18}{medians[key] * 1e3:8.1f} ms")
    print(f"Replication reaches {share:.0%} of raw TCP (at least {LEAST_SHARE_OF_TCP:.0%}).")
    idle = medians["idle replicated"] / medians["wait replicated"]
    print(f"Meanwhile the cores are {idle:.0%} idle. Checksums need {medians['checksums'] * 1e3:.0f} ms.")
    print(f"It changes the stall by {added:+.1%} (at most {MOST_ADDED_STALL:+.0%}).")
    return share >= LEAST_SHARE_OF_TCP and added <= MOST_ADDED_STALL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mebibytes", type=int, default=512, help="of state on each node")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--results", type=Path, help="a JSON file of results to update")
    arguments = parser.parse_args()
    if min(arguments.mebibytes, arguments.rounds) < 1:
        parser.error("--mebibytes and --rounds must be at least 1")
    nbytes = arguments.mebibytes << 20
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        torch.multiprocessing.spawn(node, (Path(root), Path(shm), nbytes, arguments.rounds), nprocs=2)
        medians = torch.load(Path(root, "medians"))
    if arguments.results:
        results.record(arguments.results, "replication", medians, rounds=arguments.rounds, nbytes=nbytes)
    sys.exit(0 if report(medians, nbytes) else 1)


if __name__ == "__main__":
    main()
