"""Restarts of a real process group with rank 1 late, which stock torchrun fails every time."""

import pytest


def restart_in_a_row(launch, rendezvous, new_node, kind, nodes, restarts):
    flags = [f"--nproc-per-node={2 // nodes}", f"--max-restarts={restarts}", "collective.py", restarts]
    runs = [launch(*rendezvous(kind, nodes, index), *flags, node=new_node()) for index in range(nodes)]
    for run in runs:
        for count in range(restarts + 1):
            run.expect(f"reduced restarts={count} total=2", 2 // nodes)
        run.succeeds()
        assert len(run.find("^flashckpt: restart ")) == restarts


@pytest.mark.parametrize(("kind", "nodes"), [("static", 2), ("c10d", 1)])
def test_a_process_group_forms_again(launch, rendezvous, new_node, kind, nodes):
    restart_in_a_row(launch, rendezvous, new_node, kind, nodes, restarts=1)


@pytest.mark.long
@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("kind", ["static", "c10d"])
def test_twenty_restarts_in_a_row(launch, rendezvous, new_node, kind, nodes):
    restart_in_a_row(launch, rendezvous, new_node, kind, nodes, restarts=20)
