"""Counts steps in a tensor, and saves it to memory at each.

It stops before the steps in --pause until a file named go-STEP exists, so a test knows which save is newest.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

from flashckpt import DISK, MEMORY, Checkpointer


def say(text):
    os.write(1, f"{text}\n".encode())


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=9)
parser.add_argument("--pause", type=int, nargs="*", default=[])
parser.add_argument("--end", choices=["close", "last-line", "abrupt"], default="close")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
state = {"count": torch.zeros(50_000, dtype=torch.int64)}
checkpointer = Checkpointer("run")
resumed = checkpointer.restore(state)
say(f"started rank={rank} resumed={resumed and resumed.step} pid={os.getpid()}")
for step in range(resumed.step + 1 if resumed else 1, args.steps + 1):
    if step in args.pause:
        say(f"paused rank={rank} before={step}")
        while not os.path.exists(f"go-{step}"):
            time.sleep(0.02)
    state["count"] += 1
    assert state["count"].eq(step).all()
    if step < args.steps:
        checkpointer.save_checkpoint(step, state, storage=MEMORY).wait()
say(f"finished rank={rank}")
checkpointer.save_checkpoint(args.steps, state, storage=DISK)
if args.end == "close":
    checkpointer.close()
elif args.end == "abrupt":
    os._exit(0)
