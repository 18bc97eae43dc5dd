"""A training loop that calls torch.distributed.checkpoint, with flashckpt as its storage.

    torchrun --nproc-per-node 2 examples/dcp_plugins.py --steps 20

Run it again with more steps, on any number of ranks, and it goes on where it stopped.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from flashckpt import DISK, MEMORY, Checkpointer
from flashckpt.dcp import FlashReader, FlashWriter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train():
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", default="runs/dcp_plugins")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    fully_shard(model.to(DEVICE), mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    with Checkpointer(arguments.folder, keep_last=2) as checkpointer:
        done, losses = 0, []
        if checkpointer.steps():
            dcp.load(saved := state(), storage_reader=(reader := FlashReader(checkpointer)))
            set_state_dict(
                model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
            )
            done = reader.restored.step

        for step in range(done + 1, arguments.steps + 1):
            torch.manual_seed(step * 1000 + dist.get_rank())
            batch = torch.randn(16, 64, device=DEVICE)
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dcp.save(state(), storage_writer=FlashWriter(checkpointer, step, MEMORY if step % 10 else DISK))
            losses.append(loss.item())
            if dist.get_rank() == 0:
                print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    train()
    dist.destroy_process_group()
