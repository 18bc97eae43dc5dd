"""Three nodes train with FSDP2 and never touch the disk. One is replaced, one is lost, and one joins."""

import signal
from contextlib import suppress

import psutil
import pytest

from harness import run_ranks, until
from launcher.conftest import launch, port, rendezvous  # noqa: F401
from peers import fsdp_job


def test_training_resumes_bit_for_bit_then_shrinks_then_grows(nodes, folder):
    def until_before_saving(rank, last):
        told = []
        for entry in fsdp_job.train(folder, last):
            told.append(entry)
            if entry[:2] == (None, last):
                return told

    a, b, c = nodes(3)
    first, *_ = run_ranks([a, b, c], until_before_saving, 3)
    b.wipe()
    _, second, _ = run_ranks([a, b, c], until_before_saving, 4)
    assert second[:2] == [("peer", *first[1][1:]), first[2]]
    c.wipe()
    _, third = run_ranks([a, b], until_before_saving, 5)
    assert third[0][1:] == second[1][1:]
    *_, fourth = run_ranks([a, b, c], until_before_saving, 6)
    assert fourth[0] == ("peer", *third[1][1:])
    assert not list(folder.glob("step-*"))


@pytest.mark.long
def test_a_spare_node_takes_a_lost_ones_place_under_the_launcher(launch, rendezvous, nodes, tmp_path, folder):  # noqa: F811
    def start(index):
        flags = rendezvous(
            "c10d", "1:2", index, "keep_alive_interval=1,keep_alive_max_attempt=6,last_call_timeout=60"
        )
        return launch(*flags, "--max-restarts=1", fsdp_job.__file__, 3, 5, node=machines[index])

    machines = nodes(3)
    kept, lost = start(0), start(1)
    saved, unsaved = (kept.expect(rf"^trained world=2 step={step} state=(\w+)") for step in (2, 3))
    lost.expect("^trained world=2 step=3 ")
    spare = start(2)
    spare.expect("waiting for the other nodes")
    lost.process.kill()  # and its guard ends its worker
    lost.wait()
    machines[1].wipe()

    assert spare.expect(r"^resumed from=peer world=2 step=2 state=(\w+)") == saved
    assert spare.expect(r"^trained world=2 step=3 state=(\w+)") == unsaved
    for step in (3, 5):
        (tmp_path / f"go-{step}").touch()
    kept.succeeds()
    spare.succeeds()
    assert not list(folder.glob("step-*"))


@pytest.mark.long
@pytest.mark.parametrize("blow", ["between-saves", "mid-replication", "frozen"])
def test_the_same_under_three_launchers(launch, rendezvous, faulty_nodes, tmp_path, folder, blow):  # noqa: F811
    machines, runs, frozen = faulty_nodes(5), {}, []

    def start(index):
        flags = rendezvous("c10d", "2:3", index, "last_call_timeout=25,keep_alive_max_attempt=8")
        runs[index] = launch(*flags, "--max-restarts=3", fsdp_job.__file__, 3, 6, 9, 12, node=machines[index])

    def state(step, world, count=1):
        return runs[0].expect(rf"^trained world={world} step={step} state=(\w+)", count)

    def lose(index, step):
        """While the job is about to save `step`."""
        if blow == "mid-replication":
            for machine in machines:
                (machine.root / "stalled").unlink(missing_ok=True)
                (machine.root / "stall").touch()
            (tmp_path / f"go-{step}").touch()
            until(lambda: sum((machine.root / "stalled").exists() for machine in machines) == 3)
        family = [psutil.Process(runs[index].process.pid), *runs[index].family()]
        family += map(psutil.Process, machines[index].agents())
        for process in family:
            process.send_signal(signal.SIGSTOP)
        frozen.extend(family)
        if blow != "frozen":
            kill()
            machines[index].wipe()
        (tmp_path / f"go-{step}").touch()

    def kill():
        while frozen:
            with suppress(psutil.NoSuchProcess):
                frozen.pop().kill()

    def resumed(index, world, step, source=r"\w+"):
        found = runs[index].expect(rf"^resumed from={source} world={world} step={step} state=(\w+)")
        for machine in machines:
            (machine.root / "stall").unlink(missing_ok=True)
        return found

    def all_reach(step, world, *indexes):
        for index in indexes:
            runs[index].expect(f"^trained world={world} step={step} ")

    try:
        for index in range(3):
            start(index)
        all_reach(3, 3, 0, 1, 2)
        start(3)
        runs[3].expect("waiting for the other nodes")  # or the two that are left might train on without it
        lose(1, 3)
        assert resumed(3, 3, 2, "peer") == state(2, 3)
        assert state(3, 3, count=2) == state(3, 3)
        all_reach(6, 3, 0, 2, 3)
        lose(2, 6)
        assert resumed(0, 2, 5) == state(5, 3)
        all_reach(9, 2, 0, 3)
        start(4)
        assert resumed(4, 3, 8, "peer") == state(8, 2)
        for step in (9, 12):
            (tmp_path / f"go-{step}").touch()
        for index in (0, 3, 4):
            runs[index].succeeds()
        assert not list(folder.glob("step-*"))
    finally:
        kill()
