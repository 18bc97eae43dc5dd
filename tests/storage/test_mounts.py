"""Mounts of object stores, played by refusing system calls and by a mount table in a file."""

import errno
import os

import pytest

from flashckpt import Checkpointer, CheckpointWarning
from flashckpt_proto.storage import local, mounts
from harness import hooks


def refuse(monkeypatch, call, number):
    def refused(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, call, refused)


def test_a_disk_has_no_rename_problem_and_keeps_no_probe(tmp_path):
    assert (mounts.rename_problem(str(tmp_path)), os.listdir(tmp_path)) == (None, [])


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM])
def test_a_refused_rename_is_named_with_its_remedy(tmp_path, monkeypatch, number):
    refuse(monkeypatch, "replace", number)
    problem = mounts.rename_problem(str(tmp_path))
    assert os.strerror(number) in problem and "s3://" in problem and not os.listdir(tmp_path)


def test_a_probe_that_cannot_be_deleted_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        refuse(patch, "replace", errno.ENOSYS)
        refuse(patch, "unlink", errno.EPERM)
        problem = mounts.rename_problem(str(tmp_path))
    (left,) = os.listdir(tmp_path)
    assert left in problem


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO])
def test_other_failures_are_no_rename_problem(tmp_path, monkeypatch, number):
    refuse(monkeypatch, "replace", number)
    assert (mounts.rename_problem(str(tmp_path)), os.listdir(tmp_path)) == (None, [])
    assert mounts.rename_problem(str(tmp_path / "absent")) is None


@pytest.mark.parametrize(
    ("kind", "in_order"), [("fuse.gcsfuse", True), ("fuse", True), ("fuseblk", False), ("nfs4", False)]
)
def test_only_fuse_mounts_are_written_in_order(tmp_path, monkeypatch, node, kind, in_order):
    device = tmp_path.stat().st_dev
    (table := tmp_path / "mountinfo").write_text(
        "20 1 4095:1 / /other rw - fuse.other other rw\n"
        f"21 1 {os.major(device)}:{os.minor(device)} / /a\\040bucket rw shared:1 - {kind} bucket rw\n"
    )
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", str(table))
    (link := node.shm / "link").symlink_to(tmp_path)
    for path in (tmp_path, tmp_path / "not" / "yet", link / "file"):
        assert mounts.writes_in_order(str(path)) == in_order
    assert not mounts.writes_in_order("/proc")


def test_a_job_is_told_of_a_mount_that_cannot_rename_when_it_joins(folder, monkeypatch):
    monkeypatch.setattr(mounts, "_refusal", lambda *_: "Function not implemented")
    with pytest.warns(CheckpointWarning, match="cannot rename.*s3://"):
        Checkpointer(folder).close()


def test_a_large_file_on_a_fuse_mount_is_written_from_start_to_end(tmp_path, monkeypatch):
    def around(name, real, arguments):
        if name in ("pwrite", "ftruncate"):
            calls.append((name, arguments[-1], os.fstat(arguments[0]).st_size))
        return real(*arguments)

    calls, data = [], os.urandom(1 << 20) * 40
    monkeypatch.setattr(local, "os", hooks.Os(around))
    monkeypatch.setattr(local, "writes_in_order", lambda _: True)
    local.LocalFolder(str(tmp_path)).write("file", memoryview(data))
    assert calls
    assert all(name == "pwrite" and offset == size for name, offset, size in calls)
    assert (tmp_path / "file").read_bytes() == data


def test_asking_about_a_mount_never_raises(tmp_path, monkeypatch):
    assert not mounts.writes_in_order("/proc/self/status/below") and not mounts.writes_in_order("a\0b")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", str(tmp_path / "absent"))
    assert not mounts.writes_in_order(str(tmp_path))
