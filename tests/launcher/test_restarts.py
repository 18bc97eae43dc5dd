"""Restarts of a real process group with rank 1 late, which stock torchrun fails every time."""

import os
import random
import signal
import time

import psutil
import pytest

from harness.nodes import until


def restart_in_a_row(launch, rendezvous, new_node, kind, count, restarts):
    flags = [f"--nproc-per-node={2 // count}", f"--max-restarts={restarts}", "collective.py", restarts]
    runs = [launch(*rendezvous(kind, count, index), *flags, node=new_node()) for index in range(count)]
    for run in runs:
        for number in range(restarts + 1):
            run.expect(f"reduced restarts={number} total=2", 2 // count)
        run.succeeds()
        assert len(run.find("^flashckpt: restart ")) == restarts


def test_a_process_group_forms_again(launch, rendezvous, new_node):
    restart_in_a_row(launch, rendezvous, new_node, "static", count=2, restarts=1)


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kind", ["static", "c10d"])
def test_twenty_restarts_in_a_row(launch, rendezvous, new_node, kind, count):
    restart_in_a_row(launch, rendezvous, new_node, kind, count, restarts=20)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_an_elastic_job_survives_a_second_blow_during_recovery(launch, rendezvous, new_node, tmp_path, seed):
    def start(index):
        return launch(*rendezvous("c10d", "2:3", index), "--max-restarts=20", "reducing.py", node=new_node())

    def workers():
        """All three nodes' workers, if they are in one process group."""
        latest = [run.find(r"^started .*world=(\d) pid=(\d+)")[-1:] for run in runs]
        pids = [int(found[0][1]) for found in latest if found and found[0][0] == "3"]
        return pids if len(pids) == 3 and all(map(psutil.pid_exists, pids)) else None

    chance = random.Random(seed)
    runs = [start(index) for index in range(3)]
    for _ in range(3):
        until(workers)
        os.kill(chance.choice(workers()), signal.SIGKILL)
        time.sleep(chance.choice([0, 0.02, 0.1, 1]))  # where in the recovery the node is lost
        index = chance.choice([1, 2])
        runs[index].process.send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
        time.sleep(chance.uniform(0, 12))  # and where in the next one its replacement comes
        runs[index] = start(index)
    until(workers)
    (tmp_path / "finish").touch()
    for run in runs:
        run.succeeds()
