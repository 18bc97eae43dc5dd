"""URLs, settings and failures, with no server and no client."""

import errno
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from flashckpt_proto.errors import UsageError
from flashckpt_proto.storage import open_folder, urls
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.retrying import Retries


@pytest.mark.parametrize(
    "text", ["s3://b/a/run/", "S3://b//a/./run", " s3a://b/a/run", str(Path("s3://b/a/run"))]
)
def test_every_spelling_of_a_url_is_one_location(text):
    assert urls.clean(text) == "s3://b/a/run"


def test_a_file_url_is_a_path(tmp_path):
    assert open_folder((tmp_path / "a run").as_uri()) == open_folder(tmp_path / "a run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s3://id:hush@bucket/run", "credentials"),
        ("s3://id:hush/hush@bucket/run", "credentials"),
        ("gs://bucket/run?token=hush", "credentials"),
        ("https://id:hush@127.0.0.1/run", "cannot be a https://"),
        ("simplecache::s3://bucket/hush", "cannot be a simplecache::s3://"),
        ("s3://", "name of a bucket"),
        ("s3://127.0.0.1:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://bucket/a/../b", r"\.\."),
    ],
)
def test_a_wrong_url_is_refused_and_not_repeated(text, message):
    with pytest.raises(UsageError, match=message) as raised:
        urls.clean(text)
    assert "hush" not in str(raised.value)


def test_a_workers_environment_has_the_trainers_settings_and_none_of_the_agents(monkeypatch):
    trainer = {"AWS_PROFILE": "mine", "FLASHCKPT_STORAGE_ENV": "A, B", "A": "mine", "OTHER_TOKEN": "mine"}
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", trainer)
        access = Access.decode(Access.of_this_process({}).encode())
    agent = {"AWS_SESSION_TOKEN": "its", "https_proxy": "its", "B": "its", "PATH": "/bin"}
    del trainer["OTHER_TOKEN"]
    assert access.over(agent) == {"PATH": "/bin", **trainer}
    assert "mine" not in repr(access)


class RefusalError(Exception):
    def __init__(self, status, code):
        super().__init__("signed with hush")
        self.response = {"ResponseMetadata": {"HTTPStatusCode": status}, "Error": {"Code": code}}


@pytest.mark.parametrize(
    ("error", "number", "tries"),
    [
        (RefusalError(503, "SlowDown"), errno.EAGAIN, 3),
        (RefusalError(400, "RequestTimeout"), errno.EAGAIN, 3),
        (ConnectionResetError("proxy id:hush"), errno.EAGAIN, 3),
        (RefusalError(400, "ExpiredToken"), errno.EACCES, 1),
        (RefusalError(403, "hush"), errno.EACCES, 1),
        (ValueError("hush"), errno.EIO, 1),
    ],
)
def test_only_what_may_pass_is_tried_again_and_no_librarys_words_get_out(error, number, tries):
    made = []

    def request():
        made.append(1)
        raise error

    with pytest.raises(OSError) as raised:
        Retries(0, proven=True).call(request)
    assert (raised.value.errno, len(made), raised.value.__context__) == (number, tries, None)
    assert "hush" not in "".join(traceback.format_exception(raised.value))


def test_the_agent_does_not_import_fsspec():
    program = "import sys, flashckpt_agent.daemon; print('fsspec' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
