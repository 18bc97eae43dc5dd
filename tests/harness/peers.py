"""Ranks that use replicas, and looks at what their agents hold."""

import torch.distributed as dist

from flashckpt import MEMORY, Checkpointer
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto.formats import slot
from harness import die, until
from harness.states import assert_same, stamped


def save_and_die(rank, folder, steps, replicas=1):
    checkpointer = Checkpointer(folder, replicas=replicas, rescue=False)
    for step in steps:
        checkpointer.save_checkpoint(step, stamped(step, rank), MEMORY)
    checkpointer.wait()
    dist.barrier()
    die()


def restore(rank, folder, replicas=1, then=()):
    checkpointer, state = Checkpointer(folder, replicas=replicas, rescue=False), stamped(0)
    restored = checkpointer.restore(state)
    assert_same(state, stamped(restored.step, rank))
    for step in then:
        checkpointer.save_checkpoint(step, stamped(step, rank), MEMORY).wait()
    dist.barrier()
    return restored.step, restored.source


def status():
    """Of the calling rank's node."""
    return AgentClient().status()


def until_replicated(step):
    until(lambda: status().runs[0].peer_step == step)


def replicas_of(node):
    return [path for path in node.segments() if slot.read("", path.read_bytes()).record.replica]


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))
