"""The stall of a save of a model that trains between its saves: alone, under DDP and under FSDP2."""

import os
import shutil
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch.distributed as dist

from suite import names
from suite.contenders import BareCopy, Flashckpt, FlashckptWithOverlap
from suite.processes import Failed
from suite.turns import Entry, Lineup, Settings, peer_entries
from suite.workloads import LiveWorkload, digest

RANKS = {"alone": 1, "ddp": 2, "fsdp2": 2}
_BLOCKS = 25
_SAVES_IN_A_TURN = 4  # to memory; a tool that writes files makes one
_WARM_UP_SAVES = 3


class Stall(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the training thread alone, which a busy machine distorts less


class Trainer:
    """One rank of one contender's job."""

    def __init__(self, layout: str, blocks: int, root: Path, entry: Entry, rank: int) -> None:
        if RANKS[layout] > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = dist.FileStore(str(root / f"{entry.name}.store"), RANKS[layout])
            dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS[layout])
        self._work = LiveWorkload(layout, blocks)
        self._contender = entry.build(self._work, root, to_memory=True)
        self._step = 0

    def take_turn(self, saves: int) -> list[Stall]:
        """Trains and saves by turns. As in a real loop, nothing but the step comes between two saves."""
        contender, stalls = self._contender, []
        for _ in range(saves if contender.to_memory else 1):
            self._step += 1
            self._work.train_step()
            _barrier()
            started, cpu_started = time.perf_counter(), time.thread_time()
            contender.save(self._step)
            stalls.append(Stall(time.perf_counter() - started, time.thread_time() - cpu_started))
        contender.finish(self._step)
        contender.settle()
        _barrier()
        shutil.rmtree(contender.path(self._step - 1), ignore_errors=True)
        return stalls

    def check_last_save(self) -> None:
        expected = digest(self._work.plain())
        self._work.erase()
        restored = self._contender.restore(self._step)
        # Under DDP only rank 0 is sure to have read it: DLRover keeps the save in that rank's memory.
        must_match = self._contender.rank == 0 or self._work.sharded
        if must_match and digest(restored or self._work.plain()) != expected:
            raise Failed("it restored other bytes than it was given")


def measure(layout: str, root: Path, settings: Settings) -> dict[str, Any]:
    """Returns each contender's median stall, on the slower rank."""
    entries = [Entry(names.BARE, BareCopy)]
    for version in settings.versions:
        entries.append(Entry(version.name, Flashckpt, version))
        entries.append(Entry(names.with_overlap(version.name), FlashckptWithOverlap, version))
    blocks = max(1, round(_BLOCKS * settings.scale))
    lineup = Lineup(
        entries + peer_entries(settings), partial(Trainer, layout, blocks, root), root, RANKS[layout]
    )
    stalls: dict[str, list[Stall]] = defaultdict(list)
    with lineup.running() as jobs:
        for entry in lineup.remaining():
            with lineup.noting_failure(entry):
                jobs[entry.name].call("take_turn", _WARM_UP_SAVES)
        for _ in range(settings.rounds):
            for entry in lineup.remaining():
                with lineup.noting_failure(entry):
                    by_rank = jobs[entry.name].call("take_turn", _SAVES_IN_A_TURN)
                    stalls[entry.name] += [max(same_save) for same_save in zip(*by_rank)]
        for entry in lineup.remaining():
            if entry.kind is not BareCopy:
                with lineup.noting_failure(entry):
                    jobs[entry.name].call("check_last_save")
    return lineup.results(
        lambda name: {
            "stall": median(stall.seconds for stall in stalls[name]),
            "stall_cpu": median(stall.cpu_seconds for stall in stalls[name]),
        }
    )


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()
