"""Saves that name their own folder."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError, CheckpointWarning
from flashckpt.cli.listing import read_catalog
from flashckpt_proto.errors import AbsentError, UsageError
from harness import run_ranks
from harness.nodes import until
from harness.ranks import die
from harness.states import assert_same, stamped

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def listed(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "_flashckpt")


def test_folders_share_the_slots_and_stock_pytorch_reads_each(node, folder):
    names = ["checkpoint-1", "100% é", "iter_3/weights", "step-4"]
    with Checkpointer(folder) as ckpt:
        for step, name in enumerate(names, 1):
            ckpt.save_checkpoint(step, stamped(step), folder=folder / name if step % 2 else name).wait()
        assert len(node.segments()) == 2
        assert ckpt.steps() == [1, 2, 3, 4]
        for step, name, source in [(4, names[3], "memory"), (3, names[2], "memory"), (1, names[0], "disk")]:
            restored = ckpt.restore(state := stamped(0), folder=name)
            assert (restored.step, restored.source, restored.folder) == (step, source, name)
            assert_same(state, stamped(step))
    for step, name in enumerate(names, 1):
        dcp.load(state := stamped(0), storage_reader=dcp.FileSystemReader(folder / name))
        assert_same(state, stamped(step))
    assert_same(flashckpt.load(folder), stamped(4))
    assert [entry.step for entry in read_catalog(str(folder)).saves()] == [1, 2, 3, 4]


def test_a_memory_save_is_rescued_into_its_folder(node, folder):
    def crash(rank):
        Checkpointer(folder).save_checkpoint(5, stamped(5, rank), MEMORY, folder="five").wait()
        torch.distributed.barrier()
        die()

    def resume(rank):
        with Checkpointer(folder) as ckpt:
            restored = ckpt.restore(state := stamped(0))
        assert_same(state, stamped(5, rank))
        return restored.folder, restored.source

    run_ranks(2, crash)
    until(lambda: list(folder.glob("five/*.manifest.json")))
    assert run_ranks(2, resume) == [("five", "memory")] * 2
    assert run_ranks(2, resume) == [("five", "disk")] * 2


def test_memory_does_not_bring_back_a_deleted_folder(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), folder="a").wait()
        ckpt.save_checkpoint(2, stamped(2), MEMORY, folder="b").wait()
        ckpt.save_checkpoint(3, stamped(3), folder="c").wait()
        shutil.rmtree(folder / "c")
        with pytest.raises(AbsentError, match="c has no save"):
            ckpt.load_checkpoint(folder="c")
        assert_same(ckpt.load_checkpoint(), stamped(1))
    assert listed(folder) == ["a"]


def test_a_replaced_folder_is_read_as_it_now_is(folder, tmp_path):
    with Checkpointer(tmp_path / "other") as other:  # the same id, step and name, in another run
        other.save_checkpoint(1, stamped(7), folder="last")
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), folder="last").wait()
        shutil.rmtree(folder / "last")
        shutil.copytree(tmp_path / "other/last", folder / "last")
        assert_same(ckpt.load_checkpoint(folder="last"), stamped(7))
        ckpt.save_checkpoint(2, stamped(2), folder="last").wait()
        with pytest.warns(UserWarning):
            dcp.save(stamped(9), checkpoint_id=folder / "last")
        with pytest.raises(CheckpointError, match="overwritten by another program"):
            ckpt.load_checkpoint(folder="last")


def test_a_fresh_start_beside_checkpoints_of_other_names_says_so(folder, tmp_path):
    with Checkpointer(tmp_path / "other") as other:
        other.save_checkpoint(2, stamped(2))
    shutil.copytree(tmp_path / "other" / "step-2", folder / "best")
    dcp.save(stamped(3), checkpoint_id=folder / "step-003")
    (folder / "logs").mkdir()
    (folder / "notes.txt").touch()
    state = stamped(0)
    with Checkpointer(folder) as ckpt:
        with pytest.warns(CheckpointWarning, match=r"fresh start.*: best, step-003\. .* folder="):
            assert ckpt.restore(state) is None
        for step, name in [(2, "best"), (3, "step-003")]:
            assert ckpt.restore(state, folder=name).step == step
            assert_same(state, stamped(step))


def test_a_higher_save_of_another_run_does_not_swallow_ours(folder, tmp_path):
    with Checkpointer(tmp_path / "other") as other:
        other.save_checkpoint(1, stamped(7), folder="last")
    shutil.copytree(tmp_path / "other/last", folder / "last")
    with Checkpointer(folder, rescue=False) as ckpt, pytest.raises(CheckpointError, match="another run"):
        ckpt.save_checkpoint(1, stamped(1), folder="last").wait()


def test_retention_takes_only_our_files_from_the_folders_that_we_named(folder):
    with Checkpointer(folder, keep_last=1) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), folder="a1").wait()
        shutil.copytree(folder / "a1", folder / "best")
        (folder / "a1/notes.txt").touch()
        for step, name in enumerate(["b2", "c3", "c3", "d4"], 2):
            ckpt.save_checkpoint(step, stamped(step), folder=name).wait()
        assert_same(ckpt.load_checkpoint(folder="best"), stamped(1))
    assert (listed(folder), listed(folder / "a1")) == (["a1", "best", "d4"], ["notes.txt"])
    assert len(listed(folder / "_flashckpt/folders")) <= 2


def test_an_entry_cannot_lead_outside_the_run(folder, tmp_path):
    with Checkpointer(folder, keep_last=1) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), folder="a").wait()
        (folder / "a").rename(tmp_path / "outside")
        (folder / "_flashckpt/folders/1-1...%2Foutside").touch()
        ckpt.save_checkpoint(2, stamped(2), folder="b").wait()
    assert_same(flashckpt.load(tmp_path / "outside"), stamped(1))


def test_a_folder_that_cannot_be_the_saves_is_refused(folder, tmp_path):
    with Checkpointer(folder) as ckpt:
        for name in ("", "..", "a/../../b", tmp_path, folder, "_flashckpt", "step-2", "x" * 201, "a\nb", 3):
            with pytest.raises(UsageError, match="folder"):
                ckpt.save_checkpoint(1, stamped(1), folder=name)
    assert listed(folder) == []


def test_ranks_that_name_different_folders_fail_the_save(folder):
    def save(rank):
        with Checkpointer(folder) as ckpt, pytest.raises(CheckpointError, match="as 'rank"):
            ckpt.save_checkpoint(1, stamped(1), folder=f"rank{rank}").wait()

    run_ranks(2, save)
    assert listed(folder) == []
