"""Fine-tunes distilgpt2 on a text file with DDP, and saves after every step, beside the next.

    flashckpt run --nproc-per-node 2 --max-restarts 3 examples/finetune_gpt2.py runs/gpt2

Kill a worker, or the agent with it (`flashckpt status` shows its pid): the losses go on as if nothing had
happened. It needs `transformers`. Without --text it learns from the reference manual that Python carries.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from flashckpt import DISK, MEMORY, Checkpointer, RngState

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=64)
args = parser.parse_args()

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()

text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
if len(tokens) <= args.length:
    parser.error(f"the text has {len(tokens)} tokens, and needs more than --length {args.length}")
model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)
torch.manual_seed(rank)  # each rank draws its own passages and its own dropout

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": RngState()}
with Checkpointer(args.folder, keep_last=2, overlap=True) as checkpointer:
    resumed = checkpointer.restore(state)
    print(f"rank {rank} has pid {os.getpid()} and starts from {resumed}", flush=True)
    for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
        start = torch.randint(len(tokens) - args.length, ())
        batch = tokens[None, start : start + args.length].to(device)
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        print(f"rank {rank} step {step} loss {loss.item()!r}\n", end="", flush=True)
        checkpointer.save_checkpoint(step, state, storage=DISK if step % 50 == 0 else MEMORY)
dist.destroy_process_group()
