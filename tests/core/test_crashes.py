"""Real processes die here, by real signals."""

import gc
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto import runtime
from harness import KILLED, Job, delete_folder, die, run_ranks, until
from harness.states import assert_same, stamped


def crash_after(folder, *saves, **options):
    def job(_):
        checkpointer = Checkpointer(folder, **options)
        for step, storage in saves:
            checkpointer.save_checkpoint(step, stamped(step), storage)
        die()

    assert run_ranks(1, job, group=False) == [KILLED]


def resume(folder, **options):
    state = stamped(0)
    with Checkpointer(folder, **options) as checkpointer:
        resumed = checkpointer.restore(state)
    if resumed:
        assert_same(state, stamped(resumed.step))
    return resumed and (resumed.step, resumed.source)


def committed(folder, step):
    return list(folder.glob(f"step-{step}/*.manifest.json"))


def test_a_trainer_killed_in_mid_copy_with_a_living_child_loses_only_that_save(folder, tmp_path):
    def job(_):
        checkpointer = Checkpointer(folder)
        checkpointer.save_checkpoint(1, stamped(1), MEMORY)
        checkpointer.save_checkpoint(2, stamped(2), MEMORY)
        checkpointer.wait()
        if (child := os.fork()) == 0:
            signal.pause()
        (tmp_path / "child").write_text(str(child))
        torch._foreach_copy_ = lambda *_, **__: die()  # the large tensor has been copied by then
        checkpointer.save_checkpoint(3, stamped(3), MEMORY)

    with Job(1, job, group=False) as running:
        child = int(until(lambda: (tmp_path / "child").exists() and (tmp_path / "child").read_text()))
        try:
            until(lambda: committed(folder, 2))  # so the agent has noticed, though the child lives
            assert running.results() == [KILLED]
            with Checkpointer(folder) as checkpointer:
                assert_same(checkpointer.load_checkpoint(), stamped(2))
                checkpointer.save_checkpoint(3, stamped(3), MEMORY).wait()
        finally:
            os.kill(child, signal.SIGKILL)


def test_an_agent_killed_between_saves_is_replaced_and_its_slots_are_adopted(folder, node):
    with Checkpointer(folder, rescue=False) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY)
        assert node.kill_agent()
        assert_same(checkpointer.load_checkpoint(), stamped(1))
        assert node.kill_agent()
        checkpointer.save_checkpoint(2, stamped(2), MEMORY).wait()
        assert checkpointer.restore(stamped(0)).source == "memory"
    assert not node.segments()


def test_an_agent_killed_in_mid_persist_leaves_the_write_to_the_next(folder, node):
    node.start_agent()
    node.hold_disk()
    with Checkpointer(folder, rescue=False) as checkpointer:
        handle = checkpointer.save_checkpoint(1, stamped(1), DISK)
        checkpointer.save_checkpoint(2, stamped(2), MEMORY)
        node.wait_until_disk_is_held()
        node.kill_agent()
        handle.wait()
    assert_same(flashckpt.load(folder), stamped(1))


def test_an_agent_killed_with_its_trainer_leaves_both_saves_to_the_next(folder, node):
    node.start_agent()
    node.hold_disk()
    crash_after(folder, (1, DISK), (2, MEMORY))
    node.wait_until_disk_is_held()
    node.kill_agent()
    assert resume(folder) == (2, "memory")
    assert_same(flashckpt.load(folder, step=1), stamped(1))


def test_four_clients_over_a_stale_socket_get_one_agent(folder, node):
    node.runtime.mkdir()
    with socket.socket(socket.AF_UNIX) as stale, pytest.MonkeyPatch.context() as patch:
        patch.chdir(node.runtime)
        stale.bind(runtime.SOCKET)

    def job(rank):
        (folder / str(rank)).mkdir(parents=True)
        until(lambda: len(os.listdir(folder)) == 4)
        with Checkpointer(folder / str(rank)) as checkpointer:
            checkpointer.save_checkpoint(1, stamped(1, rank))
            return AgentClient().ensure()

    with Job(4, job, group=False) as running:
        assert len(set(running.results())) == 1
        assert [running.output(rank) for rank in range(4)] == [""] * 4
    assert (node.runtime / runtime.LOG).read_text() == ""


LAST_LINE = """
import sys, torch, flashckpt
flashckpt.Checkpointer(sys.argv[1], rescue=False).save_checkpoint(7, {"w": torch.ones(1 << 20)})
"""


def test_a_disk_save_on_the_last_line_is_committed_or_fails_the_command(folder, node):
    node.start_agent()
    subprocess.run([sys.executable, "-c", LAST_LINE, folder / "good"], check=True)
    assert committed(folder / "good", 7)
    node.fail_disk(28)
    failed = subprocess.run([sys.executable, "-c", LAST_LINE, folder / "bad"], capture_output=True, text=True)
    assert failed.returncode == 1
    assert "No space left" in failed.stderr


def test_two_runs_and_a_copy_never_see_each_others_memory(folder):
    with Checkpointer(folder / "a") as one, Checkpointer(folder / "b") as other:
        one.save_checkpoint(1, stamped(1)).wait()
        one.save_checkpoint(2, stamped(2), MEMORY)
        assert other.restore(stamped(0)) is None
        other.save_checkpoint(2, stamped(-2), MEMORY)
        assert_same(one.load_checkpoint(), stamped(2))
        shutil.copytree(folder / "a", folder / "copy")
        assert resume(folder / "copy") == (1, "disk")


def test_a_deleted_folder_starts_afresh_and_no_rescue_brings_it_back(folder, node):
    def job(_):
        Checkpointer(folder).save_checkpoint(1, stamped(1), MEMORY)
        delete_folder(folder)
        die()

    run_ranks(1, job, group=False)
    until(lambda: any(run.last_error for run in AgentClient().status().runs))
    assert not folder.exists()
    assert resume(folder) is None
    node.kill_agent(signal.SIGTERM)
    assert not list(folder.glob("step-*"))
    assert not node.segments()


def test_a_slow_rescue_does_not_replace_a_newer_save_of_its_step(folder, node, nodes):
    node.start_agent()
    node.hold_disk()
    crash_after(folder, (20, MEMORY))
    node.wait_until_disk_is_held()
    run_ranks(nodes(1), lambda _: Checkpointer(folder).save_checkpoint(20, stamped(-20)).wait(), group=False)
    node.release_disk()
    until(lambda: not AgentClient().status().runs[0].pending_steps)
    assert_same(flashckpt.load(folder), stamped(-20))
    assert len(list(folder.glob("step-20/*"))) == 4


def test_too_little_memory_is_an_error_with_the_numbers_and_the_earlier_save_stays(folder, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_MEMORY_LIMIT", "2 MiB")
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY)
        with pytest.raises(
            CheckpointError, match=r"needs \d+ more bytes.* \d+ bytes free.*FLASHCKPT_MEMORY_LIMIT"
        ):
            checkpointer.save_checkpoint(2, stamped(2, size=1_000_000), MEMORY)
        assert_same(checkpointer.load_checkpoint(), stamped(1))
        checkpointer.save_checkpoint(3, stamped(3), MEMORY).wait()


SMALL_TMPFS = """
import sys, torch, flashckpt
checkpointer = flashckpt.Checkpointer(sys.argv[1], rescue=False)
checkpointer.save_checkpoint(1, {"w": torch.ones(1000)}, flashckpt.MEMORY)
try:
    checkpointer.save_checkpoint(2, {"w": torch.ones(1 << 20)}, flashckpt.MEMORY)
except flashckpt.CheckpointError as error:
    print(error)
print(checkpointer.load_checkpoint()["w"].sum().item())
"""


def test_a_tmpfs_that_is_too_small_gives_an_error_and_no_sigbus(folder, node):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', node.shm]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a private tmpfs")
    output = subprocess.check_output([*mount, sys.executable, "-c", SMALL_TMPFS, folder], text=True)
    assert "bytes free" in output
    assert "--shm-size" in output
    assert output.endswith("1000.0\n")


def test_an_idle_run_gives_up_its_memory_to_one_that_needs_it(folder, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_MEMORY_LIMIT", "1MiB")
    crash_after(folder / "old", (1, MEMORY), (2, MEMORY))
    until(lambda: committed(folder / "old", 2))
    with Checkpointer(folder / "new") as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY).wait()
    assert resume(folder / "old") == (2, "disk")


@pytest.mark.parametrize("removed", ["segments", "socket", "runtime folder", "everything"])
def test_saves_after_a_clean_up_under_the_running_job_are_recoverable(folder, node, removed):
    def job(_):
        checkpointer = Checkpointer(folder, rescue=False)
        for step in (1, 2):
            checkpointer.save_checkpoint(step, stamped(step), MEMORY)
        checkpointer.wait()
        for segment in node.segments() if removed in ("segments", "everything") else ():
            segment.unlink()
        if removed == "socket":
            (node.runtime / runtime.SOCKET).unlink()
        elif removed != "segments":
            shutil.rmtree(node.runtime)
        checkpointer.save_checkpoint(3, stamped(3), MEMORY).wait()
        die()

    run_ranks(1, job, group=False)
    assert resume(folder, rescue=False) == (3, "memory")


def test_every_spelling_of_a_folder_is_one_run(tmp_path, monkeypatch, node):
    long = tmp_path / ("t" * 200)
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setenv("FLASHCKPT_RUNTIME_DIR", str(long / "runtime"))
    monkeypatch.setattr(node, "runtime", long / "runtime")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("mes données/run")
    with Checkpointer("mes données/run", rescue=False) as first:
        monkeypatch.chdir(long)
        first.save_checkpoint(1, stamped(1), MEMORY)
        for spelling in ("~/mes données/run/", "../link", tmp_path / "mes données//./run"):
            assert resume(spelling, rescue=False) == (1, "memory")
        first.save_checkpoint(2, stamped(2)).wait()
    assert committed(tmp_path / "link", 2)


def test_loader_workers_fork_quietly_for_fifty_epochs_while_saving(folder):
    def job(_):
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork")
        with Checkpointer(folder, keep_last=1) as checkpointer:
            for epoch in range(50):
                for batch in loader:
                    checkpointer.save_checkpoint(epoch, stamped(epoch), DISK if batch.item() else MEMORY)

    with Job(1, job, group=False) as running:
        running.results()
        assert running.output(0) == ""
    assert resume(folder) == (49, "disk")


def test_two_hundred_saves_without_gc_leak_nothing(folder, node):
    def job(_):
        gc.disable()
        with Checkpointer(folder, keep_last=1) as checkpointer:
            processes = [psutil.Process(), psutil.Process(AgentClient().ensure())]
            usage = []
            for step in range(1, 251):
                state = stamped(step, size=250_000)
                checkpointer.save_checkpoint(step, state, MEMORY if step % 10 else DISK).wait()
                if step in (50, 250):
                    usage.append(
                        [(p.memory_full_info().uss, p.num_fds(), p.num_threads()) for p in processes]
                    )
        return usage

    ((early, late),) = run_ranks(1, job, group=False)
    for (memory, descriptors, threads), after in zip(early, late):
        assert after[0] < memory + 20_000_000  # the 200 states would be ten times that
        assert after[1] <= descriptors + 3
        assert after[2] <= threads + 8  # gRPC's pools settle at their own pace


def test_sigterm_makes_the_agent_rescue_before_it_ends(folder, node):
    agent = node.start_agent()
    checkpointer = Checkpointer(folder)
    checkpointer.save_checkpoint(1, stamped(1), MEMORY)
    agent.terminate()
    assert agent.wait() == 0
    assert_same(flashckpt.load(folder), stamped(1))
    checkpointer.close()


def test_an_idle_run_is_rescued_then_freed_and_an_on_demand_agent_leaves(folder, node):
    agent = node.start_agent("--on-demand", "--idle-timeout", "0")
    crash_after(folder, (1, MEMORY))
    assert agent.wait(60) == 0
    assert not node.segments()
    assert_same(flashckpt.load(folder), stamped(1))


def test_an_exception_leaves_memory_warm(folder):
    with pytest.raises(KeyError), Checkpointer(folder, rescue=False) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY)
        raise KeyError
    assert resume(folder, rescue=False) == (1, "memory")
    assert resume(folder, rescue=False) is None


def test_a_job_that_a_newer_one_has_ousted_cannot_save(folder):
    with Checkpointer(folder, rescue=False) as old, Checkpointer(folder) as new:
        old.save_checkpoint(1, stamped(1), MEMORY)  # the new one has only looked so far
        new.save_checkpoint(2, stamped(2), MEMORY)
        with pytest.raises(CheckpointError, match="newer job"):
            old.save_checkpoint(3, stamped(3), MEMORY)
        assert_same(new.load_checkpoint(), stamped(2))


def test_a_rotten_slot_falls_back_to_the_same_save_on_disk(folder, node):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1)).wait()
        for segment in node.segments():
            with segment.open("r+b") as file:
                file.seek(100_000)
                file.write(b"rot")
        state = stamped(0)
        with pytest.warns(flashckpt.CheckpointWarning, match="checksum"):
            assert checkpointer.restore(state).source == "disk"
    assert_same(state, stamped(1))
