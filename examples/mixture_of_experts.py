"""Trains a tiny Qwen3-MoE with expert parallel and FSDP2. It needs transformers, and downloads nothing.

torchrun --nproc-per-node 4 examples/mixture_of_experts.py --steps 10 --expert-ranks 2
torchrun --nproc-per-node 4 examples/mixture_of_experts.py --steps 20 --expert-ranks 4
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

from flashckpt import DISK, MEMORY, Checkpointer

DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
CONFIG = Qwen3MoeConfig(
    vocab_size=128,
    hidden_size=32,
    moe_intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
)


def build(expert_ranks):
    torch.manual_seed(0)
    parallelism = DistributedConfig(fsdp_size=dist.get_world_size(), ep_size=expert_ranks)
    with tempfile.TemporaryDirectory() as pretrained:  # transformers shards a model while it loads it
        model = Qwen3MoeForCausalLM(CONFIG)
        CONFIG.save_pretrained(pretrained)
        torch.save(model.state_dict(), f"{pretrained}/pytorch_model.bin")
        model = Qwen3MoeForCausalLM.from_pretrained(pretrained, distributed_config=parallelism).train()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}


def train(checkpointer, state, steps):
    resumed, losses = checkpointer.restore(state), []
    for step in range(resumed.step + 1 if resumed else 1, steps + 1):
        torch.manual_seed(step * 1000 + dist.get_rank())
        tokens = torch.randint(CONFIG.vocab_size, (2, 16)).to(DEVICE)
        loss = state["model"](tokens, labels=tokens).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        checkpointer.save_checkpoint(step, state, MEMORY if step % 10 else DISK)
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
    return resumed, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", default="runs/mixture_of_experts")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--expert-ranks", type=int, default=2, help="over how many ranks the experts spread")
    arguments = parser.parse_args()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    with Checkpointer(arguments.folder, keep_last=2) as checkpointer:
        train(checkpointer, build(arguments.expert_ranks), arguments.steps)
    dist.destroy_process_group()
