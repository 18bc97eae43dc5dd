"""Puts a new head on pretrained distilgpt2, trains it to tell topics apart, and keeps the best save.

    flashckpt run --max-restarts 3 examples/warm_start.py runs/topics
    flashckpt ls runs/topics

Kill the worker: it goes on from the last step, and still knows which save was best. It needs `transformers`.
The passages come from the four longest topics of the reference manual that Python carries.
"""

import argparse
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModel, AutoTokenizer

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, RngState

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-steps", type=int, default=10)
args = parser.parse_args()

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pretrained = snapshot_download(
    "distilbert/distilgpt2", allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]
)
tokenizer = AutoTokenizer.from_pretrained(pretrained)
texts = sorted(topics.values(), key=len)[-4:]
by_topic = [torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 32, 32) for text in texts]
passages = torch.cat(by_topic).to(device)
labels = torch.cat([torch.full((len(each),), label) for label, each in enumerate(by_topic)]).to(device)
torch.manual_seed(0)
held_out, trained_on = torch.randperm(len(labels)).tensor_split([32])

body = AutoModel.from_config(AutoConfig.from_pretrained(pretrained)).requires_grad_(False)
body.h[-1].requires_grad_(True)  # the other blocks are frozen, and so reach the disk only once
model = torch.nn.ModuleDict({"body": body, "head": torch.nn.Linear(body.config.n_embd, len(texts))}).to(
    device
)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4)


def loss_on(rows):
    return cross_entropy(model.head(model.body(passages[rows]).last_hidden_state.mean(1)), labels[rows])


state = {"model": model, "optimizer": optimizer, "rng": RngState()}
with Checkpointer(args.folder, keep_last=1, keep_best=1, best_metric="held_out_loss") as checkpointer:
    resumed = checkpointer.restore(state)
    print(f"starts from {resumed or pretrained}", flush=True)
    if not resumed:
        # Not strict, because the file also has attention masks, which today's GPT-2 computes.
        found = flashckpt.load(pretrained, model, rename={"transformer": "body"}, skip=["head"], strict=False)
        print(f"new: {found.skipped}, missing: {found.missing}, not used: {found.unexpected}")
    for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
        model.train()
        optimizer.zero_grad()
        loss = loss_on(trained_on[torch.randint(len(trained_on), (8,))])
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item()!r}", flush=True)
        if step % args.save_steps:
            checkpointer.save_checkpoint(step, state, MEMORY)
            continue
        model.eval()
        with torch.no_grad():
            metrics = {"held_out_loss": loss_on(held_out).item()}
        print(f"step {step} held-out loss {metrics['held_out_loss']!r}", flush=True)
        checkpointer.save_checkpoint(step, state, DISK, metrics=metrics)
