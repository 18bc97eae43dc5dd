"""Evaluates the newest weights of lora_trainer.py's run while that trains, from another process.

    python examples/evaluator.py runs/lora &
    flashckpt run --max-restarts 3 examples/lora_trainer.py runs/lora

Either may start first. The weights come from the trainer's memory, or on another machine from the disk. The
evaluator passes over the saves that it is too slow for, holds up none, and lasts through the trainer's
restarts. It needs `transformers` and `peft`, and follows a run without --qlora.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import flashckpt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100, help="end at this step")
parser.add_argument("--timeout", type=float, default=300, help="or after so many seconds with no new save")
args = parser.parse_args()

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer("\n".join(topics.values()), verbose=False, return_tensors="pt").input_ids[0]
held_out = tokens.unfold(0, 64, 64)[-8:].to(device)

lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora).to(device).eval()

print(f"following {args.folder}", flush=True)
# The state names only the model, so the optimizer is not read.
for save in flashckpt.follow(args.folder, {"model": model}, timeout=args.timeout):
    with torch.no_grad():
        loss = model(held_out, labels=held_out).loss
    print(f"step {save.step} from {save.source}: held-out loss {loss.item()!r}", flush=True)
    if save.step >= args.steps:
        break
