"""The launcher with the real Checkpointer and agent. `train.py` checks its own state at every step."""

import errno
import os
import signal
import subprocess

import pytest
import torch

import flashckpt
from harness.nodes import ended, until


def assert_on_disk(folder, step):
    assert torch.equal(flashckpt.load(folder / f"step-{step}")["count"], torch.full([50_000], step))


def test_training_outlasts_a_worker_and_the_agent_and_its_last_line_is_saved(launch, node, folder, tmp_path):
    run = launch("--nproc-per-node=2", "--max-restarts=2", "train.py", "--end=last-line", "--pause", 4, 7)
    run.expect("paused .* before=4", 2)
    run.kill_worker(rank=1)
    run.expect(r"restart 1: rank 1 was killed by SIGKILL; resumed step 3 from memory; \d+\.\d s lost$")
    (tmp_path / "go-4").touch()
    run.expect("paused .* before=7", 2)
    (agent,) = node.kill_agent()
    run.kill_worker(rank=0, start=2)
    run.expect(rf"the agent \(pid {agent}\) is gone; a new one")
    run.expect("restart 2: rank 0 was killed by SIGKILL; resumed step 6 from memory")
    (tmp_path / "go-7").touch()
    run.succeeds()
    node.wipe()
    assert_on_disk(folder, 9)


@pytest.mark.long
def test_a_new_launcher_resumes_where_a_killed_one_was(launch, folder):
    first = launch("train.py", "--pause", 4)
    first.expect("paused")
    first.process.kill()
    until(lambda: ended(first.pid_of()))
    second = launch("train.py")
    second.expect("started rank=0 resumed=3")
    second.succeeds()
    assert_on_disk(folder, 9)


def test_a_preemption_writes_the_newest_save_although_a_worker_is_stuck(launch, node, folder):
    run = launch("--nproc-per-node=2", "--grace-period=60", "--shutdown-timeout=1", "train.py", "--pause", 4)
    run.expect("paused", 2)
    for rank in (0, 1):  # both, or the agent would rescue the save for the one that dies
        os.kill(run.pid_of(rank), signal.SIGSTOP)
    run.process.terminate()
    assert run.wait() == 1
    run.expect("rank 1 did not exit in time and is killed")
    node.wipe()
    assert_on_disk(folder, 3)


def test_the_launcher_outstays_its_workers_until_the_disk_has_the_save(launch, node, folder):
    node.start_agent()
    node.hold_disk()
    run = launch("train.py", "--steps=1", "--end=abrupt")
    until(lambda: ended(run.pid_of()))
    node.wait_until_disk_is_held()
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(1)
    node.release_disk()
    run.succeeds()
    node.wipe()
    assert_on_disk(folder, 1)


@pytest.mark.parametrize("end", ["last-line", pytest.param("abrupt", marks=pytest.mark.long)])
def test_a_failed_disk_save_fails_the_command(launch, node, end):
    node.start_agent()
    node.fail_disk(errno.ENOSPC)
    run = launch("train.py", "--steps=1", f"--end={end}")
    assert run.wait() == 1
    run.expect("the disk is not up to date: .*No space left")


@pytest.mark.long
def test_the_grace_period_holds_against_a_stuck_worker_and_a_stuck_disk(launch, node, folder):
    node.start_agent()
    node.hold_disk()
    run = launch("--grace-period=2", "train.py", "--pause", 4)
    run.expect("paused")
    os.kill(run.pid_of(), signal.SIGSTOP)
    run.process.send_signal(signal.SIGUSR1)
    assert run.wait() == 1
    run.expect("rank 0 did not exit in time(?:.*\n)+.*leaving before the disk is up to date")
    node.release_disk()
    until((folder / "step-3" / ".metadata").exists)


@pytest.mark.long
def test_two_preempted_nodes_commit_one_save_and_resume_from_it(launch, rendezvous, nodes, folder):
    def start(*flags):
        return [launch(*rendezvous("static", 2, i), "train.py", *flags, node=pair[i]) for i in (0, 1)]

    pair = nodes(2)
    runs = start("--pause", 4)
    for run in runs:
        run.expect("paused")
    for run in runs:
        run.process.terminate()
    assert [run.wait() for run in runs] == [1, 1]
    for node in pair:
        node.wipe()
    for run in start():
        run.expect("resumed=3")
        run.succeeds()
    assert_on_disk(folder, 9)


@pytest.mark.long
def test_a_hung_trainer_resumes_in_a_spare(launch, tmp_path, folder):
    run = launch("--standby", "--max-restarts=1", "--hang-timeout=15", "train.py", "--pause", 4)
    run.expect(r"stack of rank 0(?:.*\n)+.*train.py(?:.*\n)+.*restart 1: rank 0 hung .*step 3 from memory")
    (tmp_path / "go-4").touch()
    run.succeeds()
    assert_on_disk(folder, 9)
