"""What must hold wherever the folder is. Each test runs on a local one and on S3."""

import json

import pytest
import torch

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError, CheckpointWarning, cli
from flashckpt_proto.catalog import list_run
from flashckpt_proto.storage import open_folder
from harness import KILLED, die, run_ranks, until
from harness.states import assert_same, stamped

LARGE = 9_000_000  # elements: three parts of an upload


def committed(url):
    return sorted(save.step for save in list_run(open_folder(url)).saves() if save.listing.committed)


def verify(url, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["flashckpt", "verify", url, "--json"])
    with pytest.raises(SystemExit):
        cli.main()
    return json.loads(capsys.readouterr().out)


def test_the_folder_keeps_its_promises(place):
    folder = open_folder(place.url).child("below")
    assert folder.list() == []
    folder.make(parents=True)
    assert [folder.claim("a b+%"), folder.claim("a b+%")] == [True, False]
    folder.publish("file", [b"old"])
    folder.publish("file", [b"0123", memoryview(b"456789")])
    assert sorted(folder.list()) == ["a b+%", "file"]
    assert open_folder(place.url).list() == ["below"]
    assert (folder.read("file", 10), folder.read("a b+%", 10)) == (b"0123456789", b"")
    source, buffers = folder.source("file"), [memoryview(bytearray(n)) for n in (2, 0, 3)]
    source.read_into(4, buffers)
    assert (source.size(), list(map(bytes, buffers))) == (10, [b"45", b"", b"678"])
    for start in (6, 20):
        with pytest.raises(OSError, match="ends before"):
            source.read_into(start, buffers)
    with pytest.raises(OSError, match="at most 9 bytes"):
        folder.read("file", 9)
    folder.remove("file")
    folder.remove("file")
    for absent in (lambda: folder.read("file", 10), source.size):
        with pytest.raises(FileNotFoundError):
            absent()


def test_commit_retention_damage_and_verify(place, capsys, monkeypatch):
    with Checkpointer(place.url + "/", keep_last=2) as checkpointer:
        assert checkpointer.restore(stamped(0)) is None
        open_folder(place.url).publish("notes.txt", [b"mine"])
        for step in (1, 4, 2, 3, 3):
            checkpointer.save_checkpoint(step, stamped(step))
    run = open_folder(place.url)
    assert (committed(place.url), run.child("step-1").list(), run.read("notes.txt", 9)) == (
        [2, 3],
        [],
        b"mine",
    )
    assert_same(flashckpt.load(place.url), stamped(3))
    assert verify(place.url, capsys, monkeypatch)["ok"]

    (name,) = [name for name in run.child("step-3").list() if name.endswith(".distcp")]
    data = bytearray(run.child("step-3").read(name, 1 << 20))
    data[9000] ^= 1
    run.child("step-3").publish(name, [data])
    problems = [
        p["file"] for step in verify(place.url, capsys, monkeypatch)["steps"] for p in step["problems"]
    ]
    assert problems == [run.child("step-3").path(name)]
    with Checkpointer(place.url) as checkpointer, pytest.warns(CheckpointWarning, match="step 3"):
        assert_same(checkpointer.load_checkpoint(), stamped(2))


def test_two_nodes_commit_together_and_other_ranks_read_their_ranges(place, node, nodes):
    def spread(rank, ranks, values):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        return {
            "w": distribute_tensor(values, init_device_mesh("cpu", (ranks,)), [Shard(0)], src_data_rank=None)
        }

    def save(rank, url):
        with Checkpointer(url) as checkpointer:
            checkpointer.save_checkpoint(1, spread(rank, 2, torch.arange(LARGE)[::3].clone())).wait()

    def load(rank, url):
        flashckpt.load(url, state := spread(rank, 3, torch.zeros(LARGE // 3, dtype=torch.int64)))
        return torch.equal(state["w"].to_local(), torch.arange(LARGE)[::3].chunk(3)[rank])

    run_ranks([node, *nodes(1)], save, place.url)
    assert run_ranks(3, load, place.url) == [True] * 3
    if hasattr(place, "relay"):
        assert place.relay.fetched < 1.3 * 8 * LARGE / 3


def crash(rank, url):
    Checkpointer(url).save_checkpoint(7, stamped(7), MEMORY).wait()
    die()


def test_a_rescue_is_finished_by_an_agent_that_adopts_the_slots(place, node):
    place.hold()
    assert run_ranks(1, crash, place.url, group=False) == [KILLED]
    place.wait_until_held()
    node.kill_agent()
    place.release()
    assert committed(place.url) == []
    node.start_agent(env={"AWS_ACCESS_KEY_ID": "DUMMYOTHERID", "AWS_SECRET_ACCESS_KEY": "dummy-other"})
    until(lambda: committed(place.url))
    assert_same(flashckpt.load(place.url), stamped(7))


def test_storage_that_stops_in_mid_upload_costs_no_save(place, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_STORAGE_PATIENCE", "0.5")
    with Checkpointer(place.url, keep_last=1) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1)).wait()
        place.hold()
        handle = checkpointer.save_checkpoint(2, stamped(2, size=LARGE))
        place.wait_until_held()
        place.stop()
        with pytest.raises(CheckpointError, match="Step 2 was not written"):
            handle.wait()
        checkpointer.save_checkpoint(3, stamped(3), MEMORY).wait()
        place.resume()
        monkeypatch.delenv("FLASHCKPT_STORAGE_PATIENCE")  # the server answers before all of it is ready
        assert committed(place.url) == [1]
        assert_same(flashckpt.load(place.url), stamped(1))
        open_folder(place.url).publish("notes.txt", [b"writable again"])
    assert committed(place.url) == [3]
    assert_same(flashckpt.load(place.url), stamped(3))


def test_a_deleted_folder_is_not_brought_back(place):
    checkpointer = Checkpointer(place.url)
    checkpointer.save_checkpoint(1, stamped(1), MEMORY).wait()
    place.delete()
    with pytest.raises(CheckpointError, match="deleted or replaced"):
        checkpointer.close()
    with Checkpointer(place.url) as checkpointer:
        assert checkpointer.restore(stamped(0)) is None
