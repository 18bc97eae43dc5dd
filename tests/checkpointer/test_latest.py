"""`latest()` names the save that `restore` would pick, and changes nothing."""

import pytest
import torch.distributed as dist

from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning, LatestSave, liveness
from harness import run_ranks
from harness.states import assert_same, stamped


def damage_index(folder, step, rank):
    (index,) = folder.glob(f"step-{step}/*.rank-{rank}.index")
    index.write_bytes(bytes(index.stat().st_size))


@pytest.mark.parametrize("placement", [[0, 0], [0, 1]], ids=["one node", "two nodes"])
def test_all_ranks_are_told_the_save_that_restore_then_picks(folder, nodes, placement):
    def job(rank):
        told = []

        def ask(checkpointer):
            latest, restored = checkpointer.latest(), checkpointer.restore(stamped(0, rank))
            assert latest == (restored and LatestSave(restored.step, restored.source, restored.folder))
            told.append(latest)

        with Checkpointer(folder) as checkpointer:
            ask(checkpointer)
            checkpointer.save_checkpoint(9, stamped(9, rank), DISK)
            ask(checkpointer)
            checkpointer.save_checkpoint(4, stamped(4, rank), MEMORY, folder="best")  # newer, at a lower step
            ask(checkpointer)
        dist.barrier()  # the last rank to close frees the node's memory
        with Checkpointer(folder) as checkpointer:
            ask(checkpointer)
        return told

    machines = nodes(2)
    expected = [
        None,
        LatestSave(9, "memory", "step-9"),
        LatestSave(4, "memory", "best"),
        LatestSave(4, "disk", "best"),
    ]
    assert run_ranks([machines[n] for n in placement], job) == [expected, expected]


def test_all_ranks_pass_over_a_save_that_is_damaged_for_one(folder):
    def job(rank):
        with Checkpointer(folder) as checkpointer:
            for step in (1, 2):
                checkpointer.save_checkpoint(step, stamped(step, rank), DISK).wait()
        dist.barrier()
        if rank == 0:
            damage_index(folder, step=2, rank=1)
        with Checkpointer(folder) as checkpointer, pytest.warns(CheckpointWarning, match="step 2"):
            return checkpointer.latest()

    assert run_ranks(2, job) == [LatestSave(1, "disk", "step-1")] * 2


def test_a_run_with_only_damaged_saves_is_not_taken_for_a_new_one(folder):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), DISK)
    damage_index(folder, step=1, rank=0)
    with Checkpointer(folder) as checkpointer, pytest.raises(CheckpointError, match="step 1"):
        checkpointer.latest()


def test_ranks_that_mix_up_latest_and_restore_are_told_so(folder):
    def job(rank):
        with Checkpointer(folder) as checkpointer, pytest.raises(CheckpointError, match=r"is in latest\(\)"):
            checkpointer.restore(stamped(0)) if rank else checkpointer.latest()

    run_ranks(2, job)


def test_asking_is_no_resume_and_leaves_a_running_job_alone(folder, node, tmp_path, monkeypatch):
    report = liveness.LivenessFile(tmp_path / "worker")
    monkeypatch.setenv(liveness.FILE_VARIABLE, str(report.path))
    with Checkpointer(folder) as trainer:
        trainer.save_checkpoint(1, stamped(1), MEMORY)
        trainer.wait()
        slots = node.segments()
        with Checkpointer(folder) as observer:
            assert observer.latest() == LatestSave(1, "memory", "step-1")
            assert report.resume() is None
            for step in (2, 3, 4):  # a slot that stayed pinned would cost a third
                trainer.save_checkpoint(step, stamped(step), MEMORY).wait()
            assert node.segments() == slots
        assert not list(folder.glob("step-*"))
        assert_same(trainer.load_checkpoint(), stamped(4))
