"""The moments at which the agent lets go of memory, or stops waiting for the disk."""

import errno
import signal
import threading
import time

import pytest

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, NoSpaceError
from flashckpt.session.agent_client import AgentClient
from flashckpt_agent.disk import persister
from flashckpt_agent.disk.commit import Commit
from flashckpt_agent.ledger import Disk, Ledger
from flashckpt_agent.memory import reservations
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.memory.slots import Slots
from flashckpt_agent.node import Node
from flashckpt_proto.rpc import agent_pb2 as pb
from harness import delete_folder, die, run_ranks, until
from harness.states import assert_same, stamped


def leave_in_memory(folder, **options):
    """Step 1 on disk and step 2 in memory, as after a crash."""
    with pytest.raises(KeyError), Checkpointer(folder, **options) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), DISK).wait()
        checkpointer.save_checkpoint(2, stamped(2), MEMORY).wait()
        raise KeyError


def adopted(node):
    """The agent's part of the node in this process, which rescues what it finds."""
    agent = Node(node.runtime, Segments(node.shm, node.runtime, None))
    agent.adopt()
    (run,) = agent.runs.values()
    return agent, run


def test_a_share_that_is_not_mounted_is_not_taken_for_a_deleted_folder(node, tmp_path):
    share, bare = tmp_path / "share", node.shm / "mount point"
    if tmp_path.stat().st_dev == node.shm.stat().st_dev:
        pytest.skip("needs a temporary folder that is not in shared memory")
    checkpointer = Checkpointer(share / "run")
    checkpointer.save_checkpoint(1, stamped(1), MEMORY)
    checkpointer.wait()  # also for the warming, which would start another agent
    node.kill_agent()
    checkpointer.abort()

    share.rename(tmp_path / "away")
    bare.mkdir()
    share.symlink_to(bare)  # the path now leads to an empty folder of another file system
    node.start_agent()
    node.kill_agent(signal.SIGTERM)
    share.unlink()
    bare.rmdir()
    (tmp_path / "away").rename(share)

    with Checkpointer(share / "run") as checkpointer:
        assert_same(checkpointer.load_checkpoint(), stamped(1))


def test_a_close_with_rescue_does_not_drop_what_a_job_without_it_left(folder, node):
    leave_in_memory(folder, rescue=False)
    with Checkpointer(folder) as checkpointer:
        assert checkpointer.restore(stamped(0), step=1).step == 1
    assert not node.segments()
    assert_same(flashckpt.load(folder), stamped(2))


def test_a_close_that_cannot_write_an_earlier_jobs_save_says_so(folder, node):
    node.start_agent()
    with pytest.raises(KeyError), Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY).wait()
        node.fail_disk(errno.EIO)
        raise KeyError
    until(lambda: AgentClient().status().runs[0].last_error)
    with pytest.raises(CheckpointError, match="Step 1 was not written"):
        Checkpointer(folder).close()
    assert node.segments()


def test_a_slow_first_look_at_the_folder_does_not_pass_for_a_missing_node(folder, node, monkeypatch):
    checkpointer = Checkpointer(folder)
    checkpointer.save_checkpoint(1, stamped(1), MEMORY)
    checkpointer.wait()  # also for the warming, which would start another agent
    node.kill_agent()
    checkpointer.abort()

    looking, go_on, status = threading.Event(), threading.Event(), Commit.status

    def slow(commit, **keywords):
        looking.set()
        go_on.wait(60)
        return status(commit, **keywords)

    monkeypatch.setattr(Commit, "status", slow)
    agent, run = adopted(node)
    assert looking.wait(60)
    with agent.lock:
        for pending in run.persister._pending.values():
            pending.since -= 3600
        behind = run.persister.behind()
    go_on.set()
    assert agent.drain()
    assert behind
    assert_same(flashckpt.load(folder), stamped(1))


def test_a_flush_does_not_wait_for_a_rescue_that_the_other_nodes_have_passed_over(folder, nodes, monkeypatch):
    machines = nodes(2)

    def job(rank):
        checkpointer = Checkpointer(folder)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        if rank == 0:
            checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY)
            checkpointer._tracker.stop()
            checkpointer._session.agent.close()  # or it would start another agent
            machines[0].kill_agent()
        die()

    run_ranks(machines, job)
    monkeypatch.setattr(persister, "_WAIT_FOR_OTHER_NODES", 3600)
    agent, run = adopted(machines[0])
    try:
        with agent.lock:
            run.flush(time.monotonic() + 30)
            assert [save.disk for _, save in sorted(run.ledger.saves.items())] == [
                Disk.COMMITTED,
                Disk.WRITTEN,
            ]
    finally:
        delete_folder(folder)  # which ends the thread that still looks for the other part
        until(lambda: not run.persister.running)
    agent.drain()


def test_a_retry_does_not_fail_on_the_marker_of_the_first_try(folder, nodes):
    machines = nodes(2)
    machines[1].start_agent()
    machines[1].fail_disk(errno.EIO)

    def job(rank):
        checkpointer = Checkpointer(folder)
        with pytest.raises(CheckpointError, match="Step 1 was not written"):
            checkpointer.save_checkpoint(1, stamped(1, rank), DISK).wait()
        if rank == 0:
            watch = checkpointer._session.agent.watch

            def noting(request):
                reply = watch(request)
                if reply.saves[0].disk_error or reply.version == request.version:
                    (folder / "looked").touch()  # its retry has failed, or is at rest
                return reply

            checkpointer._session.agent.watch = noting
        else:
            until((folder / "looked").exists)
            machines[1].release_disk()
        checkpointer.close()

    run_ranks(machines, job)
    assert list(folder.glob("step-1/*.manifest.json"))


def test_a_request_that_joins_a_rescue_does_not_get_the_error_of_the_try_before():
    ledger = Ledger(pb.Run(rescue=True))
    save = ledger.seal(
        ledger.add(0), pb.Seal(attempt=1, sequence=1, world_size=1, node_ranks=[0], storage=pb.DISK)
    )
    ledger.fail_write(save, "the disk is full")
    ledger.rescue()
    assert ledger.request(save.id)
    assert (save.disk, save.disk_error) == (Disk.WANTED, "")


def test_a_second_slot_that_is_being_allocated_counts_against_the_room_of_another_rank(node, monkeypatch):
    store, size = Segments(node.shm, node.runtime, 13 << 20), 4 << 20
    slots, create = Slots(Ledger(pb.Run()), store, threading.Lock()), store.create
    trainers = [pb.Trainer(attempt=1, rank=rank, token=str(rank), node_ranks=[0, 1]) for rank in (0, 1)]
    request = pb.ReserveRequest(sequence=1, needed=size, capacity=size)
    is_allocating, has_looked = threading.Event(), threading.Event()

    def create_late(*arguments, **options):
        if threading.current_thread() is warming:
            is_allocating.set()
            has_looked.wait()
        return create(*arguments, **options)

    def warm():
        with slots.changed:
            reservations.preallocate(slots, trainers[0], size)

    def job_room():
        if len(slots.segments) == 2:
            has_looked.set()

    warming, slots.job_room = threading.Thread(target=warm), job_room
    monkeypatch.setattr(store, "create", create_late)
    with slots.changed:
        for trainer in trainers:
            slots.ledger.join(trainer)
        reservations.reserve(slots, trainers[0], request)
    warming.start()
    is_allocating.wait()
    try:
        with slots.changed, pytest.raises(NoSpaceError, match="Each rank needs two slots"):
            reservations.reserve(slots, trainers[1], request)
    finally:
        warming.join()
        for segment in slots.segments.values():
            segment.remove()
