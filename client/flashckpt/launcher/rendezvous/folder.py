"""Elects the launcher that hosts the job's store, through a folder that all nodes share.

The file `host-N` has the address of the Nth host, and is made by exclusive create. Whoever finds that host
gone tries to make the next file, and reads it if another was first. So nothing depends on a lock or on a
fresh listing, and what an earlier job has left is just a host that is gone. A host keeps touching its file,
so that a node which cannot reach it does not take its place.
"""

import json
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from flashckpt.launcher.task import Task
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.helper_threads import within

_HOST_FILE = re.compile(r"host-([0-9]{1,18})")
_STORAGE_SECONDS = 120.0
_TOUCH_SECONDS = 0.5


class HostLost(DistError):
    """The launcher that hosted the store has died or fallen silent, and another will be elected."""


class HostUnreachable(HostLost):
    """The host lives, and this node cannot reach it."""


class JobEnded(Exception):
    """The host has gone because the job is over."""


class Connection:
    """The calls to one host. One that fails, or has no answer in time, is the last."""

    def __init__(self, seconds: float) -> None:
        self.is_lost = False
        self.stuck: list[Task] = []
        self._seconds = seconds

    def call(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if self.is_lost:
            raise HostLost("the node that hosted the rendezvous was lost")
        results: list[Any] = []
        task = Task(lambda: results.append(work(*arguments)))
        for _ in range(10):  # in parts, so that a pause of this launcher counts as only one of them
            task.join(self._seconds / 10)
        if results:
            return results[0]
        self.stuck += [task] * task.is_alive()
        self.is_lost = True
        if task.error and not isinstance(task.error, DistError | OSError):
            raise task.error
        raise HostLost("the node that hosted the rendezvous was lost")


class _GuardedStore:
    """A store whose calls go through a `Connection`."""

    def __init__(self, store: Store, connection: Connection) -> None:
        self.store, self.connection = store, connection

    def __getattr__(self, name: str) -> Any:
        return partial(self.connection.call, getattr(self.store, name))


def prefixed(prefix: str, store: Any) -> Store:
    """Returns a `PrefixStore` of any store, also of one that `FolderElection` has given."""
    if isinstance(store, _GuardedStore):
        return cast(Store, _GuardedStore(PrefixStore(prefix, store.store), store.connection))
    return PrefixStore(prefix, store)


class FolderElection:
    """One launcher's part in the election. `silence` is the seconds after which a host counts as gone."""

    def __init__(self, folder: Path, node: str, silence: float) -> None:
        self.lost_hosts: list[str] = []
        self._folder, self._node, self._silence = folder, node, silence
        self._number = 0  # of the host that this launcher has last reached
        self._server: TCPStore | None = None
        self._connections: list[Connection] = []

    @property
    def is_stuck(self) -> bool:
        return any(task.is_alive() for connection in self._connections for task in connection.stuck)

    def connect(self) -> Store:
        """Returns the store of the newest host, which may now be this launcher."""
        number = self._number or self._on_folder(self._newest_number)
        while True:
            has_ended = self._exists(f"host-{number}.ended")
            if has_ended and self._number:
                raise JobEnded
            if not (has_ended or self._exists(f"host-{number + 1}")):
                host = self._claim_or_read(number)
                touched, since = self._touched(number), time.monotonic()
                if host and (store := self._reach(*host)):
                    self._number = number
                    return store
                if self._number and self._exists(f"host-{number}.ended"):
                    raise JobEnded
                if number != self._number:  # a host that has answered before and now refuses is dead
                    time.sleep(max(0, since + 4 * _TOUCH_SECONDS - time.monotonic()))
                if host and self._touched(number) != touched:
                    raise HostUnreachable(
                        f"its host lives, and cannot be reached at {host[0].split(' ')[0]}:{host[1]}"
                    )
                self.lost_hosts += host[:1] if host else []
            self._server = None
            number += 1

    def is_superseded(self) -> bool:
        """Returns whether others have given this host up, as after a pause."""
        return self._exists(f"host-{self._number + 1}")

    def has_job_ended(self) -> bool:
        return self._exists(f"host-{self._number}.ended")

    def leave(self, *, has_job_ended: bool) -> None:
        """After the job's end a host goes on serving, so that the others can read how it has ended."""
        if not has_job_ended:
            self._server = None
        elif self._number:
            with suppress(CheckpointError):
                self._on_folder((self._folder / f"host-{self._number}.ended").touch)

    def _touched(self, number: int) -> int:
        def look() -> int:
            with (self._folder / f"host-{number}").open() as file:  # NFS asks its server at an open
                return os.fstat(file.fileno()).st_mtime_ns

        return int(self._on_folder(look))

    def _keep_touching(self, path: Path, port: int) -> None:
        while getattr(self._server, "port", None) == port:
            with suppress(OSError):
                os.utime(path)
            time.sleep(_TOUCH_SECONDS)

    def _newest_number(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        matches = (_HOST_FILE.fullmatch(path.name) for path in self._folder.iterdir())
        return max((int(match[1]) for match in matches if match), default=1)

    def _claim_or_read(self, number: int) -> tuple[str, int] | None:
        """Returns the name and the port of that host, or None if it never wrote them."""
        path, deadline = self._folder / f"host-{number}", time.monotonic() + self._silence

        def claim() -> None:
            with suppress(FileExistsError), path.open("x") as file:
                self._server = TCPStore(self._node.split(" ")[0], 0, is_master=True, wait_for_workers=False)
                self._server.set("host", self._node)
                json.dump([self._node, self._server.port], file)
                Task(partial(self._keep_touching, path, self._server.port))

        def read() -> tuple[str, int] | None:
            with suppress(FileNotFoundError, ValueError, TypeError):
                name, port = json.loads(path.read_bytes())
                return str(name), int(port)
            return None

        self._on_folder(claim)
        while not (host := self._on_folder(read)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return cast("tuple[str, int] | None", host)

    def _reach(self, name: str, port: int) -> Store | None:
        address, connection = name.split(" ")[0], Connection(self._silence)
        self._connections = [*(other for other in self._connections if other.stuck), connection]

        def open_store() -> TCPStore | None:
            socket.create_connection((address, port), self._silence).close()  # c10d would retry a refusal
            store = TCPStore(address, port, is_master=False, timeout=timedelta(seconds=self._silence))
            return store if store.check(["host"]) and store.get("host").decode() == name else None

        with suppress(HostLost):
            if store := connection.call(open_store):
                return cast(Store, _GuardedStore(store, connection))
        return None

    def _exists(self, name: str) -> bool:
        return bool(self._on_folder((self._folder / name).exists))

    def _on_folder(self, work: Callable[[], Any]) -> Any:
        try:
            return within(_STORAGE_SECONDS, str(self._folder), work)
        except OSError as error:
            raise CheckpointError(f"cannot meet in {self._folder}: {error.strerror or error}") from error
