"""A rank that restores and then saves until it is killed. Also a script for the launcher."""

import itertools
import random
import sys
import time

import torch.distributed as dist

from flashckpt import DISK, MEMORY
from harness.oracle import RecordingRank


def train(rank, folder, history):
    witness = RecordingRank(rank, folder, history, keep_last=2, timeout=100)
    pace = random.Random(witness.attempt * 10 + rank)  # no barrier, so that the ranks drift apart
    for step in itertools.count(witness.restore() + 1):
        time.sleep(pace.uniform(0, 0.01))
        witness.save(step, DISK if step % 5 == 0 else MEMORY)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(dist.get_rank(), *sys.argv[1:])
