"""Coordinates the launchers between two rendezvous.

The rendezvous decides who the members are. A *generation* is one start of all members' workers, and has keys
of its own in the members' store. That makes restarts reliable in three ways.

Each generation's workers get a new, empty store, since in an old one they would find dead peers' addresses. A
node that ends a generation posts the cause, so the others restart at once and not when a collective fails.
And while the members stay the same they only wait for each other, which spares the rendezvous its sleeps.
"""

import contextlib
import enum
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import Store, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)

from flashckpt.launcher import elastic
from flashckpt.launcher.rendezvous.folder import HostLost, prefixed
from flashckpt.launcher.rendezvous.handler import Rendezvous
from flashckpt.launcher.workers import Stopping

_GAVE_UP = "flashckpt/gave-up"


class JobFailed(Exception):
    """The job is over, and not because a worker of this node failed."""


class GenerationEnded(Exception):
    """The generation ended before this node's workers started."""


class Kind(str, enum.Enum):
    """The kinds of reason for which a generation ends."""

    FAILURE = "failure"
    HANG = "hang"
    MEMBERS = "members"
    LEFT = "left"  # a node finished and got tired of waiting for the rest


@dataclass(frozen=True)
class Cause:
    """Why a generation has ended, with the words for the user."""

    kind: Kind
    text: str


NODE_LOST = Cause(Kind.MEMBERS, "a node was lost")


class Generations(RendezvousHandler):
    """Stands between torchelastic's agent and its rendezvous, and hands it one generation after another."""

    def __init__(self, rendezvous: RendezvousHandler, max_nodes: int, stopping: threading.Event) -> None:
        self._rendezvous = rendezvous
        self._max_nodes = max_nodes
        self._stopping = stopping
        self._timeout = elastic.join_timeout(rendezvous)
        self._members: RendezvousInfo | None = None
        self._round = 0
        self._number = 0
        self._worker_store: TCPStore | None = None
        self.is_leaving = False  # the others go on without this node

    @property
    def members(self) -> RendezvousInfo:
        assert self._members is not None
        return self._members

    def store_if_joined(self) -> Store | None:
        return self._members.store if self._members else None

    def meet(self) -> bool:
        """Waits until all members are ready for a new generation. True if that took a new rendezvous."""
        deadline = time.monotonic() + self._timeout
        before = self._members
        while True:
            if self._members is None or self.change_of_members():
                self._join()
                deadline = time.monotonic() + self._timeout  # a spare node may have waited for days
            with contextlib.suppress(GenerationEnded, HostLost):
                self._enter_generation()
                self._wait(self._all_ready, deadline)
                return self._members is not before

    def end(self, cause: Cause) -> Cause:
        """Ends this generation on all nodes. If another node was first, its cause is the one returned."""
        try:
            if first := self._posted_cause():
                return first
            self._store.set(self._key("cause"), json.dumps([cause.kind, cause.text]))
        except HostLost:
            return NODE_LOST
        return cause

    def cause(self) -> Cause | None:
        """Returns why this generation has ended, if it has. Raises if another node has given the job up."""
        try:
            return self._posted_cause()
        except HostLost:
            return NODE_LOST

    def tell_why(self, text: str) -> None:
        """Posts why this generation was needed, for the workers of a node that was not in the last."""
        with contextlib.suppress(HostLost):
            self._store.compare_set(self._key("why"), "", text)

    def why(self) -> str | None:
        with contextlib.suppress(HostLost):
            if self._store.check([self._key("why")]):
                return self._store.get(self._key("why")).decode()
        return None

    def _posted_cause(self) -> Cause | None:
        if self._store.check([_GAVE_UP]):
            raise JobFailed(f"another node gave up: {self._store.get(_GAVE_UP).decode()}")
        if not self._store.check([self._key("cause")]):
            return None
        kind, text = json.loads(self._store.get(self._key("cause")))
        return Cause(Kind(kind), text)

    def change_of_members(self) -> Cause | None:
        """Returns the cause for a restart if a node was lost, or one is waiting for which there is room."""
        waiting = self._rendezvous.num_nodes_waiting()  # also refreshes what `all_present` reads
        if not elastic.all_present(self._rendezvous, self._round, self.members.world_size):
            return NODE_LOST
        if waiting and self.members.world_size < self._max_nodes:
            return Cause(Kind.MEMBERS, "a node joined")
        return None

    def give_up(self, reason: str) -> None:
        self._store.set(_GAVE_UP, reason)

    def finish(self) -> None:
        self._store.add(self._key("finished"), 1)

    def all_finished(self) -> bool:
        return self._store.add(self._key("finished"), 0) == self.members.world_size

    @property
    def _store(self) -> Store:
        return self.members.store

    @property
    def _first_store(self) -> RendezvousStoreInfo:
        assert self.members.bootstrap_store_info is not None
        return self.members.bootstrap_store_info

    def _key(self, name: str) -> str:
        return f"flashckpt/{self._number}/{name}"

    def _join(self) -> None:
        self._members = self._rendezvous.next_rendezvous()
        self._round = elastic.current_round(self._rendezvous)
        self._number = 0

    def _enter_generation(self) -> None:
        """Enters the first generation that has not ended."""
        rank = self.members.rank
        while self._posted_cause() or self._store.add(self._key(f"seat/{rank}"), 1) > 1:
            # If the seat is taken, this launcher replaces one that died, and the others must start over.
            self.end(Cause(Kind.FAILURE, f"the launcher of node {rank} was started again"))
            self._number += 1
        if rank == 0:
            address = [self._first_store.master_addr, self._open_worker_store()]
            self._store.set(self._key("address"), json.dumps(address))
        self._store.add(self._key("ready"), 1)

    def _open_worker_store(self) -> int:
        """Opens a new store for this generation's workers, and returns its port."""
        if self.get_backend() == "static" and self._number == 0:
            return self._first_store.master_port  # still unused, and the port that the user asked for
        address, timeout = self._first_store.master_addr, timedelta(seconds=self._timeout)
        self._worker_store = TCPStore(
            address, 0, is_master=True, timeout=timeout, wait_for_workers=False, multi_tenant=True
        )
        return self._worker_store.port

    def _all_ready(self) -> bool:
        return self._store.add(self._key("ready"), 0) == self.members.world_size

    def _wait(self, ready: Callable[[], bool], deadline: float) -> None:
        """Polls, where the store's own wait would sit out its timeout for a node that has just been lost."""
        pause = 0.002
        while not ready():
            if self.cause() or self.change_of_members():
                raise GenerationEnded
            if time.monotonic() > deadline:
                nodes = self.members.world_size
                raise RendezvousTimeoutError(f"not all {nodes} nodes came within {self._timeout:.0f} s")
            if self._stopping.wait(pause):
                raise Stopping
            pause = min(0.2, pause * 1.2)

    # What torchelastic's agent calls.

    def next_rendezvous(self) -> RendezvousInfo:
        """Returns the generation that `meet` has prepared."""
        deadline = time.monotonic() + self._timeout
        store = prefixed(self._key("elastic"), self._store)
        return RendezvousInfo(
            elastic.polling(store, lambda ready: self._wait(ready, deadline)),
            self.members.rank,
            self.members.world_size,
            RendezvousStoreInfo(*json.loads(self._store.get(self._key("address")))),
        )

    @property
    def use_agent_store(self) -> bool:
        return True

    def shutdown(self) -> bool:
        # Closing a rendezvous is for good, and the other nodes may go on without a preempted one.
        if not (self._stopping.is_set() or self.is_leaving):
            return self._rendezvous.shutdown()
        if isinstance(self._rendezvous, Rendezvous):
            self._rendezvous.leave()
        return True

    def get_backend(self) -> str:
        return self._rendezvous.get_backend()

    def get_run_id(self) -> str:
        return self._rendezvous.get_run_id()

    def is_closed(self) -> bool:
        return self._rendezvous.is_closed()

    def set_closed(self) -> None:
        self._rendezvous.set_closed()

    def num_nodes_waiting(self) -> int:
        return self._rendezvous.num_nodes_waiting()
