"""Several launchers. The workers share no collective, so all that a node learns comes from the launchers."""

import signal
import time

import psutil
import pytest
from torch.distributed import TCPStore

from harness.nodes import ended


@pytest.fixture
def start(launch, rendezvous, new_node):
    def start_node(kind, nnodes, index, *flags, conf=""):
        return launch(*rendezvous(kind, nnodes, index, conf), *flags, "idle.py", node=new_node())

    return start_node


def test_a_failure_restarts_every_node_even_one_that_has_finished(start, tmp_path, port):
    first, second = (start("static", 2, index, "--max-restarts=1") for index in (0, 1))
    first.expect(f"started rank=0 world=2 restarts=0 port={port} ")
    (tmp_path / "finish-0").touch()
    first.expect("finished")
    second.kill_worker()
    for run in (first, second):
        run.expect("restart 1: rank 1 was killed by SIGKILL")
    second.kill_worker(start=2)
    assert (first.wait(), second.wait()) == (1, 1)
    first.expect("rank 1 was killed by SIGKILL, and no restart is left")


@pytest.mark.long
def test_a_static_node_can_be_replaced(start, tmp_path):
    first, second = (start("static", 2, index, "--max-restarts=1") for index in (0, 1))
    first.pid_of(), second.pid_of()
    second.process.kill()
    third = start("static", 2, 1, "--max-restarts=1")
    first.expect("restart 1: the launcher of node 1 was started again")
    third.expect("started rank=1 world=2")
    (tmp_path / "finish").touch()
    first.succeeds(), third.succeeds()


@pytest.mark.long
def test_a_hang_on_one_node_prints_the_stacks_on_all(start, tmp_path):
    runs = [start("c10d", 2, index, "--max-restarts=1", "--hang-timeout=3") for index in (0, 1)]
    for run in runs:
        run.pid_of()
    (tmp_path / "hang-1").touch()
    for run in runs:
        run.expect(r"stack of rank \d.*\nFatal Python error(?:.*\n)+.*restart 1: rank 1 hung")
    (tmp_path / "finish").touch()
    for run in runs:
        run.succeeds()


def test_an_elastic_job_grows_and_shrinks_without_spending_restarts(start, tmp_path):
    quick = "keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=2"
    first = start("c10d", "1:2", 0, conf=quick)
    first.expect("started rank=0 world=1")
    second = start("c10d", "1:2", 1, conf=quick)
    first.expect(r"restart 1: a node joined \(1 -> 2 nodes\)")
    second.expect("started .* world=2")
    second.process.kill()
    first.kill_worker(start=2)  # as a collective with the lost node would
    first.expect(r"restart 2: a node was lost \(2 -> 1 nodes\)")
    first.expect("started rank=0 world=1 restarts=0", 2)
    first.kill_worker(start=3)
    assert first.wait() == 1
    first.expect("no restart is left")


@pytest.mark.long
def test_three_nodes_lose_one_to_a_freeze_and_one_to_a_preemption(start, tmp_path):
    def next_world(runs, size, change):
        counts = [len(run.find(f"started .* world={size}")) for run in runs]
        change()
        for run, count in zip(runs, counts):
            run.expect(f"started .* world={size}", count + 1)

    runs = [start("c10d", "2:3", index) for index in range(3)]
    for run in runs:
        run.expect("started .* world=3")
    frozen = psutil.Process(runs[2].process.pid)
    next_world(runs[:2], 2, frozen.suspend)
    next_world(runs, 3, frozen.resume)
    next_world(runs[:2], 2, frozen.terminate)
    assert runs.pop().wait() == 1
    next_world(runs[:2], 3, lambda: runs.append(start("c10d", "2:3", 2)))
    (tmp_path / "finish").touch()
    for run in runs:
        run.succeeds()


def test_a_preemption_does_not_wait_for_a_frozen_store_host(start):
    first, second = (start("static", 2, index) for index in (0, 1))
    second.pid_of()
    first.process.send_signal(signal.SIGSTOP)
    second.process.terminate()
    assert second.wait() == 1
    second.expect("rank 1 got SIGTERM")


@pytest.mark.long
def test_a_paused_launcher_does_not_end_a_job_that_cannot_restart(start, tmp_path):
    runs = [
        start("c10d", 2, index, conf="keep_alive_interval=1,keep_alive_max_attempt=4") for index in (0, 1)
    ]
    for run in runs:
        run.pid_of()
    runs[1].process.send_signal(signal.SIGSTOP)
    time.sleep(8)  # the silence is the input: twice what the rendezvous allows
    runs[1].process.send_signal(signal.SIGCONT)
    (tmp_path / "finish").touch()
    for run in runs:
        run.succeeds()


@pytest.mark.long
def test_a_surplus_node_takes_a_lost_ones_place_or_leaves_when_the_job_ends(launch, new_node, tmp_path, port):
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    flags = [
        "--nnodes=1:2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]

    def start_node():
        return launch(*flags, "--rdzv-conf=is_host=0", "idle.py", node=new_node())

    lost, kept = start_node(), start_node()
    lost.expect("started .* world=2"), kept.expect("started .* world=2")
    heir = start_node()
    heir.expect("waiting for the other nodes")
    lost.process.kill()
    heir.expect("started .* world=2")
    kept.expect("a node was replaced")
    surplus = start_node()
    surplus.expect("waiting for the other nodes")
    (tmp_path / "finish").touch()
    for run in (kept, heir, surplus):
        run.succeeds()
    surplus.expect("ended without needing this node")
    del store


@pytest.mark.long
@pytest.mark.parametrize("kind", ["static", "c10d"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_the_rendezvous_host_ends_the_job(start, kind, fate):
    host, other = (
        start(kind, 2, index, "--max-restarts=3", conf="timeout=20,read_timeout=20") for index in (0, 1)
    )
    worker = other.pid_of()
    host.process.send_signal(fate)
    assert other.wait() == 1 and ended(worker)
    other.expect("^flashckpt: the rendezvous .*(host is gone|has not answered)")
