"""Trains with replicas until the file `finish` appears.

It exits on a NaN, which the file `diverge` causes.
"""

import itertools
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from flashckpt import MEMORY, Checkpointer

warnings.filterwarnings("ignore", "replicas=1 takes 2 nodes")
dist.init_process_group("gloo")
rank, model = dist.get_rank(), torch.nn.Linear(2, 2)
with Checkpointer("run", replicas=1) as ckpt:
    restored = ckpt.restore({"model": model})
    found = f"step={restored.step} source={restored.source}" if restored else "step=0"
    assert not restored or model.weight[0, 0] == restored.step + rank
    print(f"started rank={rank} {found} pid={os.getpid()}\n", end="", flush=True)
    for step in itertools.count(restored.step + 1 if restored else 1):
        is_diverging = Path("diverge").exists() and step > 3
        model.weight.data.fill_(float("nan") if is_diverging else step + rank)
        ckpt.save_checkpoint(step, {"model": model}, MEMORY).wait()
        print(f"saved step={step}\n", end="", flush=True)
        if is_diverging:
            sys.exit("the loss is NaN")
        dist.all_reduce(is_over := torch.tensor(int(Path("finish").exists())))
        if is_over:
            break
        time.sleep(0.02)
