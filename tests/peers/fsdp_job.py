"""FSDP2 training with memory saves only. It tells a digest of the whole state after each step and restore.

As a script it stops before saving the steps named in its arguments, until a file go-STEP exists.
"""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from flashckpt import MEMORY, Checkpointer

WIDTH = 200  # not a multiple of three


def digest(model, optimizer):
    found = hashlib.sha256()
    for parameter in model.parameters():
        for tensor in (parameter, *(value for _, value in sorted(optimizer.state[parameter].items()))):
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            found.update(whole.detach().numpy().tobytes())
    return found.hexdigest()[:16]


def train(folder, steps):
    """Yields (source, step, digest). Only the restore has a source. A step is saved after its yield."""
    torch.manual_seed(os.getpid())  # only a restore can make two runs agree
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    checkpointer = Checkpointer(folder, replicas=1, rescue=False)
    if resumed := checkpointer.restore(state):
        yield resumed.source, resumed.step, digest(model, optimizer)
    for step in range(resumed.step + 1 if resumed else 1, steps + 1):
        batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step * 10 + dist.get_rank()))
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield None, step, digest(model, optimizer)
        checkpointer.save_checkpoint(step, state, MEMORY).wait()
    checkpointer.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for source, step, state in train("run", int(sys.argv[-1])):
        what = f"resumed from={source}" if source else "trained"
        os.write(1, f"{what} world={dist.get_world_size()} step={step} state={state}\n".encode())
        while not source and str(step) in sys.argv[1:] and not os.path.exists(f"go-{step}"):
            time.sleep(0.02)
    dist.barrier()
    dist.destroy_process_group()
