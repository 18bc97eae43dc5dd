"""What is particular to an object store: credentials, parts and retries."""

import io
import os
import subprocess
import sys
import traceback
import tracemalloc
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

import flashckpt
from flashckpt import Checkpointer, CheckpointError
from flashckpt_proto.storage import multipart, open_folder, stores
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.objects import ObjectFolder
from flashckpt_proto.storage.stores import ComposingStore
from harness import until
from harness.scraping import free_port, scrape
from harness.states import assert_same, stamped, with_frozen_base
from storage.seaweed import KEYS, credentials

LARGE = 9_000_000  # elements: three parts
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def become(monkeypatch, name):
    for variable, value in credentials(name).items():
        monkeypatch.setenv(variable, value)


@pytest.mark.slow
def test_each_run_writes_with_its_trainers_credentials_and_they_show_nowhere(s3, node, monkeypatch, capfd):
    agent = node.start_agent(
        env={**credentials("unknown"), "AWS_PROFILE": "absent", "AWS_SESSION_TOKEN": "x"}
    )
    runs = {}
    for name in ("trainer", "second"):
        become(monkeypatch, name)
        runs[name] = Checkpointer(f"{s3.url}/{name}")
    for name, checkpointer in runs.items():
        s3.relay.writers.clear()
        checkpointer.save_checkpoint(1, stamped(1)).wait()
        assert s3.relay.writers == {KEYS[name][0]}
    status = subprocess.run(
        [sys.executable, "-m", "flashckpt", "status", "--json"], capture_output=True
    ).stdout
    assert b"/second" in status
    shown = [status, *map(s3.fs.cat_file, s3.fs.find(s3.url)), *map(Path.read_bytes, node.segments())]
    assert "aiohttp" not in Path(f"/proc/{agent.pid}/maps").read_text()

    def holding_secrets():
        # In another process, because closing a lease here would unlock it.
        found = subprocess.run(
            ["grep", "-rlsF", "-D", "skip", "dummy-", node.runtime], capture_output=True, text=True
        )
        return found.stdout.splitlines()

    assert {os.stat(path).st_mode & 0o777 for path in holding_secrets()} == {0o600}
    for checkpointer in runs.values():
        checkpointer.close()
    until(lambda: not holding_secrets() and not psutil.Process(agent.pid).children())
    shown += [text.encode() for text in capfd.readouterr()]
    assert not [text for text in shown if b"DUMMY" in text or b"dummy" in text]


def test_wrong_credentials_are_named_but_not_quoted(s3, monkeypatch):
    become(monkeypatch, "unknown")
    for call in (Checkpointer, flashckpt.load):
        with pytest.raises(CheckpointError, match=r"credentials \(InvalidAccessKeyId\)") as raised:
            call(s3.url)
        assert "dummy" not in "".join(traceback.format_exception(raised.value)).lower()


def test_credentials_that_only_read_restore_and_leave_the_writers_alone(s3, monkeypatch):
    with Checkpointer(s3.url) as writer:
        writer.save_checkpoint(1, stamped(1)).wait()
        become(monkeypatch, "reader")
        with Checkpointer(s3.url) as reader:
            assert_same(reader.load_checkpoint(), stamped(1))
            with pytest.raises(CheckpointError, match="Cannot save"):
                reader.save_checkpoint(2, stamped(2))
        writer.save_checkpoint(2, stamped(2)).wait()
    assert_same(flashckpt.load(s3.url), stamped(2))


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_an_upload_goes_in_parallel_parts_and_outlasts_a_kill(s3, node, victim):
    agent = node.start_agent()
    with Checkpointer(s3.url) as checkpointer:
        s3.hold()
        handle = checkpointer.save_checkpoint(1, stamped(1, size=LARGE))
        until(lambda: sorted(s3.relay.parts) == [1, 2, 3])
        s3.wait_until_held()
        if victim == "server":
            s3.stop()
            s3.resume()
        else:
            (worker,) = psutil.Process(agent.pid).children()
            worker.kill()
            s3.release()
        handle.wait()
    assert_same(flashckpt.load(s3.url), stamped(1, size=LARGE))


def test_an_upload_whose_stream_ends_leaves_nothing(s3):
    def read(count):
        if count < multipart.PART_BYTES:
            raise ConnectionResetError
        return bytes(count)

    with pytest.raises(ConnectionResetError):
        open_folder(s3.url).store.put(f"{s3.url}/file", multipart.PART_BYTES + 1, read)
    assert (s3.relay.parts, open_folder(s3.url).list(), s3.unfinished_uploads()) == ([1], [], [])


def test_an_uploads_memory_does_not_grow_with_its_size(s3, monkeypatch):
    monkeypatch.setattr(multipart, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(multipart, "SENDERS", 2)
    folder, data = open_folder(s3.url), memoryview(bytes(100 << 20))
    folder.claim("connected")
    tracemalloc.start()
    try:
        folder.write("file", data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert folder.source("file").size() == len(data)
    assert peak < len(data) / 2


def test_stock_dcp_reads_ours_from_the_store_and_we_read_foreign_ones_there(s3):
    with Checkpointer(s3.url) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1))
    dcp.load(state := stamped(0), checkpoint_id=f"{s3.url}/step-1")
    assert_same(state, stamped(1))
    dcp.save(stamped(2), checkpoint_id=f"{s3.url}/stock")
    assert_same(flashckpt.load(f"{s3.url}/stock"), stamped(2))
    torch.save(stamped(3), saved := io.BytesIO())
    s3.fs.pipe_file(f"{s3.url}/model.pt", saved.getvalue())
    assert_same(flashckpt.load(f"{s3.url}/model.pt"), stamped(3))
    with pytest.raises(CheckpointError, match="no committed checkpoint"):
        flashckpt.load(f"{s3.url}/nothing")


def test_many_files_are_removed_at_once_through_the_worker(s3, through_worker):
    folder, names = through_worker(s3.url), ["a b+%", "<&>", "é"]
    for name in (*names, "kept"):
        folder.publish(name, [b"."])
    folder.remove_all([*names, "absent"])
    assert folder.list() == ["kept"]


class GoogleCalls:
    """The two requests of Google's JSON API that gcsfs has no method for, played on s3fs."""

    def __init__(self, fs):
        self.fs, self.location_type, self.answers_to_lose = fs, "region", 0
        self.hard_deleted = []

    def __call__(self, method, path, bucket, key=None, *, json=None, json_out=False):
        if path.endswith("/storageLayout"):
            return {"locationType": self.location_type}
        sources = [f"{bucket}/{source['name']}" for source in json["sourceObjects"]]
        self.fs.pipe_file(f"{bucket}/{key}", b"".join(map(self.fs.cat_file, sources)))
        if json.get("deleteSourceObjects"):
            for source in sources:
                self.fs.rm_file(source)
            self.hard_deleted += sources
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            raise ConnectionResetError


@pytest.fixture
def composing(s3, monkeypatch):
    """A folder in the store that is meant for gs://, over s3fs, which has most of gcsfs's calls."""
    monkeypatch.setattr(multipart, "PART_BYTES", 1000)
    monkeypatch.setattr("flashckpt_proto.storage.stores._COMPOSED", 2)
    store = ComposingStore("s3", Access.of_this_process({}), proven=True)
    store.fs.call = GoogleCalls(s3.fs)
    return ObjectFolder(s3.url, store)


def test_the_store_that_composes_objects_over_another_fsspec_library(composing):
    folder, data = composing, os.urandom(3500)
    assert folder.list() == []
    folder.write("file", memoryview(data))
    assert [folder.claim("mark"), folder.claim("mark")] == [True, False]
    assert (sorted(folder.list()), folder.read("file", len(data)) == data) == (["file", "mark"], True)
    folder.remove_all(["file", "absent", "mark"])
    assert folder.list() == []


def test_composing_deletes_every_part_itself_so_that_soft_delete_keeps_none(composing):
    composing.write("file", memoryview(bytes(3500)))
    assert len(set(composing.store.fs.call.hard_deleted)) == 4 + 2


def test_an_upload_starts_again_if_the_answer_to_its_compose_is_lost(composing):
    composing.store.fs.call.answers_to_lose = 1
    composing.write("file", memoryview(data := os.urandom(3500)))
    assert (composing.list(), composing.read("file", len(data))) == (["file"], data)


def test_a_zonal_bucket_is_named_before_any_part_is_sent(composing, s3):
    composing.store.fs.call.location_type = "zone"
    with pytest.raises(OSError, match=r"zonal bucket.*regional"):
        composing.write("file", memoryview(bytes(3500)))
    assert not s3.relay.writers


def test_frozen_weights_are_uploaded_once_and_then_copied_within_the_store(s3, node):
    node.start_agent("--metrics", f"127.0.0.1:{(port := free_port())}")
    model = with_frozen_base()
    for steps in ((1, 2), (3,)):
        with Checkpointer(s3.url, keep_last=1) as ckpt:
            for step in steps:
                ckpt.save_checkpoint(step, {"model": model}).wait()
    assert model[0].weight.nbytes < scrape(port)["persisted_bytes_total"] < 1.2 * model[0].weight.nbytes
    assert_same(flashckpt.load(s3.url)["model"], model.state_dict())


def test_a_large_object_is_copied_in_parts(s3, monkeypatch):
    monkeypatch.setattr(stores, "_COPIED_PART_BYTES", 5 << 20)
    folder, data = open_folder(s3.url), os.urandom(11 << 20)
    folder.publish("original", [data])
    folder.child("next").share(folder, "original", "copy")
    assert folder.child("next").read("copy", len(data)) == data
    assert not s3.unfinished_uploads()
