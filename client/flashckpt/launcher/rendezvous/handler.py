"""One node's part in the rendezvous. The roster is one key of a store, and changes by compare-and-set."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from torch.distributed import DistError, Store
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)

from flashckpt.launcher.rendezvous.folder import FolderElection, HostLost, HostUnreachable, JobEnded, prefixed
from flashckpt.launcher.rendezvous.presence import Presence
from flashckpt.launcher.rendezvous.roster import Roster
from flashckpt.launcher.report import say
from flashckpt.launcher.task import Task
from flashckpt.launcher.workers import Stopping

FOLDER_BACKEND = "folder"
_ROSTER = "roster"
_NEIGHBOURS = 4  # that each node watches
_POLL, _WATCH_POLL = 0.02, 0.1
_POLLS_PER_SECOND = 2000  # of all waiting nodes together
_LAST_WORDS = 0.5  # seconds for the other nodes to see how the job has ended


class Settings(NamedTuple):
    """torchelastic's settings of a rendezvous. The times are in seconds."""

    run_id: str
    min_nodes: int
    max_nodes: int
    address: str
    join_timeout: float
    last_call: float
    keep_alive_interval: float
    keep_alive_attempts: int

    @classmethod
    def of(cls, parameters: RendezvousParameters) -> "Settings":
        def number(key: str, default: int) -> int:
            return int(parameters.get(key, default))

        return cls(
            parameters.run_id,
            parameters.min_nodes,
            parameters.max_nodes,
            parameters.local_addr or socket.getfqdn(),
            number("join_timeout", 600),
            number("last_call_timeout", 30),
            number("keep_alive_interval", 5),
            number("keep_alive_max_attempt", 3),
        )

    @property
    def silence(self) -> float:
        """After so long without a keep-alive, a node is lost."""
        return self.keep_alive_interval * self.keep_alive_attempts


class Rendezvous(RendezvousHandler):
    """Meets in the store of a c10d endpoint, or else in that of a launcher which is elected in a folder.

    Attributes:
        stopping: ends a wait for the other nodes.
        on_surplus: is called once for each wait in which the job turns out to have all the nodes it admits.
    """

    def __init__(self, settings: Settings, place: Store | Path) -> None:
        self.settings = settings
        self.stopping = threading.Event()
        self.on_surplus: Callable[[], None] = lambda: None
        self._wake, self._has_left = threading.Event(), False
        self._presence = Presence(settings.address, self._wake.set)
        self._name = self._presence.name
        self._election: FolderElection | None = None
        self._store: Store | None = None
        if isinstance(place, Path):
            self._election = FolderElection(
                place / f"job-{quote(settings.run_id, '')}", self._name, settings.silence
            )
        else:
            self._store = prefixed(f"flashckpt.rendezvous.{settings.run_id}", place)
        self._roster = Roster()  # as last seen
        self._round = 0  # that this node was last a member of; 0 while it is a spare
        self._deadline, self._has_complained = 0.0, False
        self._watcher = Task(self._keep_watch)

    @property
    def outlasts_its_host(self) -> bool:
        return self._election is not None

    @property
    def is_stuck(self) -> bool:
        """Whether a thread is inside a store, and would abort an orderly exit."""
        return self._watcher.is_alive() or bool(self._election and self._election.is_stuck)

    def all_present(self) -> bool:
        """Returns whether this node's round still had all its members at the last look."""
        roster = self._roster
        return (
            self._store is not None
            and roster.round == self._round
            and roster.is_intact
            and self._name in roster.running
        )

    def leave(self, *, has_job_ended: bool = False) -> None:
        """Takes this node off the roster, so that nobody waits for it."""
        self._has_left = True
        self._wake.set()
        if self._election and has_job_ended:
            self._election.leave(has_job_ended=True)
        with suppress(DistError):
            if has_job_ended:
                self._change(lambda roster: roster._replace(is_closed=True))
                time.sleep(_LAST_WORDS if len(self._roster.nodes) > 1 else 0)
            else:
                self._change(lambda roster: roster.without(self._name))
        if self._election and not has_job_ended:
            self._election.leave(has_job_ended=False)
        self._watcher.join(1)

    def has_job_ended(self) -> bool:
        """Returns whether a host that has gone did so after the job's end."""
        return self._election is not None and self._election.has_job_ended()

    def next_rendezvous(self) -> RendezvousInfo:
        self._deadline = time.monotonic() + self.settings.join_timeout
        while True:
            try:
                self._connect()
                return self._wait_for_round()
            except HostLost as lost:
                self._store = None
                if self.stopping.is_set():
                    raise Stopping from None
                if time.monotonic() > self._deadline:
                    raise RendezvousTimeoutError(str(lost)) from None
                if isinstance(lost, HostUnreachable) and not self._has_complained:
                    self._has_complained = True
                    say(f"cannot join the job yet: {lost}")
            except JobEnded:
                if self._round:
                    raise RendezvousClosedError("another node has ended the job") from None
                raise RendezvousGracefulExitError from None

    def _connect(self) -> None:
        """A new host starts from the last roster, so that the old members keep their places."""
        if self._election and (self._store is None or self._election.is_superseded()):
            store, roster = self._election.connect(), self._roster
            for host in self._election.lost_hosts:
                roster = roster.without(host)
            store.compare_set(_ROSTER, "", roster.encode())
            self._store = store

    def _wait_for_round(self) -> RendezvousInfo:
        settings, name = self.settings, self._name
        roster = self._change(lambda roster: roster.with_waiting(name))
        nodes, is_surplus = roster.nodes, False
        changed_at = looked_at = time.monotonic()
        while not (roster.is_closed or name in roster.running):
            now = time.monotonic()
            if roster.nodes != nodes:
                nodes, changed_at = roster.nodes, now
            if roster.is_intact and len(roster.seats) >= settings.max_nodes:
                self._deadline, self._round = now + settings.join_timeout, 0
                if not is_surplus:
                    is_surplus = True
                    self.on_surplus()
            elif now > self._deadline:
                raise RendezvousTimeoutError(
                    f"{settings.min_nodes} nodes did not come within {settings.join_timeout:.0f} s"
                )
            if self._election and now > looked_at + settings.keep_alive_interval:
                looked_at = now
                if self._election.is_superseded():
                    raise HostLost
            if self.stopping.wait(max(_POLL, len(nodes) / _POLLS_PER_SECOND)):
                raise Stopping
            roster = self._change(self._advance(is_last_call_over=now >= changed_at + settings.last_call))
        if roster.is_closed or self._store is None:
            raise JobEnded if roster.is_closed else HostLost
        self._round = roster.round
        store = prefixed(f"round-{roster.round}", self._store)
        return RendezvousInfo(
            store, roster.seats.index(name), len(roster.seats), RendezvousStoreInfo(settings.address, 0)
        )

    def _advance(self, *, is_last_call_over: bool) -> Callable[[Roster], Roster]:
        def advance(roster: Roster) -> Roster:
            if self._name in roster.running or roster.is_closed:
                return roster
            roster = roster.with_waiting(self._name)  # it may have been taken for lost
            sizes = self.settings.min_nodes, self.settings.max_nodes
            return roster.next_round(*sizes, is_last_call_over=is_last_call_over) or roster

        return advance

    def _change(self, change: Callable[[Roster], Roster]) -> Roster:
        """Applies `change` to the roster in the store, and returns the result."""
        if (store := self._store) is None:
            raise HostLost
        stored = store.compare_set(_ROSTER, "", Roster().encode()).decode()
        while (wanted := change(roster := Roster.decode(stored))) != roster:
            stored = store.compare_set(_ROSTER, stored, wanted.encode()).decode()
            if stored == wanted.encode():
                break
        if threading.current_thread() is not self._watcher:  # its view could overwrite a newer one
            self._roster = wanted
        return wanted

    def _watched(self) -> list[str]:
        """Returns the next nodes on a ring.

        The first to wait for a round also watches all who hold that up.
        """
        roster = self._roster
        if self._name not in (nodes := roster.nodes):
            return []
        here = nodes.index(self._name)
        is_first = not roster.is_intact and roster.waiting[:1] == (self._name,)
        return [*(nodes[here + 1 :] + nodes[:here])[:_NEIGHBOURS], *(roster.running if is_first else ())]

    def _keep_watch(self) -> None:
        """Sends this node's keep-alives, and takes lost nodes off the roster.

        A keep-alive adds to a counter, so no clocks need agree, and it does not depend on the workers' pace.
        """
        silent: dict[str, tuple[int, float]] = {}  # by node: its counter, and for how long that has stood
        interval, beat = self.settings.keep_alive_interval, 0.0
        while not self._has_left:
            self._wake.wait(_WATCH_POLL)
            self._wake.clear()
            if (store := self._store) is None:
                continue
            watched = self._watched()
            for node in watched:
                self._presence.watch(node)
            lost = self._presence.dead.intersection(self._roster.nodes)
            with suppress(DistError):  # whoever waits or supervises finds that too
                if (passed := time.monotonic() - beat) >= interval / 2:
                    beat = time.monotonic()
                    store.add(f"alive/{self._name}", 1)
                    counters = {node: store.add(f"alive/{node}", 0) for node in watched}
                    silent = {  # a pause of this launcher is not the others' fault
                        node: (
                            count,
                            silent[node][1] + min(passed, interval)
                            if silent.get(node, (-1,))[0] == count
                            else 0,
                        )
                        for node, count in counters.items()
                    }
                    lost |= {
                        node for node, (_, seconds) in silent.items() if seconds >= self.settings.silence
                    }
                for node in lost:
                    silent.pop(node, None)
                    self._change(partial(Roster.without, node=node))

    # The rest of what torchelastic's agent calls

    def num_nodes_waiting(self) -> int:
        try:
            self._change(lambda roster: roster)
        except HostLost:
            self._store = None
        return len(self._roster.waiting)

    def shutdown(self) -> bool:
        self.leave(has_job_ended=bool(self._round))  # a node that has no seat speaks only for itself
        return True

    def set_closed(self) -> None:
        self.shutdown()

    def is_closed(self) -> bool:
        return self._change(lambda roster: roster).is_closed

    def get_backend(self) -> str:
        return FOLDER_BACKEND if self._election else "c10d"

    def get_run_id(self) -> str:
        return self.settings.run_id
