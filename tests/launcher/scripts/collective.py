"""Joins a process group, rank 1 late, and has a rank killed until it has been restarted argv[1] times."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if rank == 1:
    time.sleep(0.5)  # rank 0 then reads rank 1's address before it is written, unless the store is empty
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
os.write(1, f"reduced restarts={restarts} total={int(total)}\n".encode())
dist.barrier()
if restarts < int(sys.argv[1]):
    if rank == restarts % world:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
dist.destroy_process_group()
