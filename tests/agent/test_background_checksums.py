"""The checksums that nobody waits for keep out of the trainer's way, however late they run."""

import pytest
import torch

from flashckpt import MEMORY, Checkpointer, DamagedError
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from harness import until
from harness.peers import flip
from harness.states import assert_same, stamped

LATE_CHECKSUMS = """# flashckpt_agent, whose checksums start when they are told to. It notes what they do.
import os, pathlib, sys, threading, time, types
from flashckpt_agent import __main__, node
from flashckpt_agent.memory import checksums
from flashckpt_proto import slot_tickets
from flashckpt_proto.formats.index import Index

go = pathlib.Path(os.environ["GO"])
wait, withdraw, finish = threading.Condition.wait, slot_tickets.withdraw, Index.finish

def note(event):
    if threading.current_thread().name.startswith("checksum"):
        with go.with_name("events").open("a") as events:
            events.write(f"{event}\\n")

def until_go(_):
    while not go.exists():
        time.sleep(0.005)

def noting_wait(*arguments):
    if sys._getframe(2).f_code.co_name == "wanted":
        note("paused")
    return wait(*arguments)

node.time = types.SimpleNamespace(**{**vars(time), "sleep": until_go})
threading.Condition.wait, checksums._LONGEST_PAUSE = noting_wait, 3600
slot_tickets.withdraw = lambda *arguments: note("withdrew a ticket") or withdraw(*arguments)
Index.finish = lambda *arguments: note("finished") or finish(*arguments)
__main__.main()
"""


@pytest.fixture
def start_checksums(node):
    """Starts an agent that holds its checksums back. The function lets them run until so many events."""
    events = node.root / "events"
    events.touch()
    node.start_agent(program=["-c", LATE_CHECKSUMS], env={"GO": str(node.root / "go")})

    def start(event, count):
        (node.root / "go").touch()
        until(lambda: events.read_text().count(event) >= count)
        AgentClient().status()  # takes the lock, and so waits for the step in which the event lies
        return events.read_text().splitlines()

    return start


def save(ckpt, *steps):
    for step in steps:
        ckpt.save_checkpoint(step, stamped(step), MEMORY)
        ckpt.wait()


def test_checksums_pause_for_a_copy_until_a_reader_needs_them(folder, node, start_checksums):
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, {"weights": torch.ones(1000)}, MEMORY)
        ckpt.wait()
        ckpt._session.agent.reserve(pb.ReserveRequest(trainer=ckpt._session.reference, sequence=2, needed=1))
        start_checksums("paused", 1)
        flags = [header.flags(memoryview(path.read_bytes())) for path in node.segments()]
        assert [header.Flag.HASHED in each for each in flags] == [False, False]
        assert ckpt.load_checkpoint()["weights"].eq(1).all()


def test_late_checksums_leave_the_ticket_to_the_trainer(folder, start_checksums):
    with Checkpointer(folder, rescue=False) as ckpt:
        save(ckpt, 1, 2)  # step 1's slot now has the ticket for step 3
        assert start_checksums("finished", 2) == ["finished", "finished"]
        assert_same(ckpt.load_checkpoint(1), stamped(1))


def test_late_checksums_of_a_slot_with_a_ticket_still_show_damage(folder, node, start_checksums):
    with Checkpointer(folder, rescue=False) as ckpt:
        save(ckpt, 1, 2)
        start_checksums("finished", 2)
        for segment in node.segments():
            flip(segment, 100_000)
        with pytest.raises(DamagedError, match="checksum"):
            ckpt.load_checkpoint(1)


def test_late_checksums_are_not_taken_for_those_of_the_slots_next_save(folder, start_checksums):
    with Checkpointer(folder, rescue=False) as ckpt:
        save(ckpt, 1, 2)
        start_checksums("finished", 2)
        save(ckpt, 3)
        assert_same(ckpt.load_checkpoint(3), stamped(3))
