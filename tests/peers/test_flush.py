"""A launcher's last wait for the disk, while other nodes are lost or slower."""

from contextlib import contextmanager

import pytest
import torch.distributed as dist

from flashckpt import MEMORY, Checkpointer
from flashckpt_agent.disk import persister
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.node import Node
from flashckpt_agent.service import Service
from flashckpt_proto.rpc import agent_pb2 as pb
from harness import die, run_ranks, until
from harness.peers import restore
from harness.states import stamped


def leave_in_memory(pair, folder, replicas):
    """Leaves step 1 in the memory of both nodes, with no agent and nothing on disk."""

    def job(rank):
        checkpointer = Checkpointer(folder, replicas=replicas)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        dist.barrier()
        checkpointer._tracker.stop()
        checkpointer._session.agent.close()  # or it would start another agent
        pair[rank].kill_agent()
        die()

    run_ranks(pair, job)


@pytest.fixture(autouse=True)
def _endless_waits_for_other_nodes(monkeypatch):
    monkeypatch.setenv("FLASHCKPT_JOB", "job")
    monkeypatch.setattr(persister, "_WAIT_FOR_OTHER_NODES", 3600)
    monkeypatch.setattr(persister, "_LEADER_SECONDS", 3600)
    monkeypatch.setattr(persister, "_STAND_IN_SECONDS", 0.3)
    monkeypatch.setattr(persister, "_LATE_LISTING", 0)


@contextmanager
def flushed(node):
    """Runs the node's agent in this process, makes the launcher's call, and yields the run."""
    agent = Node(node.runtime, Segments(node.shm, node.runtime, None))
    agent.adopt()
    (run,) = agent.runs.values()
    Service(agent).Flush(pb.FlushRequest(job="job", timeout=30), None)
    yield run
    with agent.lock:  # the agent goes with its launcher
        for save in run.ledger.saves.values():
            save.error = "The agent has ended."
    until(lambda: not run.persister.running)


def test_the_first_node_leaves_without_the_other_and_the_last_commits(nodes, folder):
    pair = nodes(2)
    leave_in_memory(pair, folder, replicas=0)
    with flushed(pair[0]) as run, run.slots.changed:
        assert run.persister.behind()  # a restore, which needs the other part, would still wait
    assert not list(folder.glob("step-1/*.manifest.json"))
    with flushed(pair[1]):
        assert list(folder.glob("step-1/*.manifest.json"))
    assert run_ranks(2, restore, folder, 0) == [(1, "disk")] * 2


def test_a_node_stays_to_write_a_lost_nodes_part_from_its_replica(nodes, folder):
    pair = nodes(2)
    leave_in_memory(pair, folder, replicas=1)
    with flushed(pair[1]):
        assert list(folder.glob("step-1/*.manifest.json"))
