"""Builds and trains a small, real DeepSpeed engine."""

import torch
from torch import nn


class Net(nn.Module):
    """It has tied, frozen, tiny and unevenly divided parameters, and a buffer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.frozen = nn.Embedding(301, 67), nn.Linear(67, 67).requires_grad_(False)
        self.convolution, self.norm = nn.Conv1d(67, 67, 3, padding=1), nn.LayerNorm(67)
        self.gain, self.head = nn.Parameter(torch.ones(1)), nn.Linear(67, 301, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(67))

    def forward(self, tokens):
        hidden = self.convolution(self.frozen(self.embedding(tokens)).mT).mT
        logits = self.head(self.norm(hidden + self.shift.to(hidden.dtype)) * self.gain)
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1).flatten())


def build(stage, precision="bf16", seed=0, optimizer=torch.optim.AdamW, zero=None, **more):
    import deepspeed

    deepspeed.init_distributed("gloo")
    torch.manual_seed(seed)
    net = Net()
    groups = [
        {"params": [p for p in net.parameters() if p.ndim > 1]},
        {"params": [p for p in net.parameters() if p.ndim == 1], "weight_decay": 0.0, "lr": 2e-3},
    ]
    sizes = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    three = {"stage3_param_persistence_threshold": 100, "sub_group_size": 5000}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 14, "loss_scale_window": 2},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 20}},
        "zero_optimization": {"stage": stage, **sizes, **three, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        **more,
    }
    return deepspeed.initialize(model=net, optimizer=optimizer(groups, lr=1e-2), config=config)[0]


def train(engine, steps):
    losses = []
    for _ in range(steps * engine.gradient_accumulation_steps()):
        loss = engine(torch.randint(301, (2, 9), generator=torch.Generator().manual_seed(engine.micro_steps)))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses
