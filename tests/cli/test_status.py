import errno
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from flashckpt import MEMORY, Checkpointer, CheckpointError
from flashckpt.cli import output, status
from flashckpt.session import agent_client
from harness import until
from harness.states import stamped


def test_with_no_agent_it_says_so_and_starts_none(cli, node):
    answer = cli("status", "--json")
    assert (answer.code, answer.json["running"], answer.json["pid"]) == (3, False, None)
    assert not node.runtime.exists()
    node.start_agent()
    node.kill_agent()  # its socket stays
    assert cli("status").code == 3 and not node.agents()


def test_it_shows_memory_disk_pending_writes_and_the_last_error(cli, node, folder):
    agent = node.start_agent("--memory-limit", "64MiB")
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(0, stamped(0)).wait()
        node.hold_disk()
        held = ckpt.save_checkpoint(1, stamped(1))
        ckpt.save_checkpoint(2, stamped(2), MEMORY).wait()
        report = cli("status", "--json").json
        (run,) = report["runs"]
        assert (report["pid"], report["budget"]) == (agent.pid, 64 << 20)
        assert report["used"] == sum(slot["capacity"] for slot in run["slots"]) > 0
        steps = [
            run[name] for name in ("memory_step", "peer_step", "disk_step", "pending_steps", "last_error")
        ]
        assert (run["directory"], steps) == (str(folder), [2, None, 0, [1], None])
        assert cli("status").out.splitlines()[3].split()[:6] == [str(folder), "1", "2", "-", "0", "1"]
        node.fail_disk(errno.ENOSPC)
        (node.root / "hold").unlink()
        with pytest.raises(CheckpointError):
            held.wait()
        assert "last error: Step 1 was not written" in cli("status").out
        node.release_disk()


def test_it_knows_the_step_on_disk_that_an_earlier_agent_wrote(cli, run):
    with Checkpointer(run):
        until(lambda: cli("status", "--json").json["runs"][0]["disk_step"] == 20)


def test_watching_follows_agents_as_they_come_and_go(node):
    command = [sys.executable, "-m", "flashckpt", "status", "--watch", "--json", "--interval", "0.05"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            pids = (json.loads(line)["pid"] for line in watcher.stdout)
            assert next(pids) is None
            assert node.start_agent().pid in pids
            node.kill_agent()
            assert None in pids
        finally:
            watcher.terminate()


def test_watching_outlasts_an_agent_that_stalls(node, monkeypatch, capsys):
    agent, changes = node.start_agent(), status._changes(0.01)
    assert next(changes).pid == agent.pid
    monkeypatch.setattr(agent_client, "_GRACE", 0.2)
    complain = output.complain
    monkeypatch.setattr(output, "complain", lambda error: (complain(error), node.kill_agent()))
    os.kill(agent.pid, signal.SIGSTOP)
    until(lambda: psutil.Process(agent.pid).status() == psutil.STATUS_STOPPED)
    assert next(changes) is None
    assert "Status" in capsys.readouterr().err
