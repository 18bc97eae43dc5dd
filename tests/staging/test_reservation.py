"""A slot that is reserved ahead costs nothing until the copy starts, and a new one is filled by `pwrite`."""

import errno
import os

import pytest
import torch

from flashckpt import MEMORY, Checkpointer, CheckpointError, NoSpaceError
from flashckpt.save.staging import mappings
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto.formats import slot as header
from harness.states import assert_same, stamped


@pytest.fixture
def reserve_calls(monkeypatch):
    """The slot files that calls of Reserve have returned."""
    files, reserve = [], AgentClient.reserve
    monkeypatch.setattr(AgentClient, "reserve", lambda *given: files.append(reserve(*given)) or files[-1])
    return files


def save(ckpt, *steps):
    for step in steps:
        ckpt.save_checkpoint(step, stamped(step), MEMORY)
        ckpt.wait()


def test_only_the_first_save_calls_reserve_and_the_save_before_the_last_stays(folder, reserve_calls):
    with Checkpointer(folder, rescue=False) as ckpt:
        save(ckpt, 1, 2, 3)
        assert_same(ckpt.load_checkpoint(2), stamped(2))  # its slot has the ticket for step 4
        save(ckpt, 4)
        assert_same(ckpt.load_checkpoint(), stamped(4))
    assert len(reserve_calls) == 1


def test_an_agent_that_looks_at_a_slot_in_the_middle_of_a_claim_lets_the_claim_succeed(
    folder, monkeypatch, reserve_calls
):
    write, looks = header.write_to_file, []

    def write_and_let_the_agent_look(*arguments):
        write(*arguments)
        looks.append(AgentClient().status())  # as a scan, a checksum or another rank's seal would

    monkeypatch.setattr(header, "write_to_file", write_and_let_the_agent_look)
    with Checkpointer(folder, rescue=False) as ckpt:
        save(ckpt, 1, 2, 3)
        assert_same(ckpt.load_checkpoint(), stamped(3))
    assert (len(looks), len(reserve_calls)) == (2, 1)


def test_a_ticket_is_of_no_use_once_a_newer_job_has_saved(folder):
    old = Checkpointer(folder, rescue=False)
    save(old, 1, 2)
    with Checkpointer(folder, rescue=False) as new:
        save(new, 7)
        with pytest.raises(CheckpointError, match="A newer job has started"):
            save(old, 3)
        assert_same(new.load_checkpoint(), stamped(7))
        old.abort()


def test_a_ticket_ends_with_its_agent(folder, node, reserve_calls):
    with Checkpointer(folder, rescue=False) as ckpt:
        for step in (1, 2, 3, 4):
            if step == 3:
                node.kill_agent()
            save(ckpt, step)
        assert_same(ckpt.load_checkpoint(), stamped(4))
    assert len(reserve_calls) == 2


def test_a_state_that_has_outgrown_the_tickets_slot_asks_for_a_larger_one(folder):
    with Checkpointer(folder, rescue=False) as ckpt:
        save(ckpt, 1, 2)
        ckpt.save_checkpoint(3, stamped(3, size=2_000_000), MEMORY)
        assert_same(ckpt.load_checkpoint(), stamped(3, size=2_000_000))


@pytest.mark.parametrize("is_service", [False, True])
def test_a_first_save_allocates_its_own_pages_unless_the_agent_is_a_service(
    folder, node, reserve_calls, is_service
):
    if is_service:
        node.start_agent()
    state = {"large": torch.randn(300_000), "small": torch.randn(9), "strided": torch.randn(300, 200).T}
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        assert [file.sparse for file in reserve_calls] == [not is_service]
        status = os.stat(reserve_calls[0].path)
        assert status.st_blocks * 512 >= status.st_size  # after the seal, no touch can end in SIGBUS
        assert_same(ckpt.load_checkpoint(), state)


@pytest.mark.parametrize("kernel_can_populate", [True, False])
def test_several_threads_fill_a_new_slot(folder, monkeypatch, kernel_can_populate):
    monkeypatch.setenv("FLASHCKPT_THREADS", "3")
    if not kernel_can_populate:
        monkeypatch.setattr(mappings, "_MADV_POPULATE_WRITE", -1)
    state = {"odd": torch.randn(9), "large": torch.randn(7_000_001), "other": torch.randn(100_003)}
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        assert_same(ckpt.load_checkpoint(), state)


def test_shared_memory_that_fills_up_during_a_first_save_is_an_error_and_the_next_save_works(
    folder, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Checkpointer(folder, rescue=False) as ckpt:
        with monkeypatch.context() as patch, pytest.raises(NoSpaceError, match="FLASHCKPT_SHM_DIR"):
            patch.setattr(mappings.os, "pwrite", full)
            save(ckpt, 1)
        save(ckpt, 2)
        assert_same(ckpt.load_checkpoint(), stamped(2))
