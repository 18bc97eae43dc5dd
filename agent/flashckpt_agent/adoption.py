"""Takes over the slots of other agents: a dead one's, and an idle run's from one in another container."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from flashckpt_agent.memory.segments import Segment
from flashckpt_agent.run import Run
from flashckpt_proto import slot_files, slot_tickets
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb

if TYPE_CHECKING:
    from flashckpt_agent.node import Node

log = logging.getLogger(__name__)

_JOINING_SECONDS = 30.0  # from a trainer's first call to its Open, during which its run counts as in use


class Adoption:
    """Moves slots into and out of one node. Its methods take the lock, unless they say otherwise."""

    def __init__(self, node: "Node", run_of: Callable[[pb.Run], Run]) -> None:
        self._node, self._run_of = node, run_of
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # by run key
        self._asked_at: dict[str, float] = {}
        self.withheld: dict[str, pb.Seal] = {}  # the newest save that the last `fetch` of a run did not get

    def take(self, segments: list[Segment]) -> list[Run]:
        """Adds the useful segments to their runs, and returns those runs. The lock is held."""
        headers, runs = {}, dict[Run, None]()
        for segment in segments:
            if found := _adoptable_header(segment):
                headers[segment] = found
            else:
                segment.remove()
        for segment in sorted(headers, key=lambda segment: headers[segment].record.seal.attempt):
            policy = headers[segment].record.run
            runs[run := self._run_of(policy)] = None
            run.jobs.add(policy.job)
            self._node.checksum(run, run.slots.adopt(segment, headers[segment]))
        return list(runs)

    def fetch(self, key: str) -> list[Segment]:
        """Returns the segments of a run that this agent lacks, if their holder has ended or lets go.

        Agents in containers that have their own /tmp and share /dev/shm all give their slots the same prefix.
        """
        node = self._node
        with node.lock:
            run, asked_at = node.runs.get(key), self._asked_at.get(key, -_JOINING_SECONDS)
            if run and (run.trainers or run.ledger.slots):
                return []
        files = slot_files.scan(node.store.folder, node.store.prefix)
        held = slot_files.by_run(files).get(key)
        if held is None or (held.is_live and time.monotonic() < asked_at + _JOINING_SECONDS):
            return []
        segments = node.store.ask_for([file.path for file in held.files], held.policy.timeout)
        with node.lock:
            self.withheld.pop(key, None)
            if len(segments) < len(held.files) and not held.is_live and (newest := held.newest):
                self.withheld[key] = newest
        unused = [file.path for file in files if file.header.state is header.State.EMPTY]
        return segments and segments + node.store.hold(unused)  # a dead agent's, which `take` removes

    def turn(self, key: str) -> threading.Lock:
        """Returns the lock under which one caller at a time fetches a run."""
        with self._node.lock:
            return self._turns[key]

    def note_interest(self, key: str) -> None:
        """A trainer is about to open the run, so it is not handed to anyone. The lock is held."""
        self._asked_at[key] = time.monotonic()

    def take_abandoned(self) -> None:
        """Adopts the dead runs that no agent holds, from any runtime folder, if they may be rescued."""
        node = self._node
        for key, held in slot_files.by_run(slot_files.scan(node.store.folder)).items():
            if held.policy.rescue and not held.is_live:
                with node.lock:
                    if key not in node.runs:
                        for run in self.take(node.store.hold([file.path for file in held.files])):
                            run.may_be_of_another_container = True
                            run.finish_adoption()

    def hand_over(self) -> None:
        """Lets go of the idle runs that another agent, or `flashckpt free`, asks for. The lock is held."""
        now = time.monotonic()
        for key in [key for key, asked_at in self._asked_at.items() if now > asked_at + _JOINING_SECONDS]:
            del self._asked_at[key]
            self.withheld.pop(key, None)
            if not self._turns[key].locked():
                del self._turns[key]
        for key, run in list(self._node.runs.items()):
            fds = [segment.fd for segment in run.slots.segments.values()]
            is_joining = self._asked_at.get(key, 0) > run.idle_since
            agreed = not run.trainers and not is_joining and any(map(slot_files.is_wanted, fds))
            if agreed or run.is_promised:
                run.promise(agreed)
            if agreed and run.let_go():
                del self._node.runs[key]


def _adoptable_header(segment: Segment) -> header.Header | None:
    """Returns the header of a segment that an earlier agent left, or None if the segment is of no use."""
    with suppress(OSError):  # a file system without such locks has had no tickets
        if slot_tickets.claim_is_under_way(segment.fd):
            return None  # its save is obsolete, and its trainer may yet write the header
    try:
        found = segment.read_header()
    except DamagedError as error:
        if segment.capacity:
            log.error("%s. It is dropped.", error)
        return None
    return None if found.state is header.State.EMPTY else found
