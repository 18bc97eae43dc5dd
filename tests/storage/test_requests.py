"""The requests that reach a server, and what happens where it refuses some or credentials are missing."""

import json
import os
import tempfile
import threading

import pytest

import flashckpt
from flashckpt import Checkpointer
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.storage import multipart, open_folder
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.objects import ObjectFolder
from flashckpt_proto.storage.stores import ComposingStore, MultiStorageStore
from harness.states import assert_same, stamped


def fill(mock, count):
    names = [f"file-{number}" for number in range(count)]
    mock.objects.update({f"run/{name}": name.encode() for name in names})
    return names


def gather(mock, operation, count):
    """Makes the server answer such requests only once `count` of them are under way together."""
    barrier = threading.Barrier(count, timeout=30)
    mock.before = lambda asked, _: asked == operation and barrier.wait()


def over_s3fs(kind, mock):
    return ObjectFolder(mock.url, kind("s3", Access.of_this_process({}), proven=True))


def test_files_are_removed_in_batches_of_a_thousand(mock_s3):
    folder = open_folder(mock_s3.url)
    folder.remove_all([])
    folder.remove_all(fill(mock_s3, 2051)[1:])
    assert (sorted(mock_s3.batches), mock_s3.calls) == ([50, 1000, 1000], ["DeleteObjects"] * 3)
    assert folder.list() == ["file-0"]


def test_a_key_that_a_batch_leaves_is_tried_again_and_its_lasting_error_is_raised(mock_s3):
    folder = open_folder(mock_s3.url)
    mock_s3.batch_errors["run/file-1"] = "InternalError"
    folder.remove_all(fill(mock_s3, 3))
    assert folder.list() == []
    mock_s3.batch_errors["run/file-1"], mock_s3.refused["Delete"] = "AccessDenied", (403, "AccessDenied")
    with pytest.raises(PermissionError, match="AccessDenied"):
        folder.remove_all(fill(mock_s3, 1500))
    assert folder.list() == ["file-1"]


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (400, "MissingContentMD5")])
def test_a_server_that_refuses_batches_gets_single_deletes(mock_s3, refusal):
    mock_s3.refused["DeleteObjects"] = refusal
    folder = open_folder(mock_s3.url)
    for _ in range(2):
        folder.remove_all(fill(mock_s3, 3))
        assert folder.list() == []
    assert mock_s3.calls.count("DeleteObjects") == 1


@pytest.mark.parametrize("kind", [ComposingStore, MultiStorageStore])
def test_the_other_stores_delete_in_parallel(mock_s3, monkeypatch, kind):
    monkeypatch.setenv("FLASHCKPT_STORAGE_PATIENCE", "0")
    gather(mock_s3, "Delete", 8)
    over_s3fs(kind, mock_s3).remove_all(fill(mock_s3, 8))
    assert not mock_s3.objects


@pytest.mark.parametrize("caller", ["trainer", "agent"])
def test_64_reads_or_listings_are_under_way_together(mock_s3, through_worker, monkeypatch, caller):
    monkeypatch.setenv("FLASHCKPT_STORAGE_PATIENCE", "0")
    folder = (open_folder if caller == "trainer" else through_worker)(mock_s3.url)
    names = fill(mock_s3, 64)
    gather(mock_s3, "Get", 64)
    assert in_parallel(lambda name: folder.read(name, 99).decode(), names, 64) == names
    gather(mock_s3, "List", 64)
    assert in_parallel(lambda name: folder.child(name).list(), names, 64) == [[]] * 64


def test_a_job_saves_to_a_server_without_conditional_writes(mock_s3):
    mock_s3.refused["ConditionalPut"] = (501, "NotImplemented")
    with Checkpointer(mock_s3.url, keep_last=1) as checkpointer:
        for step in (1, 2):
            checkpointer.save_checkpoint(step, stamped(step)).wait()
    assert_same(flashckpt.load(mock_s3.url), stamped(2))
    folder = open_folder(mock_s3.url)
    assert [folder.claim("mark"), folder.claim("mark"), folder.child("step-1").list()] == [True, False, []]
    assert mock_s3.calls.count("ConditionalPut") == 2  # one from the trainer, and one from the worker


def test_a_claim_by_token_loses_to_a_rival_whose_write_lands_later(mock_s3):
    def rival(operation, key):
        if operation == "Get":
            mock_s3.objects[key] = b"the rival's token"

    mock_s3.refused["ConditionalPut"], mock_s3.before = (501, "NotImplemented"), rival
    assert not open_folder(mock_s3.url).claim("mark")


@pytest.fixture
def keys(mock_s3, monkeypatch):
    """Takes the dummy keys out of the environment, and returns them."""
    found = [os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return found


def test_credentials_that_were_not_found_are_looked_up_again(
    mock_s3, keys, through_worker, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    monkeypatch.setenv("FLASHCKPT_STORAGE_PATIENCE", "0")
    folder = through_worker(mock_s3.url)
    with pytest.raises(PermissionError, match="no credentials were found"):
        folder.publish("file", [b"."])
    file.write_text("[default]\naws_access_key_id = {}\naws_secret_access_key = {}\n".format(*keys))
    folder.publish("file", [b"."])
    assert mock_s3.objects == {"run/file": b"."}


def test_a_credential_process_that_fails_once_fails_no_request(mock_s3, keys, tmp_path, monkeypatch):
    answer = json.dumps({"Version": 1, "AccessKeyId": keys[0], "SecretAccessKey": keys[1]})
    (script := tmp_path / "keys.sh").write_text(f"mkdir {tmp_path}/asked && exit 1\necho '{answer}'\n")
    (config := tmp_path / "config").write_text(f"[default]\ncredential_process = /bin/sh {script}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    assert open_folder(mock_s3.url).claim("mark") and (tmp_path / "asked").exists()


def test_msc_without_a_temporary_folder_names_the_remedy(mock_s3, tmp_path, monkeypatch):
    monkeypatch.setattr(multipart, "PART_BYTES", 10)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(OSError, match="give the agent a TMPDIR"):
        over_s3fs(MultiStorageStore, mock_s3).write("file", memoryview(bytes(11)))
