import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto.storage.local import FileSource, LocalFolder
from harness import die, run_ranks, until
from harness.states import assert_same, network, stamped, train


def save(folder, *steps, **options):
    with Checkpointer(folder, **options) as checkpointer:
        for step in steps:
            checkpointer.save_checkpoint(step, stamped(step))
    return checkpointer.steps()


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


HARM = {
    "flip first": lambda path: flip(path, 0),
    "flip middle": lambda path: flip(path, path.stat().st_size // 2),
    "flip last": lambda path: flip(path, -1),
    "truncate": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "delete": lambda path: path.unlink(),
}


def test_any_harm_to_any_file_falls_back_with_a_warning_that_names_it(tmp_path):
    save(tmp_path / "sound", 1, 2)
    for kind in ("distcp", "index", "manifest.json"):
        for name, harm in HARM.items():
            folder = shutil.copytree(tmp_path / "sound", tmp_path / f"{kind} {name}")
            harm(file := next(folder.glob(f"step-2/*.{kind}")))
            state = stamped(0)
            with Checkpointer(folder) as checkpointer:
                with pytest.warns(CheckpointWarning, match=file.name):
                    assert checkpointer.restore(state).step == 1
                assert_same(state, stamped(1))
                with pytest.raises(CheckpointError, match=file.name):
                    checkpointer.restore(state, step=2)
                shutil.rmtree(folder / "step-1")
                with pytest.raises(CheckpointError, match=file.name):
                    checkpointer.restore(state)


def test_foreign_entries_stay_and_a_half_written_step_is_never_chosen(folder):
    save(folder, 1, 2)
    for name in ("step-3.bak", "old-step-9", "step-007"):
        shutil.copytree(folder / "step-1", folder / name)
    for name in ("notes.txt", "step-5", "step-1/notes.txt"):
        (folder / name).write_text("mine")
    (folder / "step-99").mkdir()
    (folder / "step-99/__0_0.distcp").write_bytes(b"half")
    (folder / "step-99/save-1-9.rank-0.distcp").write_bytes(b"half")
    foreign = {path for path in folder.rglob("*") if path.parent.name not in ("step-1", "step-2")}
    assert flashckpt.load(folder, stamped(0)).step == 2
    assert save(folder, 3, 4, keep_last=1) == [4]
    gone = {path.relative_to(folder).as_posix() for path in foreign if not path.exists()}
    assert gone == {"step-2", "step-99/save-1-9.rank-0.distcp"}
    assert os.listdir(folder / "step-1") == ["notes.txt"]


def test_after_a_rollback_the_newer_save_wins_over_the_higher_step(folder):
    save(folder, 100, 500)

    def job(_):
        checkpointer = Checkpointer(folder, keep_last=1)
        assert checkpointer.restore(stamped(0), step=100).step == 100
        checkpointer.save_checkpoint(110, stamped(110)).wait()
        die()

    run_ranks(1, job, group=False)
    with Checkpointer(folder) as checkpointer:
        assert_same(checkpointer.load_checkpoint(), stamped(110))
        assert checkpointer.steps() == [110]


def test_keep_every_keeps_its_multiples(folder):
    assert save(folder, *range(1, 12), keep_last=2, keep_every=4) == [4, 8, 10, 11]


def test_rescues_do_not_count_and_one_that_replaces_a_disk_save_takes_its_place(folder):
    def crash(step):
        with pytest.raises(KeyError), Checkpointer(folder, keep_last=2) as checkpointer:
            checkpointer.save_checkpoint(step, stamped(-step), MEMORY)
            raise KeyError
        with Checkpointer(folder, rescue=False):  # its close waits for the rescue
            pass
        until(lambda: flashckpt.load(folder)["step"] == -step)

    def on_disk():
        return sorted(int(path.parent.name[5:]) for path in folder.glob("step-*/*.manifest.json"))

    save(folder, 1, 2, keep_last=2)
    for step, expected in ((3, [1, 2, 3]), (4, [1, 2, 4]), (2, [1, 2, 4]), (5, [1, 2, 5])):
        crash(step)
        until(lambda expected=expected: on_disk() == expected)


def test_a_step_pruned_under_a_reader_moves_it_on_or_is_called_pruned(folder, monkeypatch):
    save(folder, 1)
    read_into, steps = FileSource.read_into, iter([2, 3])

    def prune_first(source, *arguments):
        monkeypatch.setattr(FileSource, "read_into", read_into)
        save(folder, next(steps), keep_last=1)
        read_into(source, *arguments)

    monkeypatch.setattr(FileSource, "read_into", prune_first)
    assert_same(flashckpt.load(folder), stamped(2))
    monkeypatch.setattr(FileSource, "read_into", prune_first)
    with pytest.raises(CheckpointError, match=r"no step 2.*pruned"):
        flashckpt.load(folder, step=2)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_failed_write_commits_and_prunes_nothing_and_surfaces_once(folder, node, code):
    node.start_agent()
    with Checkpointer(folder, keep_last=1) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1)).wait()
        node.fail_disk(code)
        until(checkpointer.save_checkpoint(2, stamped(2)).done)
        with pytest.raises(CheckpointError, match=f"Step 2.*{os.strerror(code)}"):
            checkpointer.save_checkpoint(3, stamped(3), MEMORY)
        assert_same(checkpointer.load_checkpoint(), stamped(3))
        checkpointer.save_checkpoint(4, stamped(4), MEMORY).wait()
        assert [path.name for path in folder.glob("step-*")] == ["step-1"]
        node.release_disk()
    assert checkpointer.steps() == [4]


def test_a_close_that_cannot_write_raises_and_keeps_the_memory(folder, node):
    node.start_agent()
    node.fail_disk(errno.EIO)
    with pytest.raises(CheckpointError, match="Input/output"), Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY)
    with Checkpointer(folder) as checkpointer:
        assert_same(checkpointer.load_checkpoint(), stamped(1))
        until(lambda: (run := AgentClient().status().runs[0]).trainers == 1 and not run.pending_steps)
        node.release_disk()  # only now, or the rescue that is under way could still meet the fault
    assert checkpointer.steps() == [1]


def test_callbacks_run_once_in_save_order_off_the_training_thread(folder, node):
    node.start_agent()
    node.hold_disk()
    node.fail_disk(errno.EIO)
    calls = []

    def note(handle):
        calls.append((handle.step, bool(handle.error), threading.current_thread() is threading.main_thread()))

    with Checkpointer(folder, rescue=False) as checkpointer:
        handles = [checkpointer.save_checkpoint(n, stamped(n), kind) for n, kind in enumerate([DISK, MEMORY])]
        for handle in reversed(handles):
            handle.add_done_callback(note)
        with pytest.raises(TimeoutError, match="still being written"):
            handles[0].wait(0.01)
        assert not calls
        (node.root / "hold").unlink()
        with pytest.raises(CheckpointError, match="Input/output"):
            checkpointer.wait()
    assert calls == [(0, True, False), (1, False, False)]


def test_a_save_with_no_slot_to_be_had_ends_at_its_deadline(folder, node):
    node.start_agent()
    node.hold_disk()
    with Checkpointer(folder, timeout=2) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save_checkpoint(step, stamped(step))
        with pytest.raises(CheckpointError, match="slots came free in 2 s: the disk"):
            checkpointer.save_checkpoint(4, stamped(4))
        node.release_disk()
    assert checkpointer.steps() == [1, 2, 3]


def test_a_folder_that_cannot_be_written_can_be_restored_from(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    save(folder, 1)
    monkeypatch.setattr(LocalFolder, "claim", refuse)
    with Checkpointer(folder) as checkpointer:
        assert_same(checkpointer.load_checkpoint(), stamped(1))
        with pytest.raises(CheckpointError, match="Read-only"):
            checkpointer.save_checkpoint(2, stamped(2))


def test_a_step_folder_is_whole_by_itself(folder, tmp_path):
    save(folder, 1)
    best = shutil.move(folder / "step-1", tmp_path / "best")
    assert_same(flashckpt.load(best), stamped(1))
    with pytest.raises(CheckpointError, match="one step of a run"):
        Checkpointer(best)
    shutil.copytree(best, tmp_path / "other/step-1")
    assert save(tmp_path / "other", 0) == [0, 1]
    assert flashckpt.load(tmp_path / "other")["step"] == 0


def test_bad_arguments_are_named(folder, tmp_path):
    (tmp_path / "file").touch()
    for name, value in [
        ("keep_last", 0),
        ("keep_every", 1.5),
        ("replicated", True),
        ("timeout", -1),
        ("process_group", "world"),
    ]:
        with pytest.raises(CheckpointError, match=name):
            Checkpointer(folder, **{name: value})
    for path, message in [
        ("", "must be a path"),
        (tmp_path / "file", "not a folder"),
        (os.fsdecode(b"/tmp/\xff"), "UTF-8"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Checkpointer(path)
    with pytest.raises(CheckpointError, match="no committed checkpoint"):
        flashckpt.load(folder)
    with Checkpointer(folder) as checkpointer:
        for arguments, message in [
            ((-1, {}), "step"),
            (({}, 1), "step"),
            ((1, {}, 1), "storage"),
            ((1, 2), "state"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                checkpointer.save_checkpoint(*arguments)
        checkpointer.save_checkpoint(torch.tensor(3), {})
    assert checkpointer.steps() == [3]
    with pytest.raises(CheckpointError, match="closed"):
        checkpointer.save_checkpoint(4, {})


STOCK = """
import sys
sys.modules.update(flashckpt=None, flashckpt_proto=None, flashckpt_agent=None)
import torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
step, out = sys.argv[1:]
dcp_to_torch_save(step, out + "/converted.pt")
model = torch.load(out + "/model.pt", weights_only=False)
state = dict(zip(["model", "optimizer"], get_state_dict(model, torch.optim.AdamW(model.parameters()))))
dcp.load(state, checkpoint_id=step)
torch.save(state, out + "/loaded.pt")
"""


def test_stock_pytorch_reads_a_step_without_flashckpt(folder, tmp_path):
    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(network())
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer)
        kinds = {
            str(kind): torch.ones(2, 3).to(kind) for kind in (torch.bool, torch.complex64, torch.float8_e5m2)
        }
        plain = {
            **kinds,
            "empty": torch.empty(0),
            "rank": rank,
            "a.b": b"x" * 100_000,
            "a": {"b": torch.tensor(rank)},
        }
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, {"model": model, "optimizer": optimizer, "plain": plain})
            torch.save(checkpointer.load_checkpoint(), tmp_path / f"{rank}.pt")

    run_ranks(2, job)
    ours = torch.load(tmp_path / "0.pt", weights_only=False)
    torch.save(network(1), tmp_path / "model.pt")
    subprocess.run([sys.executable, "-W", "ignore", "-c", STOCK, folder / "step-1", tmp_path], check=True)
    converted, loaded = (
        torch.load(tmp_path / f"{name}.pt", weights_only=False) for name in ("converted", "loaded")
    )
    ours["plain"]["a"] = {"b~1": ours["plain"]["a"]["b"]}  # stock DCP has one name for it and "a.b"
    assert_same(converted["plain"], ours["plain"])
    for theirs in (converted, loaded):
        assert_same(dict(theirs["model"]), dict(ours["model"]))
        assert_same(theirs["optimizer"]["state"], ours["optimizer"]["state"])
        assert theirs["optimizer"]["param_groups"] == ours["optimizer"]["param_groups"]
