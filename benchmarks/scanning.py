"""The stall of MEMORY saves with `check_finite` against that without, in turns within one run.

    python benchmarks/scanning.py

Between two saves lie 80 ms, as a training step would, or none.
"""

import os
import statistics
import tempfile
import time

import torch
from recovery import agent

from flashckpt import MEMORY, Checkpointer

MODELS = {"384 MiB in 16 tensors": (16, 6 << 20), "37 MiB in 1,200 tensors": (1200, 8 << 10)}
TURNS, SAVES = 8, 6


def stalls(folder, model, pause):
    ckpts = {on: Checkpointer(f"{folder}/{on}", check_finite=on, rescue=False) for on in (False, True)}
    found = {on: [] for on in ckpts}
    for turn in range(TURNS + 1):
        for on, ckpt in ckpts.items():
            for step in range(SAVES):
                began = time.perf_counter()
                ckpt.save_checkpoint(turn * SAVES + step, {"model": model}, MEMORY)
                found[on] += [time.perf_counter() - began] * bool(turn and step)
                time.sleep(pause)
            ckpt.wait()
    for ckpt in ckpts.values():
        ckpt.close()
    return [statistics.median(found[on]) for on in (False, True)]


def main():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        os.environ.update(FLASHCKPT_RUNTIME_DIR=f"{folder}/runtime", FLASHCKPT_SHM_DIR=shm)
        with agent(dict(os.environ)):
            for name, (count, size) in MODELS.items():
                model = torch.nn.ParameterList(torch.randn(size) for _ in range(count))
                for spacing, pause in (("a step apart", 0.08), ("back to back", 0)):
                    off, on = stalls(tempfile.mkdtemp(dir=folder), model, pause)
                    print(
                        f"{name}, {spacing}: {off * 1e3:.1f} ms without, {on * 1e3:.1f} ms with, "
                        f"{on / off:.2f}x"
                    )


if __name__ == "__main__":
    main()
