"""The arguments that the examples of large jobs share, and their rehearsal of a crash."""

import argparse
import os
import signal

import torch.distributed as dist


def parser(description):
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("folder", help="of the checkpoints")
    made.add_argument("--steps", type=int, default=8)
    made.add_argument("--disk-every", type=int, default=4, help="steps; all others are saved to memory")
    made.add_argument("--crash-at", type=int, help="kill the last rank before this step, once")
    return made


def crash_if_asked(arguments, step):
    if step == arguments.crash_at and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        dist.barrier()
        if dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def say(message):
    """Prints from the last rank, which is the one that has a pipeline's loss."""
    if dist.get_rank() == dist.get_world_size() - 1:
        print(message, flush=True)
