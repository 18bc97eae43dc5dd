"""How the bookkeeping grows with the world, for a simulated 7B model under FSDP2 with Adam.

    python benchmarks/scale.py [--small 64] [--large 1024]

One process plays a rank through torch's fake process group, and never touches its tensors' memory. Every
rank's index is that rank's, moved to the other rank's rows, and the data files are sparse. The layouts, the
commit and the plans are the product's own. No bytes are copied, so this says nothing of networks or disks.
A rank's times are CPU times, and a commit's is elapsed time. Exits with 1 if a cost grows too fast.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from suite.processes import memory, run_in_child
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from flashckpt.adapters.live_state import LiveState
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.parts import PartOpener
from flashckpt.restore.match.plan import Plan
from flashckpt.restore.read.reading import read_all
from flashckpt.save.planner.layout import Layout
from flashckpt.save.planner.partitioner import RankTopology
from flashckpt.save.planner.save_plan import SavePlan
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.planner.snapshot_cache import SnapshotCache
from flashckpt.save.planner.value_records import ValueEncoder
from flashckpt.session import restorable
from flashckpt_agent.disk.commit import Commit
from flashckpt_agent.disk.metadata import MetadataWriter
from flashckpt_proto.formats import index, names
from flashckpt_proto.formats.folder import create_run_id
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import open_folder

WIDTH, HIDDEN, WORDS = 4096, 11264, 32768  # Llama 2's, rounded up so that every rank has as many rows
NODE_RANKS = 8
NOISE = 1.3  # by how much a cost that does not grow may still differ


def llama(layers: int) -> nn.Module:
    def block() -> nn.Module:
        shapes = [(WIDTH, WIDTH)] * 4 + [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]
        return nn.Sequential(
            *(nn.Linear(*shape, False) for shape in shapes), nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        )

    with torch.device("meta"):
        blocks = [block() for _ in range(layers)]
        model = nn.Sequential(
            nn.Embedding(WORDS, WIDTH), *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS, False)
        )
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model.to_empty(device="cpu")


@contextmanager
def playing(world: int, layers: int) -> Iterator[dict[str, Any]]:
    """Rank 0's state, before its first step."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    model = llama(layers)
    yield {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    dist.destroy_process_group()


def median_time(
    work: Callable[[], object], rounds: int, clock: Callable[[], float] = time.process_time
) -> float:
    times = []
    for _ in range(rounds):
        started = clock()
        work()
        times.append(clock() - started)
    return statistics.median(times)


@torch.no_grad()
def save(root: Path, world: int, layers: int) -> dict[str, float]:
    run = open_folder(root)
    seal = pb.Seal(run_id=create_run_id(run), attempt=1, storage=pb.DISK, world_size=world, time=time.time())
    topology = RankTopology(0, list(range(world)), [rank // NODE_RANKS for rank in range(world)])
    with playing(world, layers) as state:
        for parameter in state["model"].parameters():
            moments = {key: torch.empty_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state["optimizer"].state[parameter] = {"step": torch.ones(()), **moments}
        cache, encoder = SnapshotCache(), ValueEncoder(allow_pickle=False)
        layout = Layout(Snapshot(state, allow_pickle=False, cache=cache), topology, "auto")

        def steady() -> SavePlan:
            snapshot = Snapshot(state, allow_pickle=False, cache=cache)
            assert layout.fits(snapshot)
            plan = SavePlan(snapshot, layout, seal, encoder)
            plan.take_samples()
            return plan

        took = median_time(steady, 41)
        for step in (1, 2):
            seal.step = seal.sequence = step
            write_parts(root / names.step_folder(step), steady())
    return {"steady": took, "pieces": len(layout.pieces) * world}


def write_parts(folder: Path, plan: SavePlan) -> None:
    """What the agents of all nodes would have left in the folder, but for the tensors' bytes."""
    packed, seal = plan.layout.packed, plan.seal
    values, table = ValueEncoder(allow_pickle=False).encode(plan.snapshot, seal.values_offset)
    pieces = np.frombuffer(zlib.decompress(packed.pieces), "<i8").reshape(-1, packed.columns).copy()
    offsets, sizes = index.boxes(pieces)
    is_shard = np.array([bool(piece.shape) for piece in plan.layout.pieces])
    tail = xxhash.xxh3_64_intdigest(bytes(seal.values_offset - packed.tail) + values)
    folder.mkdir()
    for rank in range(seal.world_size):
        seal.rank, offsets[:, 0] = rank, rank * sizes[:, 0] * is_shard
        seal.node_ranks[:] = range(first := rank - rank % NODE_RANKS, first + NODE_RANKS)
        own = replace(packed, pieces=zlib.compress(pieces.tobytes(), 1))
        draft, size = own.draft(seal, table), own.size(seal, table)
        part = index.Index("", bytearray(draft.ljust(size, b"\0")), draft=True)
        part.finish([0] * packed.piece_spans + [tail])
        (folder / names.save_file(SaveId.of(seal), names.INDEX, rank)).write_bytes(part.data)
        with (folder / names.save_file(SaveId.of(seal), names.DATA, rank)).open("wb") as data:
            data.seek(seal.values_offset)
            data.write(values)


def commit(root: Path) -> dict[str, float]:
    run, writer, found = open_folder(root), MetadataWriter(), {}
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = memory(os.getpid(), "VmRSS")
    for step, name in ((1, "commit"), (2, "repeated")):
        part = root / names.step_folder(step) / names.save_file(SaveId(1, step), names.INDEX, 0)
        work = Commit(run, index.Index("", part.read_bytes()).seal)
        found[name] = median_time(partial(work.publish, writer, rescued=False), 1, time.perf_counter)
    return found | {
        "memory": memory(os.getpid(), "VmHWM") - before,
        "manifest": (part.parent / names.save_file(SaveId(1, 2), names.MANIFEST)).stat().st_size,
        "index": part.stat().st_size,
        "metadata": (part.parent / names.METADATA).stat().st_size,
    }


@torch.no_grad()
def plan(root: Path, world: int, layers: int, name: str, rounds: int) -> dict[str, float]:
    """From the choice of a save to the list of reads, into a fresh optimizer."""
    run = open_folder(root)
    candidate = max(restorable.on_disk(run))
    with playing(world, layers) as state:

        def work() -> None:
            saved = CheckpointReader(
                PartOpener(candidate, run, {}), 0, world, everyone=False, allow_pickle=False
            )
            made = Plan(saved, LiveState(state), partial(read_all, threads=1))
            assert made.targets.reads and not (made.missing or made.unclaimed(0, world))

        return {name: median_time(work, rounds)}


def simulate(world: int, layers: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        return {
            **run_in_child(partial(save, root, world, layers)),
            **run_in_child(partial(commit, root)),
            **run_in_child(partial(plan, root, world, layers, "same", 9)),
            **run_in_child(partial(plan, root, world // 2, layers, "half", 3)),
        }


ROWS = {
    "pieces": ("pieces", 1),
    "steady": ("a rank's steady save, without the copy, ms", 1e3),
    "same": ("a rank's plan at the same size, ms", 1e3),
    "half": ("a rank's plan on half the ranks, ms", 1e3),
    "commit": ("first commit, ms", 1e3),
    "repeated": ("repeated commit, ms", 1e3),
    "memory": ("the committer's memory, MB", 1e-6),
    "manifest": ("manifest, bytes", 1),
    "index": ("a rank's index, kB", 1e-3),
    "metadata": (".metadata for stock DCP, MB", 1e-6),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    worlds = [2**power for power in range(3, 11)]
    parser.add_argument("--small", type=int, default=64, choices=worlds)
    parser.add_argument("--large", type=int, default=1024, choices=worlds)
    parser.add_argument("--layers", type=int, default=32, choices=range(1, 129), metavar="1..128")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    small, large = (simulate(world, arguments.layers) for world in (arguments.small, arguments.large))
    print(f"{'ranks':44}{arguments.small:10,}{arguments.large:12,}{'growth':>8}")
    for key, (label, unit) in ROWS.items():
        print(f"{label:44}{small[key] * unit:10,.1f}{large[key] * unit:12,.1f}{large[key] / small[key]:8.2f}")
    pieces = large["pieces"] / small["pieces"]
    limits = {"steady": 1, "same": 1, "commit": pieces, "memory": pieces}
    failed = [ROWS[key][0] for key, limit in limits.items() if large[key] > NOISE * limit * small[key]]
    failed += [ROWS["repeated"][0]] * (large["repeated"] > large["commit"] / 2)
    sys.exit(f"Too high: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
