"""After the loss of a node, a job without rescue writes to disk only if it diverges."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist

from flashckpt import DISK, MEMORY, Checkpointer
from harness import run_ranks, until
from harness.peers import status


def filled(value):
    return {"weights": torch.full((20_000,), float(value))}


@pytest.mark.parametrize(
    ("is_torn", "diverges", "storage", "lost"),
    [
        (True, False, MEMORY, 1),
        (True, True, MEMORY, 1),
        (False, True, DISK, 0),
        pytest.param(False, True, MEMORY, 0, marks=pytest.mark.long),
        pytest.param(False, True, MEMORY, 1, marks=pytest.mark.long),
        pytest.param(True, True, DISK, 1, marks=pytest.mark.long),
    ],
)
def test_the_save_that_a_job_fell_back_to_is_its_way_back(
    faulty_nodes, folder, is_torn, diverges, storage, lost
):
    def before_the_loss(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        checkpointer.save_checkpoint(1, filled(1), MEMORY).wait()
        dist.barrier()
        if is_torn:  # step 2 is complete, and one of its parts never reaches the peer
            stall.touch()
            checkpointer.save_checkpoint(2, filled(2), MEMORY)
            until(lambda: status().runs[0].memory_step == 2 and stall.with_name("stalled").exists())
            dist.barrier()

    def after_the_loss(rank):
        warnings.filterwarnings("ignore", "Restored step 1 after passing over|Step . has a NaN")
        with Checkpointer(folder, replicas=1, rescue=False) as checkpointer:
            assert checkpointer.restore(filled(0)).step == 1
            stall.unlink(missing_ok=True)
            for step in range(2, 7):
                checkpointer.save_checkpoint(step, filled(math.nan if diverges else step), storage).wait()
            if diverges:
                until(lambda: list(folder.glob("step-1/*.manifest.json")))
                checkpointer.restore(state := filled(0), step=1)
                assert (state["weights"] == 1).all()

    pair = faulty_nodes(2)
    stall = pair[1 - lost].root / "stall"
    run_ranks(pair, before_the_loss)
    pair[lost].wipe()
    run_ranks(pair, after_the_loss)
    if storage is MEMORY:
        assert [path.name for path in folder.glob("step-*")] == (["step-1"] if diverges else [])
