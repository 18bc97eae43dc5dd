"""An agent that is apart from its trainers, as in a sidecar."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError
from flashckpt.session.agent_client import AgentClient
from harness import KILLED, die, run_ranks, until
from harness.states import assert_same, stamped

_UNSHARE = ["unshare", "--map-current-user", "--keep-caps", "--pid", "--mount-proc", "--kill-child"]


def status():
    link = AgentClient()
    try:
        return link.status()
    finally:
        link.close()


@contextmanager
def contained_agent(hiding=None):
    """In pid and mount namespaces of its own, where `hiding` is an empty folder."""
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no namespaces")
    script = 'test -z "$1" || mount -t tmpfs none "$1"; exec "$0" -m flashckpt agent'
    with subprocess.Popen([*_UNSHARE, "sh", "-ec", script, sys.executable, hiding or ""]) as agent:
        try:
            assert until(status).pid == 1
            yield
        finally:
            agent.kill()


def test_it_rescues_a_trainer_whose_pid_it_cannot_see(folder):
    def train(_):
        Checkpointer(folder).save_checkpoint(7, stamped(7), MEMORY).wait()
        die()

    with contained_agent():
        assert run_ranks(1, train, group=False) == [KILLED]
        until(lambda: status().runs[0].disk_step == 7)
        assert_same(flashckpt.load(folder), stamped(7))
        with Checkpointer(folder) as ckpt:
            assert ckpt.restore(stamped(0)).source == "memory"
            assert status().runs[0].trainers == 1


def test_it_explains_a_folder_that_it_cannot_see(folder):
    folder.mkdir()
    with (
        contained_agent(hiding=folder),
        pytest.raises(CheckpointError, match="not mounted at that path") as raised,
    ):
        Checkpointer(folder)
    assert str(folder) in str(raised.value)


def test_slots_that_the_trainer_cannot_see_are_explained(node, folder):
    explained = pytest.raises(CheckpointError, match="same FLASHCKPT_SHM_DIR")
    with contained_agent(hiding=node.shm), Checkpointer(folder) as ckpt, explained:
        ckpt.save_checkpoint(1, stamped(1))


def test_a_supervised_agent_takes_over_from_a_stand_in_and_from_no_other(node, folder):
    command = [sys.executable, "-m", "flashckpt", "agent", "--take-over"]
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), MEMORY).wait()
        stand_in, step = status().pid, 1
        with subprocess.Popen(command) as supervised:
            try:

                def save_until_replaced():
                    nonlocal step
                    ckpt.save_checkpoint(step := step + 1, stamped(step), MEMORY).wait()
                    return (reply := status()) and reply.pid != stand_in

                until(save_until_replaced)
                assert node.agents() == [supervised.pid]
                state = stamped(0)
                assert ckpt.restore(state).source == "memory"
                assert_same(state, stamped(step))
                second = subprocess.run(command, capture_output=True, text=True, timeout=60)
                assert second.returncode == 2 and "already runs" in second.stderr
                assert status().pid == supervised.pid
            finally:
                supervised.kill()
