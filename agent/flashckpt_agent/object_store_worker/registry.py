"""Keeps a worker client for each of a node's runs that lies in an object store."""

import os
import threading
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from flashckpt_agent.object_store_worker.client import WorkerClient
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import run_key
from flashckpt_proto.storage import Folder, urls
from flashckpt_proto.storage.local import LocalFolder
from flashckpt_proto.storage.objects import ObjectFolder

SUFFIX = ".access-v1"


class WorkerRegistry:
    """Opens runs' folders.

    It stores each run's access in the runtime folder, where a later agent finds it.
    """

    def __init__(self, runtime: Path) -> None:
        self._runtime = runtime
        self._clients: weakref.WeakValueDictionary[str, WorkerClient] = weakref.WeakValueDictionary()
        self._stored = {path.name.removesuffix(SUFFIX) for path in runtime.glob(f"*{SUFFIX}")}
        self._lock = threading.Lock()

    def folder(self, policy: pb.Run, access: str = "") -> Folder:
        """Returns a run's folder. With `access`, all who hold that folder use those settings from now on."""
        if not urls.is_url(policy.directory):
            return LocalFolder(policy.directory)  # the trainer has resolved it, and its share may hang
        key = run_key(policy)
        with self._lock:
            client = self._clients.setdefault(key, WorkerClient(policy.directory))
            if not (access or client.access):
                with suppress(OSError):
                    access = self._path(key).read_text()
            if access and access != client.access:
                client.renew(access)
        return ObjectFolder(policy.directory, client)

    def remember(self, policy: pb.Run, access: str) -> None:
        """Stores a run's access, readable by this user alone."""
        self.folder(policy, access)
        path = self._path(run_key(policy))
        with self._lock:
            self._stored.add(run_key(policy))
            draft = path.with_name(f"draft{SUFFIX}")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                file.write(access)
            draft.replace(path)

    def keep_only(self, keys: Collection[str]) -> None:
        """Forgets the access, and stops the worker, of every run but these."""
        with self._lock:
            for key in self._stored.difference(keys):
                self._stored.remove(key)
                self._path(key).unlink(missing_ok=True)
                if client := self._clients.get(key):
                    client.stop()

    def _path(self, key: str) -> Path:
        return self._runtime / f"{key}{SUFFIX}"
