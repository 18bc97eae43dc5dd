"""The couriers of a node's runs, and their access, which waits in the runtime folder for a later agent."""

import os
import threading
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from flashckpt_agent.object_store_worker.courier import Courier
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import run_key
from flashckpt_proto.storage import Folder, open_folder, urls
from flashckpt_proto.storage.objects import ObjectFolder

SUFFIX = ".access-v1"


class Keyring:
    def __init__(self, runtime: Path) -> None:
        self._runtime = runtime
        self._couriers: weakref.WeakValueDictionary[str, Courier] = weakref.WeakValueDictionary()
        self._stored = {path.name.removesuffix(SUFFIX) for path in runtime.glob(f"*{SUFFIX}")}
        self._lock = threading.Lock()

    def folder(self, policy: pb.Run, access: str = "") -> Folder:
        """A run's folder. With `access`, all who have it act under that from now on."""
        if not urls.is_url(policy.directory):
            return open_folder(policy.directory)
        key = run_key(policy)
        with self._lock:
            courier = self._couriers.setdefault(key, Courier(policy.directory))
            if not (access or courier.access):
                with suppress(OSError):
                    access = self._path(key).read_text()
            if access and access != courier.access:
                courier.renew(access)
        return ObjectFolder(policy.directory, courier)

    def remember(self, policy: pb.Run, access: str) -> None:
        self.folder(policy, access)
        path = self._path(run_key(policy))
        with self._lock:
            self._stored.add(run_key(policy))
            draft = path.with_name(f"draft{SUFFIX}")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                file.write(access)
            draft.replace(path)

    def keep_only(self, keys: Collection[str]) -> None:
        with self._lock:
            for key in self._stored.difference(keys):
                self._stored.remove(key)
                self._path(key).unlink(missing_ok=True)
                if courier := self._couriers.get(key):
                    courier.dismiss()

    def _path(self, key: str) -> Path:
        return self._runtime / f"{key}{SUFFIX}"
