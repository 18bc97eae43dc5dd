"""Goes back after a loss spike and skips the batches that caused it, within one process.

    python examples/loss_spike.py runs/spike

With several ranks, decide on a loss that has been all-reduced, so that all go back together.
"""

import sys
from datetime import timedelta

import torch

from flashckpt import DISK, MEMORY, Checkpointer

STEPS, DISK_EVERY, SPIKE_FACTOR, SKIPPED = 200, 25, 10, 10
BAD_BATCHES = range(110, 114)


def batch(number):
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(number))
    return inputs, inputs.sum(1, keepdim=True) * (-300 if number in BAD_BATCHES else 1)


def main(folder):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    state = {"model": model, "optimizer": optimizer, "step": 0, "batch": 0, "usual_loss": float("inf")}
    with Checkpointer(folder, keep_last=3, disk_interval=timedelta(minutes=10)) as ckpt:
        ckpt.restore(state)
        while state["step"] < STEPS:
            inputs, targets = batch(state["batch"])
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if not loss.item() <= SPIKE_FACTOR * state["usual_loss"]:  # a NaN is a spike too
                spike, next_batch = state["step"] + 1, state["batch"] + SKIPPED
                good = max(step for step in ckpt.steps() if step % DISK_EVERY == 0 and step < spike)
                ckpt.restore(state, good)
                state["batch"] = next_batch
                print(
                    f"loss {loss.item():.3g} at step {spike}: back to step {good}, on from batch {next_batch}"
                )
                continue
            state["step"] += 1
            state["batch"] += 1
            state["usual_loss"] = loss.item()
            is_milestone = state["step"] % DISK_EVERY == 0
            handle = ckpt.save_checkpoint(state["step"], state, DISK if is_milestone else MEMORY)
            if is_milestone:
                handle.wait()  # so that `steps` lists it on every rank
    print(f"final loss {state['usual_loss']:.6f}")


if __name__ == "__main__":
    main(sys.argv[1])
