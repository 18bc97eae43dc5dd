"""A copy that fails or is interrupted affects no other save."""

import errno
import threading
from unittest import mock

import pytest
import torch

from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, NoSpaceError
from flashckpt.save.staging.copy_thread import CopyThread
from flashckpt.save.staging.mappings import Mapping
from harness.states import network, train


def test_a_copy_that_got_no_thread_does_not_run_again_later(folder, monkeypatch):
    def start_unless_it_copies(thread, start=threading.Thread.start):
        if thread.name.startswith("flashckpt-copy"):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setenv("FLASHCKPT_THREADS", "2")
    weights = torch.ones(8 << 20)
    with Checkpointer(folder, rescue=False) as ckpt:
        with mock.patch.object(threading.Thread, "start", start_unless_it_copies):
            ckpt.save_checkpoint(1, {"weights": weights}, MEMORY).wait()
        ckpt.save_checkpoint(2, {"weights": weights.fill_(2)}, MEMORY).wait()
        ckpt.restore({"weights": weights}, step=1)
    assert weights.unique().tolist() == [1]


def test_a_full_tmpfs_fails_one_save_however_many_threads_met_it(folder, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_THREADS", "4")
    state = {"weights": torch.ones(8 << 20)}
    with Checkpointer(folder, rescue=False) as ckpt:
        with (
            mock.patch.object(Mapping, "populate", return_value=False),
            mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "full")),
            pytest.raises(NoSpaceError),
        ):
            ckpt.save_checkpoint(1, state, MEMORY)
        ckpt.save_checkpoint(2, state, MEMORY).wait()
        assert ckpt.restore(state).step == 2


@pytest.mark.parametrize("method", ["submit", "wake"])
def test_an_interrupt_as_an_overlapped_copy_starts_holds_nothing_up(folder, monkeypatch, method):
    def interrupt_once(*_):
        patch.undo()
        raise KeyboardInterrupt

    model = network()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with Checkpointer(folder, overlap=True, timeout=30) as ckpt:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CopyThread, method, interrupt_once)
            ckpt.save_checkpoint(1, state, MEMORY)
        train(model, state["optimizer"])
        try:
            ckpt.wait()
        except CheckpointError as error:  # if the copy had been queued, its save is reported as failed
            assert "KeyboardInterrupt" in str(error)
        ckpt.save_checkpoint(2, state, DISK)
    assert (folder / "step-2").is_dir()
