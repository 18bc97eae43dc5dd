"""Spare nodes, the rendezvous in a folder, health checks, and restarts that get nowhere."""

import json
import os
import signal
import subprocess
import sys

import pytest

from flashckpt.launcher.rendezvous.folder import FolderElection, HostUnreachable
from flashckpt.launcher.rendezvous.roster import Roster
from harness.nodes import until

QUICK = "keep_alive_interval=1,keep_alive_max_attempt=3"
NEVER = "keep_alive_interval=1,keep_alive_max_attempt=1000"  # so that only a closed connection can tell


@pytest.fixture
def start(launch, rendezvous, new_node, tmp_path):
    def start_node(kind, index, *flags, conf=NEVER, script="idle.py"):
        in_folder = [
            "--nnodes=2",
            f"--rdzv-dir={tmp_path}/meet ing",
            "--local-addr=127.0.0.1",
            f"--rdzv-conf={conf}",
        ]
        meeting = in_folder if kind == "folder" else rendezvous(kind, 2, index, conf)
        run = launch(*meeting, "--max-restarts=3", *flags, script, node=(node := new_node()))
        run.node = node
        return run

    return start_node


def hosted(tmp_path):
    until(lambda: list(tmp_path.glob("meet ing/*/host-*")))


def test_members_are_waited_for_and_keep_their_ranks():
    roster = Roster(1, ("a", "b", "c"), ("b", "c"), ("y", "x"))
    assert roster.with_waiting("c").next_round(2, 3, is_last_call_over=True) is None
    after = roster.with_waiting("c").with_waiting("b").next_round(2, 3, is_last_call_over=False)
    assert after == Roster(2, ("y", "b", "c"), ("y", "b", "c"), ("x",))
    assert Roster.decode(after.encode()) == after


@pytest.mark.parametrize(("kind", "victim"), [("c10d", 1), ("folder", 0)])
def test_a_spare_takes_a_killed_nodes_place_with_the_state_from_its_replica(start, tmp_path, kind, victim):
    runs = [start(kind, 0, script="replicated.py")]
    if kind == "folder":
        hosted(tmp_path)
    runs.append(start(kind, 1, script="replicated.py"))
    runs[victim].expect("saved step=2")
    spare = start(kind, 2, "--standby", script="replicated.py")
    spare.expect("waits as a spare")
    lost, kept = runs[victim], runs[1 - victim]
    completed = int(lost.find(r"saved step=(\d+)")[-1])
    for pid in (lost.process.pid, lost.pid_of()):
        os.kill(pid, signal.SIGKILL)
    lost.node.wipe()
    rank, step = spare.expect(r"started rank=(\d) step=(\d+) source=peer")
    assert rank == lost.expect(r"started rank=(\d)") and int(step) >= completed
    kept.expect("a node was replaced; resumed step")
    spare.expect("saved step")
    (tmp_path / "finish").touch()
    kept.succeeds(), spare.succeeds()
    report = subprocess.check_output(
        [sys.executable, "-m", "flashckpt", "report", tmp_path / "run", "--json"]
    )
    # A kill between a save's seal and its replication adds that the restore has passed over that step.
    causes = [each["cause"].partition("; passed over")[0] for each in json.loads(report)["incidents"]]
    assert causes == ["a node was replaced"]


def test_a_node_that_cannot_reach_a_living_host_does_not_take_its_place(tmp_path, monkeypatch):
    host, other = (FolderElection(tmp_path, f"127.0.0.1 1 {name}", 30) for name in "ab")
    host.connect()
    monkeypatch.setattr(other, "_reach", lambda *_: None)
    with pytest.raises(HostUnreachable, match=r"127\.0\.0\.1"):
        other.connect()
    host.leave(has_job_ended=False)
    assert os.listdir(tmp_path) == ["host-1"]


@pytest.mark.long
def test_a_silent_host_is_replaced_and_comes_back_as_a_spare(start, tmp_path):
    host = start("folder", 0, conf=QUICK)
    hosted(tmp_path)
    other = start("folder", 1, conf=QUICK)
    other.pid_of()
    spare = start("folder", 2, conf=QUICK)
    spare.expect("waits as a spare")
    host.process.send_signal(signal.SIGSTOP)
    spare.pid_of()
    host.process.send_signal(signal.SIGCONT)
    host.expect("waits as a spare")
    (tmp_path / "finish").touch()
    other.succeeds(), spare.succeeds()
    assert host.wait() == 0, host.output
    for run in [start("folder", index) for index in (0, 1)]:  # a later job, in the same folder
        run.succeeds()


def test_a_sick_node_leaves_and_a_spare_takes_its_place(start, tmp_path):
    runs = [start("folder", index, f"--health-check=test ! -e sick-{index}") for index in (0, 1)]
    runs[0].pid_of()
    spare = start("folder", 2)
    hanging = start("folder", 3, "--health-check=sleep 600", "--health-check-timeout=0.2")
    assert hanging.wait() == 1 and hanging.expect("did not end within 0.2 s")
    spare.expect("waits as a spare")
    (tmp_path / "sick-1").touch()
    runs[1].kill_worker()
    assert runs[1].wait() == 1 and runs[1].expect(
        "leaves the job, because its health check failed: .* code 1"
    )
    spare.pid_of()
    (tmp_path / "finish").touch()
    runs[0].succeeds(), spare.succeeds()


def test_a_job_that_always_diverges_resumes_its_last_finite_step_and_is_ended(launch, tmp_path):
    (tmp_path / "diverge").touch()
    run = launch("--standalone", "--max-restarts=9", "--max-restarts-without-progress=1", "replicated.py")
    assert run.wait() == 1
    assert run.find(r"resumed step (\d+)") == ["3", "3"]
    run.expect(r"no progress in 1 start: the job is back at step 3 \(--max-restarts-without-progress=1\)")


def test_the_shipped_check_passes_here_and_names_what_is_short():
    command = [sys.executable, "-m", "flashckpt", "check-node", "--min-shm=1000TiB"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "is needed" in done.stdout
    assert done.stdout.splitlines()[1].split() == ["cpu", "ok"]
