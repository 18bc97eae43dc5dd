"""One of two ranks on one device. Its last line is a save, and it does not close."""

import os
import sys

import torch
import torch.distributed as dist

from flashckpt import DISK, MEMORY, Checkpointer

rank, store, folder = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
model = torch.nn.Linear(1024, 1024, bias=False).cuda()
state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
ckpt = Checkpointer(folder, replicated="all", overlap=True, rescue=False, timeout=60)
for step in range(3):
    torch.nn.init.constant_(model.weight, step)
    torch.cuda._sleep(2_000_000_000)
    ckpt.save_checkpoint(step, state, MEMORY)
    assert step < 2 or not torch.cuda.current_stream().query(), "the call waited for the device"
    ckpt.wait()
torch.nn.init.constant_(model.weight, 3)
ckpt.save_checkpoint(3, state, DISK)
