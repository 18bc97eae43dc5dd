import errno
import os
import secrets
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest

from flashckpt_agent.object_store_worker.client import WorkerClient
from flashckpt_proto.storage import open_folder
from flashckpt_proto.storage.objects import ObjectFolder
from harness import delete_folder, missing_tool, until
from storage.mock_s3 import MockS3
from storage.seaweed import BUCKET, Relay, Server, credentials, settings


@pytest.fixture(scope="session")
def server():
    program = shutil.which(
        "weed", path=f"{os.environ['PATH']}:{Path(__file__).parents[2]}/.venv-seaweedfs/bin"
    )
    if not program:
        missing_tool("needs SeaweedFS: micromamba create -y -p ./.venv-seaweedfs -c conda-forge seaweedfs")
    with tempfile.TemporaryDirectory(prefix="seaweed-") as root:
        server = Server(program, Path(root))
        try:
            yield server
        finally:
            server.close()


class Local:
    """The disk stops with an error."""

    def __init__(self, node, folder):
        self.url, self._node = str(folder), node
        self.hold, self.wait_until_held = node.hold_disk, node.wait_until_disk_is_held
        self.release = self.resume = node.release_disk

    def stop(self):
        self._node.fail_disk(errno.EIO)
        (self._node.root / "hold").unlink()

    def delete(self):
        delete_folder(self.url)


class S3:
    """The server stops by SIGKILL."""

    def __init__(self, server):
        import s3fs

        self.url = f"s3://{BUCKET}/{secrets.token_hex(4)}/a run é"
        self.server, self.relay = server, Relay(server.port)
        self.hold, self.release = self.relay.hold, self.relay.release
        key, secret = credentials("trainer").values()
        self.fs = s3fs.S3FileSystem(
            key=key, secret=secret, endpoint_url=f"http://127.0.0.1:{server.port}", use_listings_cache=False
        )

    def wait_until_held(self):
        until(self.relay.held.is_set)

    def stop(self):
        self.server.kill()
        self.relay.release()

    def resume(self):
        self.server.start()

    def delete(self):
        self.fs.rm(self.url, recursive=True)

    def unfinished_uploads(self):
        prefix = self.url.removeprefix(f"s3://{BUCKET}/")
        return [
            upload for upload in self.fs.list_multipart_uploads(BUCKET) if upload["Key"].startswith(prefix)
        ]


@pytest.fixture
def no_settings(tmp_path, monkeypatch):
    """Removes the storage settings of whoever runs the tests."""
    import fsspec.config

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "FLASHCKPT_STORAGE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FSSPEC_CONFIG_DIR", str(tmp_path / "none"))
    monkeypatch.delitem(fsspec.config.conf, "s3", raising=False)


@pytest.fixture
def mock_s3(no_settings, monkeypatch):
    mock = MockS3()
    for name, value in settings(mock.server_port).items():
        monkeypatch.setenv(name, value)
    yield mock
    mock.close()


@pytest.fixture
def through_worker():
    """`through_worker(url)` opens a folder as the agent does, by default with this process's access."""
    clients, before = [], set(psutil.Process().children())

    def open_through_worker(url, access=None):
        clients.append(client := WorkerClient(url))
        client.renew(access or open_folder(url).store.access)
        return ObjectFolder(url, client)

    def workers():
        return set(psutil.Process().children()) - before

    open_through_worker.workers = workers
    yield open_through_worker
    for client in clients:
        client.stop()
    until(lambda: not workers())


@pytest.fixture
def s3(server, no_settings, monkeypatch):
    place = S3(server)
    for name, value in settings(place.relay.port).items():
        monkeypatch.setenv(name, value)
    server.start()
    if not place.fs.exists(BUCKET):
        place.fs.call_s3("create_bucket", Bucket=BUCKET)
    yield place
    place.relay.close()


@pytest.fixture(params=["local", "s3"])
def place(request, node, folder):
    """Somewhere for a run, with an agent running."""
    found = request.getfixturevalue("s3") if request.param == "s3" else Local(node, folder)
    found.agent = node.start_agent()
    return found
