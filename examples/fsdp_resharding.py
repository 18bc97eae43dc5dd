"""Trains with FSDP, saves at every step, and goes on with any number of ranks or the other FSDP.

torchrun --nproc-per-node 4 examples/fsdp_resharding.py --steps 10
torchrun --nproc-per-node 3 examples/fsdp_resharding.py --steps 20 --fsdp 1
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from flashckpt import DISK, MEMORY, Checkpointer

DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def sharded_model(version):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(DEVICE)
    if version == 1:
        policy = ModuleWrapPolicy({nn.Linear})
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=DEVICE)
    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


def train(folder, steps, version):
    model = sharded_model(version)
    optimizer = torch.optim.AdamW(model.parameters())
    state, losses = {"model": model, "optimizer": optimizer}, []
    with Checkpointer(folder, keep_last=2) as checkpointer:
        resumed = checkpointer.restore(state)
        for step in range(resumed.step + 1 if resumed else 1, steps + 1):
            # The same 96 samples, however many ranks share them.
            torch.manual_seed(step)
            batch = torch.randn(96, 64)[dist.get_rank() :: dist.get_world_size()].to(DEVICE)
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpointer.save_checkpoint(step, state, MEMORY if step % 10 else DISK)
            dist.all_reduce(total := loss.detach())
            losses.append(total.item() / dist.get_world_size())
            if dist.get_rank() == 0:
                print(f"step {step} on {dist.get_world_size()} ranks: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", default="runs/fsdp_resharding")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--fsdp", type=int, choices=(1, 2), default=2)
    arguments = parser.parse_args()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    train(arguments.folder, arguments.steps, arguments.fsdp)
    dist.destroy_process_group()
