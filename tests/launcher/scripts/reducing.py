"""Runs collectives until a file named finish exists, so it fails when it loses a peer."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
os.write(1, f"started rank={dist.get_rank()} world={dist.get_world_size()} pid={os.getpid()}\n".encode())
finish = torch.zeros(1)
while not finish:
    time.sleep(0.05)
    finish += os.path.exists("finish")
    dist.all_reduce(finish)
dist.destroy_process_group()
