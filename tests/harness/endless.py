"""A rank that restores and then saves until it is killed or ousted. Also a script for the launcher."""

import itertools
import random
import re
import sys
import threading
import time
import warnings

import torch.distributed as dist

from flashckpt import DISK, MEMORY, CheckpointError
from harness import hooks
from harness.oracle import RecordingRank

KEEP_LAST = 2
_OUSTED = "A newer job has started to save"
_FULL = "No space left|could not write its part"
_WIPED = "did not find it in memory|was lost while|went on without finishing"


def join(rank, folder, history, control, **options):
    """Returns a rank that has joined the run, and does not take the warnings of these troubles for errors."""
    hooks.hanging_share(control)
    warnings.filterwarnings("default", f".*were not removed.*({_FULL})")
    warnings.filterwarnings("default", "Another job saved step")  # a duplicate on other nodes
    if options.get("replicas"):
        warnings.filterwarnings("default", ".*(is not replicated|neither in reach in memory nor on disk)")
    return RecordingRank(rank, folder, history, keep_last=KEEP_LAST, timeout=100, **options)


def train(rank, folder, history, control, options=None):
    """Writes down the outcome of each save too. An error that no event of the campaign explains ends it."""
    witness = join(rank, folder, history, control, **(options or {}))
    replicas = (options or {}).get("replicas")

    def note_success(handle):
        if handle.error is None and (handle.storage is DISK or replicas):
            witness.note("committed" if handle.storage is DISK else "replicated", handle.step)

    pace = random.Random(witness.attempt * 10 + rank)  # no barrier, so that the ranks drift apart
    for step in itertools.count(witness.restore() + 1):
        time.sleep(pace.uniform(0, 0.01))
        try:
            witness.save(step, DISK if step % 5 == 0 else MEMORY).add_done_callback(note_success)
        except CheckpointError as error:
            if _OUSTED in str(error):
                witness.note("ousted", step)
                threading.Event().wait()
            elif re.search(_FULL, str(error)):
                witness.note("full", step)
            elif not (replicas and re.search(_WIPED, str(error))):
                raise


def resume_and_idle(rank, folder, history, control, options):
    join(rank, folder, history, control, **options).restore()
    threading.Event().wait()


def finish(rank, folder, history, control):
    """Ends the run as a job should: with a DISK save and `close`."""
    witness = join(rank, folder, history, control)
    step = witness.restore() + 1
    witness.save(step, DISK).wait()
    witness.note("committed", step)
    witness.checkpointer.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(dist.get_rank(), *sys.argv[1:])
