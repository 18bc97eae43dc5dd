"""Reads from disk that bypass the page cache."""

import errno
import fcntl
import os
import random

import pytest
import torch

import flashckpt
from flashckpt import Checkpointer
from flashckpt_proto.storage.local import FileSource
from harness import run_ranks
from harness.states import assert_same


def spy_on_reads(patch=setattr, refuse=False):
    """Whether each read from now on is direct."""
    direct, preadv = [], os.preadv

    def spying(fd, *arguments):
        direct.append(bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
        if refuse and direct[-1]:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(fd, *arguments)

    patch(os, "preadv", spying)
    return direct


@pytest.fixture(autouse=True)
def direct_io(tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no direct I/O")


@pytest.mark.parametrize("refuse", [False, True])
def test_any_range_reads_the_same_with_or_without_direct_io(tmp_path, monkeypatch, refuse):
    chance = random.Random(0)
    (tmp_path / "file").write_bytes(data := chance.randbytes(10_000_123))
    source, direct = FileSource(str(tmp_path / "file")), spy_on_reads(monkeypatch.setattr, refuse)
    source.bypass_cache()
    for start, end in [(0, len(data)), (4095, 4096 + (4 << 20)), (8192, 2 << 20), (7_777_777, len(data))]:
        cuts = [start, start, *sorted(chance.sample(range(start, end), 100)), end]
        buffers = [memoryview(bytearray(high - low)) for low, high in zip(cuts, cuts[1:])]  # noqa: RUF007
        source.read_into(start, buffers)
        assert b"".join(buffers) == data[start:end]
    assert direct == [True, *[not refuse] * (len(direct) - 1)]
    with pytest.raises(OSError, match="ends before byte 10000124"):
        source.read_into(9_000_000, [memoryview(bytearray(2_000_000))])


def test_only_a_part_that_no_other_rank_reads_bypasses_the_cache(tmp_path):
    def run(rank):
        direct, state, found = spy_on_reads(), {"weights": torch.arange(2e6)}, []
        for replicated in ("none", "all"):
            with Checkpointer(tmp_path / replicated, replicated=replicated) as ckpt:
                ckpt.save_checkpoint(1, state)
            direct.clear()
            assert_same(flashckpt.load(tmp_path / replicated), state)
            found.append(any(direct))
        return found

    assert run_ranks(2, run) == [[True, False]] * 2
