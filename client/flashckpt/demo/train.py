"""The demo's training script: a small transformer that learns to reverse sequences."""

import hashlib
import json
import os
import sys
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn

from flashckpt import MEMORY, Checkpointer, RngState
from flashckpt.demo import EVENT, KILL_AFTER, STEPS

VOCABULARY, LENGTH, WIDTH = 256, 16, 192


class Reverser(nn.Module):
    """A transformer that returns its loss on reversing a batch of sequences."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.layers(self.tokens(tokens) + self.positions)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())


def report(**event: object) -> None:
    if dist.get_rank() == 0:
        print(EVENT + json.dumps(event), flush=True)


def wait_for_spares(workers: list[int]) -> None:
    """Waits until the spare interpreters are idle, as they would long be when a real job crashes."""
    others = [p for p in psutil.Process(os.getppid()).children(recursive=True) if p.pid not in workers]
    deadline, used = time.monotonic() + 60, -1.0
    while time.monotonic() < deadline:
        used, before = sum(sum(process.cpu_times()[:2]) for process in others if process.is_running()), used
        if used == before:
            return
        time.sleep(0.5)


def main() -> None:
    """Trains one rank. With a folder as its argument, it resumes from that and saves every step."""
    dist.init_process_group("gloo")
    workers = [0, 0]
    dist.all_gather_object(workers, os.getpid())
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Reverser())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    state = {"model": model, "optimizer": optimizer, "rng": RngState()}
    checkpointer = Checkpointer(sys.argv[1]) if sys.argv[1:] else None
    resumed = checkpointer.restore(state) if checkpointer else None
    for step in range(resumed.step + 1 if resumed else 1, STEPS + 1):
        optimizer.zero_grad()
        model(torch.randint(VOCABULARY, (8, LENGTH))).backward()
        optimizer.step()
        if checkpointer:
            if step == KILL_AFTER - 5 and not resumed:
                wait_for_spares(workers)
            started = time.monotonic()
            checkpointer.save_checkpoint(step, state, MEMORY)
            stall = time.monotonic() - started
            report(step=step, time=started, stall=stall, victim=workers[1], source=resumed and resumed.source)
    if checkpointer:
        checkpointer.close()
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    report(
        weights=hashlib.sha256(weights).hexdigest(), nbytes=3 * len(weights), resumed=resumed and resumed.step
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
