"""Teaches distilgpt2 to answer questions, with TRL's SFTTrainer and LoRA on two ranks.

    flashckpt run --nproc-per-node 2 --max-restarts 3 examples/trl_sft.py runs/sft

Kill a worker: both go on from the last step. Each `checkpoint-N` opens with `PeftModel.from_pretrained`. It
needs `trl` and `peft`. The answers are paragraphs of the reference manual that Python carries.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from flashckpt.integrations.transformers import Trainer


class FlashSFTTrainer(Trainer, SFTTrainer):
    """TRL's trainer with flash checkpoints. It takes the arguments of both."""


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-steps", type=int, default=25)
args = parser.parse_args()

on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
training = SFTConfig(
    args.folder,
    max_steps=args.steps,
    save_steps=args.save_steps,
    save_total_limit=2,
    logging_steps=1,
    learning_rate=5e-4,
    per_device_train_batch_size=2,
    max_length=64,
    gradient_checkpointing=False,
    ddp_find_unused_parameters=False,
    use_cpu=not on_gpu,
    bf16=on_gpu,
    disable_tqdm=True,
)

answers = [
    {
        "prompt": f"Question: What is there to know about {topic}?\nAnswer:",
        "completion": " " + " ".join(words),
    }
    for topic, text in topics.items()
    for words in map(str.split, text.split("\n\n"))
    if 20 <= len(words) <= 40
]

transformers.set_seed(0)  # for the adapter's first weights
trainer = FlashSFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(args.model),
    training,
    train_dataset=Dataset.from_list(answers),
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, target_modules="all-linear"),
    memory_every=1,
)
trainer.train()  # resumes, if the folder has a save
trainer.accelerator.end_training()
