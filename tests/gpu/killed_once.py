"""A DDP job with dropout that saves its first three steps, and kills itself after the fifth."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

from flashckpt import MEMORY, Checkpointer, RngState

dist.init_process_group("nccl")
model = nn.Sequential(nn.Linear(512, 512), nn.Dropout(0.1), nn.Linear(512, 512)).cuda()
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
state = {"model": model, "optimizer": optimizer, "rng": RngState()}
with Checkpointer(sys.argv[1], overlap=True) as ckpt:
    resumed = ckpt.restore(state)
    for step in range(resumed.step + 1 if resumed else 1, 7):
        loss = model(torch.randn(8, 512, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item()!r}", flush=True)
        if step <= 3:
            ckpt.save_checkpoint(step, state, MEMORY)
        if step == 5 and not resumed:
            ckpt.wait()
            os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
