"""A restore starts afresh, or takes an older save, in silence only when there is no sign of a newer one."""

import errno
import os
import shutil
import signal
import zlib

import pytest

from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning, NoSpaceError, UsageError
from flashckpt_proto.storage import local
from harness import hooks, until
from harness.states import assert_same, stamped


def save_steps(folder, *steps):
    with Checkpointer(folder) as ckpt:
        for step in steps:
            ckpt.save_checkpoint(step, stamped(step))


def restored_step(folder):
    with Checkpointer(folder) as ckpt:
        return (restored := ckpt.restore(stamped(0))) and restored.step


def crash_after_a_save(folder):
    ckpt = Checkpointer(folder)
    ckpt.save_checkpoint(7, stamped(7), DISK).wait()
    ckpt.abort()


def test_a_share_that_is_not_mounted_while_the_agent_holds_its_saves(tmp_path):
    crash_after_a_save(tmp_path / "share/run")
    (tmp_path / "share").rename(tmp_path / "out of sight")
    with pytest.warns(CheckpointWarning, match="memory holds step 7 .* not mounted"):
        assert restored_step(tmp_path / "share/run") is None


def test_a_run_that_was_moved_is_named_and_one_that_was_deleted_is_not(folder, tmp_path):
    crash_after_a_save(folder)
    folder.rename(tmp_path / "old")
    with pytest.warns(CheckpointWarning, match=f"memory holds step 7 .* now {tmp_path / 'old'}"):
        assert restored_step(folder) is None
    shutil.rmtree(tmp_path / "old")
    assert restored_step(folder) is None


def test_a_path_that_is_one_level_too_high(folder):
    save_steps(folder / "gpt", 1)
    with pytest.warns(CheckpointWarning, match="other runs in it: gpt"):
        assert restored_step(folder) is None


@pytest.mark.parametrize("name", ["step-2.bak", "best", "step_2"])
def test_a_newest_step_that_was_renamed(folder, name):
    save_steps(folder, 1, 2)
    shutil.copytree(folder / "step-2", folder / "a copy")
    assert restored_step(folder) == 2
    shutil.rmtree(folder / "a copy")
    (folder / "step-2").rename(folder / name)
    with pytest.warns(CheckpointWarning, match=f"step 2, which was renamed to {name}"):
        assert restored_step(folder) == 1


@pytest.mark.parametrize("copied", ["*.distcp", "*.rank-0.*", "nothing"])
def test_a_run_whose_newest_step_was_half_copied(folder, tmp_path, copied):
    save_steps(tmp_path / "source", 1, 2)
    shutil.copytree(tmp_path / "source", folder)
    for file in set((folder / "step-2").iterdir()).difference(folder.glob(f"step-2/{copied}")):
        file.unlink()
    with pytest.warns(CheckpointWarning, match="step-2, which has no manifest"):
        assert restored_step(folder) == 1


def test_a_step_of_another_run_that_is_half_copied_in_is_named_and_not_pruned(folder, tmp_path):
    save_steps(tmp_path / "source", 5)
    shutil.copytree(
        tmp_path / "source/step-5", folder / "step-5", ignore=shutil.ignore_patterns(".*", "*.json")
    )
    with pytest.warns(CheckpointWarning, match="fresh start, after passing over .*step-5"):
        assert restored_step(folder) is None
    save_steps(folder, 1)
    assert len(os.listdir(folder / "step-5")) == 2


def test_a_job_that_starts_on_a_disk_without_inodes_saves_once_there_are_some(folder, monkeypatch):
    def full(name, real, arguments):
        if name == "open" and arguments[1] & os.O_CREAT:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    save_steps(folder, 1)
    with monkeypatch.context() as patch:
        patch.setattr(local, "os", hooks.Os(full))
        ckpt, overtaken = Checkpointer(folder), Checkpointer(folder)
        with pytest.raises(NoSpaceError, match="No space"):
            ckpt.save_checkpoint(2, stamped(2), MEMORY)
    with ckpt, overtaken:
        assert ckpt.restore(stamped(0)).step == 1
        ckpt.save_checkpoint(2, stamped(2)).wait()
        save_steps(folder, 3)
        with pytest.raises(CheckpointError, match="another job has opened the run since"):
            overtaken.save_checkpoint(2, stamped(2), MEMORY)
    assert restored_step(folder) == 3


@pytest.mark.parametrize("below", ["", "gpt"])
def test_a_folder_behind_a_dead_link_is_refused_and_not_made(tmp_path, below):
    (tmp_path / "runs").symlink_to(tmp_path / "share/runs")
    with pytest.raises(UsageError, match=r"runs is a link to .* which is not there"):
        Checkpointer(tmp_path / "runs" / below)
    assert not (tmp_path / "share").exists()


def test_latest_warns_of_the_signs_that_a_restore_does(folder):
    save_steps(folder / "gpt", 1)
    with Checkpointer(folder) as ckpt, pytest.warns(CheckpointWarning, match="other runs in it: gpt"):
        assert ckpt.latest() is None


@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
def test_a_signal_handlers_error_is_not_taken_for_damage(folder, monkeypatch, kind):
    def handler(*_):
        raise kind("the alarm")

    def alarmed(*_):
        signal.raise_signal(signal.SIGUSR1)

    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1)).wait()
        ckpt.save_checkpoint(2, stamped(2), MEMORY).wait()
        earlier = signal.signal(signal.SIGUSR1, handler)
        try:
            with monkeypatch.context() as patch, pytest.raises(kind, match="the alarm"):
                if kind is TimeoutError:
                    patch.setattr(local.FileSource, "read_into", alarmed)
                else:
                    patch.setattr(zlib, "decompressobj", alarmed)
                ckpt.restore(stamped(0))
        finally:
            signal.signal(signal.SIGUSR1, earlier)


def test_a_rotten_slot_is_reported_to_the_next_job_and_then_forgotten(folder, node):
    save_steps(folder, 1)
    crashed = Checkpointer(folder)
    crashed.save_checkpoint(2, stamped(2), MEMORY).wait()
    crashed.restore(stamped(0))  # so that its checksums have been taken
    for segment in node.segments():
        with segment.open("r+b") as file:
            file.seek(100_000)
            file.write(b"rot")
    crashed.abort()
    with Checkpointer(folder) as ckpt, pytest.warns(CheckpointWarning, match="step 2.*checksum"):
        assert_same(ckpt.load_checkpoint(), stamped(1))
    until(lambda: not node.segments())
    assert restored_step(folder) == 1
