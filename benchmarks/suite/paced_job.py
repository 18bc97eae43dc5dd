"""A small GPT under DDP, for the benchmarks of faults: `paced_job.py KIND FOLDER STEP_SECONDS [MTBF]`.

KIND is `flashckpt`, `dcp` or `none`. Each step computes on the CPU and then sleeps until STEP_SECONDS are
over, as a trainer waits for its accelerator. A save comes on top of that. SIGUSR1 makes the next gradient
NaN, and SIGUSR2 makes the rank hang. Each step adds a line to FOLDER/steps.
"""

import itertools
import math
import os
import shutil
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

HANG_SECONDS = 8  # a cold start has to fit into it
_CONTEXT, _WIDTH, _LAYERS = 32, 128, 4


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, _WIDTH), nn.Parameter(torch.zeros(_CONTEXT, _WIDTH))
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, _LAYERS, nn.LayerNorm(_WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(_WIDTH, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        return self.head(self.blocks(self.tokens(tokens) + self.positions, mask, is_causal=True))


def with_flashckpt(folder, model, optimizer):
    """Returns the step to go on from, and the function that is called after each step."""
    from flashckpt import MEMORY, Checkpointer

    state = {"model": model, "optimizer": optimizer}
    ckpt = Checkpointer(folder / "run", replicas=1, keep_last=2, disk_interval=60)
    restored = ckpt.restore(state)
    return restored.step if restored else 0, lambda step: ckpt.save_checkpoint(step, state, MEMORY)


def with_dcp(folder, model, optimizer):
    """Saves at Young's interval, from the stall that it measures and the mean time between its faults."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    def committed():
        return sorted(int(path.parent.name) for path in folder.glob("dcp/*/.metadata"))

    first, group, pending, stalls = max(committed(), default=0), dist.new_group(backend="gloo"), [], []
    if first:
        dcp.load(loaded := state(), checkpoint_id=folder / f"dcp/{first}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    due = first + 1

    def after(step):
        nonlocal due
        if step < due:
            return
        began = time.monotonic()
        if pending:
            pending.pop().result()
        for old in committed()[:-2] if dist.get_rank() == 0 else ():
            shutil.rmtree(folder / f"dcp/{old}")
        pending.append(dcp.async_save(state(), checkpoint_id=folder / f"dcp/{step}", process_group=group))
        stalls.append(time.monotonic() - began)
        interval = torch.tensor(math.sqrt(2 * min(stalls) * float(sys.argv[4])) / float(sys.argv[3]))
        dist.broadcast(interval, 0)
        due = step + max(1, round(interval.item()))

    return first, after


def main():
    kind, folder, step_seconds = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
    faults = set()
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: faults.add(number))
    dist.init_process_group("gloo", timeout=timedelta(seconds=HANG_SECONDS if kind == "dcp" else 120))
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Gpt())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    text = torch.tensor(list((Path(__file__).parents[2] / "README.md").read_bytes())).unfold(
        0, _CONTEXT + 1, 1
    )
    ways = {"flashckpt": with_flashckpt, "dcp": with_dcp, "none": lambda *_: (0, lambda _: None)}
    first, after = ways[kind](folder, model, optimizer)
    with open(folder / "steps", "a", buffering=1) as log:
        for step in itertools.count(first + 1):
            began, choices = time.monotonic(), torch.Generator().manual_seed(2 * step + dist.get_rank())
            while signal.SIGUSR2 in faults:
                time.sleep(1)
            rows = text[torch.randint(len(text), (2,), generator=choices)]
            loss = nn.functional.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])
            if not loss.isfinite():
                sys.exit("The loss is not finite.")
            optimizer.zero_grad()
            (loss * math.nan if signal.SIGUSR1 in faults else loss).backward()
            optimizer.step()
            time.sleep(max(0, began + step_seconds - time.monotonic()))
            log.write(f"{step} {os.getpid()} {time.monotonic()} {os.environ['BENCHMARK_NODE']}\n")
            after(step)


if __name__ == "__main__":
    main()
