"""Rollbacks, removals, pins, and what retention does with the saves that a run has left behind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import flashckpt
from flashckpt import DISK, MEMORY, AbsentError, Checkpointer, CheckpointWarning
from flashckpt.cli import going_back
from flashckpt_proto.catalog import marks
from flashckpt_proto.errors import CheckpointError, UsageError
from flashckpt_proto.storage import open_folder
from flashckpt_proto.storage.local import LocalFolder
from harness import run_ranks, until


def state(step):
    return {"w": torch.full((4,), float(step))}


def save(ckpt, *steps, storage=DISK):
    for step in steps:
        ckpt.save_checkpoint(step, state(step), storage).wait()


def on_disk(folder):
    return sorted(int(name[5:]) for name in os.listdir(folder) if name.startswith("step-"))


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "flashckpt", *map(str, arguments)], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def test_abandoned_saves_go_before_the_one_that_was_returned_to(folder):
    with Checkpointer(folder, keep_last=3) as ckpt:
        save(ckpt, 100, 200, 300)
        ckpt.restore(state(0), 100)
        assert ckpt.latest().step == 300
        for step, left in ((150, [100, 150, 300]), (160, [100, 150, 160]), (170, [150, 160, 170])):
            save(ckpt, step)
            assert on_disk(folder) == left


def test_a_rollback_covers_memory_and_peers_and_can_be_undone(nodes, folder):
    def train(_):
        ckpt = Checkpointer(folder, replicas=1, rescue=False)
        save(ckpt, 1, 2, 3)
        save(ckpt, 4, 5, storage=MEMORY)
        dist.barrier()
        ckpt.abort()

    def resume(_, go_on=False):
        ckpt = Checkpointer(folder, replicas=1, rescue=False)
        step = ckpt.restore(found := state(0)).step
        assert found["w"][0] == step
        if go_on:
            save(ckpt, step + 1, storage=MEMORY)
        dist.barrier()
        ckpt.abort()
        return step

    machines = nodes(2)
    run_ranks(machines, train)
    assert command("rollback", folder, "--step", 2)[0] == 0
    assert run_ranks(machines, resume) == [2, 2] and on_disk(folder) == [1, 2, 3]
    assert flashckpt.load(folder)["w"][0] == 2
    assert "abandoned" in command("ls", folder)[1].splitlines()[-1]
    going_back.rollback(str(folder), 3)
    assert run_ranks(machines, resume, True) == [3, 3]
    assert run_ranks(machines, resume) == [4, 4]


def test_a_second_rollback_does_not_revive_the_first_ones_branch(folder):
    for steps, target in (((100, 200, 300), 100), ((150, 160), 150)):
        with Checkpointer(folder) as ckpt:
            save(ckpt, *steps)
        going_back.rollback(str(folder), target)
    going_back.remove(str(folder), 150)
    assert flashckpt.load(folder)["w"][0] == 100


def test_a_rollback_refuses_a_run_that_trains_and_a_step_that_is_not_there(folder, monkeypatch):
    with Checkpointer(folder) as ckpt:
        save(ckpt, 1, 2)
        code, text = command("rollback", folder, "--step", 1)
        assert code == 1 and "End it first" in text
        until(lambda: list(folder.glob("_flashckpt/journal/*.json")))
        with (
            monkeypatch.context() as on_another_node,
            pytest.raises(CheckpointError, match=r"A job on .* saved"),
        ):
            on_another_node.setattr(going_back, "_in_memory", lambda _: [])
            on_another_node.setattr(going_back.socket, "gethostname", lambda: "login")
            going_back.rollback(str(folder), 1)
        save(ckpt, 3)
    with pytest.raises(AbsentError, match=r"It has 1, 2, 3"):
        going_back.rollback(str(folder), 7)
    with pytest.raises(UsageError, match=r"folder above"):
        going_back.rollback(str(folder / "step-1"), 1)


@pytest.mark.parametrize("removals_before_the_crash", [0, 1, 2, 3, 99])
def test_a_removed_step_stays_away_wherever_the_command_stops(folder, monkeypatch, removals_before_the_crash):
    ckpt = Checkpointer(folder, rescue=False)
    save(ckpt, 6, 7)
    ckpt.abort()
    budget, real = iter(range(removals_before_the_crash)), LocalFolder.remove
    with monkeypatch.context() as patched, pytest.raises(StopIteration):
        patched.setattr(LocalFolder, "remove", lambda self, name: (next(budget), real(self, name)))
        going_back.remove(str(folder), 7)
        raise StopIteration
    with Checkpointer(folder, rescue=False) as ckpt:
        assert ckpt.restore(state(0)).step == 6 and ckpt.steps() == [6]
        going_back.remove(str(folder), 7)
        assert on_disk(folder) == [6]
        save(ckpt, 7)
        assert ckpt.restore(state(0)).step == 7


def test_a_step_that_is_only_in_memory_can_be_removed(folder):
    ckpt = Checkpointer(folder, rescue=False)
    save(ckpt, 1, 2, storage=MEMORY)
    ckpt.abort()
    assert command("rm", folder, "--step", 2)[0] == 0
    with Checkpointer(folder) as ckpt:
        assert ckpt.restore(state(0)).step == 1


def test_a_pruned_save_that_is_still_in_memory_is_written_again_for_a_pin(folder):
    with Checkpointer(folder, keep_last=1) as ckpt:
        save(ckpt, 1, 2)
        ckpt.pin(1)
        assert on_disk(folder) == [1, 2]


def test_close_writes_a_pruned_save_again_once_it_is_the_newest(folder):
    ckpt = Checkpointer(folder, keep_last=1)
    save(ckpt, 1, 2)
    ckpt.abort()
    assert command("rm", folder, "--step", 2)[0] == 0
    with Checkpointer(folder, keep_last=1) as ckpt, pytest.warns(CheckpointWarning, match="came from memory"):
        assert ckpt.restore(state(0)).step == 1
    assert on_disk(folder) == [1]


def test_pinned_saves_stay_and_do_not_count(nodes, folder):
    def job(rank):
        with Checkpointer(folder, keep_last=2) as ckpt:
            save(ckpt, 1)
            ckpt.pin(1)
            save(ckpt, 2, storage=MEMORY)
            ckpt.pin(2)
            with pytest.raises(AbsentError):
                ckpt.pin(3)
            save(ckpt, 3, 4, 5, 6)
            dist.barrier()
            assert on_disk(folder) == [1, 2, 5, 6]
            ckpt.unpin(1)
            save(ckpt, 7)

    run_ranks(nodes(2), job)
    assert on_disk(folder) == [2, 6, 7]
    with pytest.raises(CheckpointError, match=r"is pinned"):
        going_back.remove(str(folder), 2)
    assert command("pin", folder, "--step", 6)[0] == command("unpin", folder, "--step", 2)[0] == 0
    with Checkpointer(folder, keep_last=1) as ckpt:
        save(ckpt, 8)
    assert on_disk(folder) == [6, 8]


@pytest.mark.parametrize("was_pinned", [False, True])
def test_a_pin_that_loses_to_pruning_leaves_the_pins_as_they_were(folder, monkeypatch, was_pinned):
    with Checkpointer(folder) as ckpt:
        save(ckpt, 1)
        if was_pinned:
            ckpt.pin(1)
    monkeypatch.setattr(marks, "escapes_pruning", lambda _: False)
    with pytest.raises(AbsentError, match="just been pruned"):
        going_back.pin(str(folder), 1)
    assert (1 in marks.read(open_folder(folder)).pinned) == was_pinned


@pytest.mark.long
def test_the_example_goes_back_past_a_loss_spike(folder):
    example = Path(__file__).parents[2] / "examples/loss_spike.py"
    printed = subprocess.run(
        [sys.executable, example, folder], capture_output=True, text=True, check=True
    ).stdout
    assert printed.count("back to step") == 1 and float(printed.split()[-1]) < 0.01
    code, text = command("report", folder)
    assert code == 0 and "1 incident" in text and "the run went back" in text
