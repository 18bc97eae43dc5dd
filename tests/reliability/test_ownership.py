"""A run belongs to one job, and retention deletes only what that run wrote."""

import codecs
import os
import shutil

import pytest

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning, DamagedError
from flashckpt_agent.disk.pruning import Pruner
from flashckpt_agent.disk.retention import RetentionPolicy
from flashckpt_proto.formats.folder import run_ids
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.storage.local import LocalFolder
from harness import run_ranks, until
from harness.states import assert_same, stamped


def save_steps(folder, *steps, storage=DISK, **options):
    with Checkpointer(folder, **options) as ckpt:
        for step in steps:
            ckpt.save_checkpoint(step, stamped(step), storage).wait()


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*[0-9]"))


def test_a_job_that_a_duplicate_on_another_node_has_ousted_is_told(folder, nodes):
    with Checkpointer(folder, keep_last=2, rescue=False) as first:
        first.save_checkpoint(200, stamped(200)).wait()
        run_ranks(nodes(1), lambda _: save_steps(folder, 1, keep_last=2), group=False)
        for step in (300, 400):
            with pytest.raises(CheckpointError, match="A newer job has started to save"):
                first.save_checkpoint(step, stamped(step)).wait()
    assert steps_in(folder) == [1, 200]


def test_jobs_that_save_only_to_memory_find_out_too(folder, nodes):
    def is_told():
        try:
            first.save_checkpoint(2, stamped(2), MEMORY).wait()
        except CheckpointError as error:
            return "A newer job has started to save" in str(error)

    with Checkpointer(folder, rescue=False) as first:
        first.save_checkpoint(1, stamped(1), MEMORY).wait()
        run_ranks(nodes(1), lambda _: save_steps(folder, 1, storage=MEMORY, rescue=False), group=False)
        until(is_told)


def test_a_job_on_another_node_that_only_restores_ousts_nobody(folder, nodes):
    def evaluate(_):
        with Checkpointer(folder) as ckpt:
            return ckpt.restore(stamped(0)).step

    with Checkpointer(folder) as first:
        first.save_checkpoint(1, stamped(1)).wait()
        assert run_ranks(nodes(1), evaluate, group=False) == [1]
        first.save_checkpoint(2, stamped(2)).wait()
    assert steps_in(folder) == [1, 2]


def test_a_step_that_is_copied_in_from_another_run_takes_nothing_over(folder, tmp_path):
    for _ in range(4):  # so that its attempt is the higher one
        save_steps(tmp_path / "other", 9)
    with Checkpointer(folder, keep_last=1) as ckpt:
        ckpt.save_checkpoint(1, stamped(1)).wait()
        shutil.copytree(tmp_path / "other/step-9", folder / "step-9")
        ckpt.save_checkpoint(2, stamped(2)).wait()
        with pytest.raises(CheckpointError, match="holds a save of another run"):
            ckpt.save_checkpoint(9, stamped(-9)).wait()
        ckpt.save_checkpoint(3, stamped(3)).wait()
    assert steps_in(folder) == [3, 9]
    with Checkpointer(folder) as ckpt:
        with pytest.warns(CheckpointWarning, match="step-9, which another run wrote"):
            assert ckpt.restore(stamped(0)).step == 3
        ckpt.restore(state := stamped(0), folder="step-9")
    assert_same(state, stamped(9))


def test_a_step_of_a_copy_of_the_run_takes_nothing_over(folder, tmp_path):
    save_steps(folder, 1)
    shutil.copytree(folder, fork := tmp_path / "fork")
    save_steps(folder, 100)
    save_steps(fork, 7, 8, 9)
    shutil.copytree(fork / "step-9", folder / "step-9")
    with Checkpointer(folder, keep_last=1) as ckpt:
        with pytest.warns(CheckpointWarning, match="step-9, which another run wrote"):
            assert ckpt.restore(stamped(0)).step == 100
        ckpt.save_checkpoint(101, stamped(101))
    assert steps_in(folder) == [9, 101]


def test_a_save_does_not_replace_an_older_step_of_another_run(folder, tmp_path):
    save_steps(tmp_path / "other", 4)
    save_steps(folder, 1)
    (tmp_path / "other/step-4").rename(folder / "step-4")
    with Checkpointer(folder, rescue=False) as ckpt, pytest.raises(CheckpointError, match="another run"):
        ckpt.save_checkpoint(4, stamped(-4)).wait()
    assert_same(flashckpt.load(folder / "step-4"), stamped(4))


def test_a_duplicate_that_saves_late_leaves_the_saves_that_it_never_saw(folder):
    first, late = Checkpointer(folder), Checkpointer(folder, keep_last=2)
    assert late.restore(stamped(0)) is None
    with first:
        for step in (200, 300):
            first.save_checkpoint(step, stamped(step)).wait()
    with pytest.warns(CheckpointWarning, match="Another job saved step 300"), late:
        for step in (1, 2, 3):
            late.save_checkpoint(step, stamped(step)).wait()
    assert steps_in(folder) == [2, 3, 200, 300]


def test_a_link_that_a_save_replaces_steps_aside(folder, tmp_path):
    save_steps(folder, 5)
    (folder / "step-5").symlink_to(archive := (folder / "step-5").rename(tmp_path / "archive"))
    save_steps(folder, 5)
    assert (folder / "step-5.archived").readlink() == archive


@pytest.mark.parametrize("later_steps", [(2, 3), (1,)], ids=["it expires", "it is saved again"])
def test_of_a_step_that_was_archived_and_linked_back_only_the_link_goes(folder, tmp_path, later_steps):
    save_steps(folder, 1)
    (folder / "step-1").symlink_to(archive := (folder / "step-1").rename(tmp_path / "archive"))
    files = sorted(os.listdir(archive))
    save_steps(folder, *later_steps, keep_last=2)
    assert (steps_in(folder), sorted(os.listdir(archive))) == (list(later_steps), files)
    assert_same(flashckpt.load(archive), stamped(1))


def test_a_dead_link_is_no_fresh_start_and_is_not_passed_over_in_silence(folder, tmp_path):
    folder.mkdir()
    (folder / "step-5").symlink_to(tmp_path / "not mounted")
    with Checkpointer(folder) as ckpt:
        with pytest.raises(DamagedError, match="step-5 is a link to something that is not there"):
            ckpt.restore(stamped(0))
        ckpt.save_checkpoint(1, stamped(1))
        with pytest.warns(CheckpointWarning, match="step-5 is a link"):
            assert ckpt.restore(stamped(0)).step == 1


def test_one_step_that_cannot_be_removed_keeps_no_other_and_the_trainer_is_warned(folder):
    save_steps(folder, 1, 2)
    (data,) = folder.glob("step-1/*.distcp")
    data.unlink()
    data.mkdir()  # which even root cannot unlink
    with pytest.warns(CheckpointWarning, match=r"were not removed.*step-1"):
        save_steps(folder, 3, keep_last=1)
    assert steps_in(folder) == [1, 3]


@pytest.mark.parametrize("change", [lambda data: data.replace(b"\n", b"\r\n"), codecs.BOM_UTF8.__add__])
def test_a_manifest_that_went_through_a_text_tool_is_read(folder, change):
    save_steps(folder, 1)
    (manifest,) = folder.glob("step-1/*.json")
    manifest.write_bytes(change(manifest.read_bytes()))
    assert_same(flashckpt.load(folder), stamped(1))


def test_a_manifest_without_its_last_newline_is_told_so(folder):
    save_steps(folder, 1)
    (manifest,) = folder.glob("step-1/*.json")
    manifest.write_bytes(manifest.read_bytes().rstrip())
    with pytest.raises(DamagedError, match="lost the newline at its end"):
        flashckpt.load(folder)


def test_a_folder_that_a_cached_look_up_hides_is_waited_for(tmp_path, monkeypatch):
    def hidden_at_first(look):
        return lambda path: next(answers, True) and look(path)

    (tmp_path / "step-1").mkdir()
    answers = iter([False] * 3)
    for name in ("lexists", "isdir"):
        monkeypatch.setattr(os.path, name, hidden_at_first(getattr(os.path, name)))
    LocalFolder(str(tmp_path / "step-1")).make()
    assert next(answers, None) is None


def test_a_step_that_another_node_removes_at_the_same_moment_is_no_failure(folder, monkeypatch):
    def sync_after_the_other_node(step):
        shutil.rmtree(folder / "step-1", ignore_errors=True)
        sync(step)

    save_steps(folder, 1, 2)
    sync, seal = LocalFolder.sync, pb.Seal(run_id=run_ids(LocalFolder(str(folder)))[0], attempt=1, sequence=2)
    monkeypatch.setattr(LocalFolder, "sync", sync_after_the_other_node)
    monkeypatch.setattr(LocalFolder, "claim", lambda *_: True)
    Pruner(LocalFolder(str(folder))).prune(RetentionPolicy(keep_last=1), seal, [])
    assert steps_in(folder) == [2]
