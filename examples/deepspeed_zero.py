"""Trains a small network with DeepSpeed's ZeRO, saves every step, and resumes under any stage and size.

flashckpt run --nproc-per-node 2 --max-restarts 1 examples/deepspeed_zero.py /tmp/zero --crash-at 6
flashckpt run --nproc-per-node 3 examples/deepspeed_zero.py /tmp/zero --stage 1 --steps 12
"""

import cpu_shims.deepspeed  # noqa: F401
import crash_option
import deepspeed
import torch
from torch import nn

import flashckpt


def build(stage, width=256, depth=2):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 10}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1 << 20,
            "allgather_bucket_size": 1 << 20,
        },
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def train_step(engine, step, width=256):
    batch = torch.randn(4, width, generator=torch.Generator().manual_seed(step)).to(
        engine.device, torch.bfloat16
    )
    loss = (engine(batch) - batch).float().square().mean()
    engine.backward(loss)
    engine.step()
    return loss.item()


def main():
    parser = crash_option.parser(__doc__)
    parser.add_argument("--stage", type=int, default=3)
    arguments = parser.parse_args()
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    engine = build(arguments.stage)
    with flashckpt.Checkpointer(arguments.folder, keep_last=2) as ckpt:
        if restored := ckpt.restore({"model": engine}):
            crash_option.say(f"resumed step {restored.step} from {restored.source}")
        for step in range(engine.global_steps + 1, arguments.steps + 1):
            crash_option.crash_if_asked(arguments, step)
            crash_option.say(f"step {step} loss {train_step(engine, step)!r}")
            storage = flashckpt.MEMORY if step % arguments.disk_every else flashckpt.DISK
            ckpt.save_checkpoint(step, {"model": engine}, storage)


if __name__ == "__main__":
    main()
