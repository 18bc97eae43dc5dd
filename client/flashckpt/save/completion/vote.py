"""Lets the nodes reach one verdict on each save, through the c10d store and off the training thread.

One rank of each node takes part. The first node that knows the verdict writes it, and all obey it. Two
verdicts would be fatal: if one node reused its older slot while another dropped the newer one, both saves
would be lost.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch.distributed as dist

from flashckpt.session.group import poll
from flashckpt_proto.saves import contradiction

_PASSED = "complete"  # in the store; any other verdict there is the reason for a failure
_SAVES_KEPT = 64  # how many saves keep their keys in the store; no node can be nearly so far behind
_SHUTDOWN_TIMEOUT = 10.0


@dataclass(frozen=True)
class NodeVote:
    """What one node has to say of one save. With neither `ready` nor `error`, it only asks."""

    sequence: int
    ready: bool = False  # this node has done its part
    compared_fields: Mapping[str, str] = field(default_factory=dict)  # must be equal on all nodes
    error: str | None = None  # why this node gives the save up


@dataclass(frozen=True)
class Verdict:
    """The decision of all nodes on one save."""

    passed: bool
    reason: str = ""  # why it did not pass


class CompletionVote:
    """One node's part in the votes. A save passes when all nodes are ready, and fails when one gives up."""

    def __init__(self, store: dist.Store, nodes: int, hosts_store: bool) -> None:
        # A store's client serves one call at a time, and the training uses it too.
        self._store: dist.Store = store.clone()  # type: ignore[attr-defined]
        self._nodes = nodes
        self._hosts_store = hosts_store
        self._keys_by_sequence: dict[int, list[str]] = {}  # of the saves that this node has voted for
        self._lock = threading.Lock()
        self._stopped = False

    def verdict(self, vote: NodeVote) -> Verdict | None:
        """Casts `vote`, and returns the verdict, or None while there is none. It may be called repeatedly."""
        with self._lock:
            if self._stopped:
                return None
            try:
                return self._cast_and_read(vote)
            except dist.DistError:  # the store's host has ended; the storage can still decide a DISK save
                return None

    def stop(self) -> None:
        """Waits for a vote in progress, and ignores later ones.

        A thread that is inside the store while the interpreter ends aborts the process.
        """
        self._stopped = True
        if self._lock.acquire(timeout=_SHUTDOWN_TIMEOUT):
            self._lock.release()

    def close(self) -> None:
        """Signs this node off. The store may end with rank 0, which therefore waits for the others."""
        with suppress(dist.DistError):
            self._store.add("closed", 1)
            if self._hosts_store:
                poll(lambda: self._store.add("closed", 0) >= self._nodes, _SHUTDOWN_TIMEOUT)

    def _cast_and_read(self, vote: NodeVote) -> Verdict | None:
        key, error = _verdict_key(vote.sequence), vote.error
        if vote.ready and not error and vote.sequence not in self._keys_by_sequence:
            error = self._count_ready(vote)
        if error:
            self._store.compare_set(key, "", error)
        if not self._store.check([key]):
            return None
        stored = self._store.get(key).decode()
        return Verdict(passed=True) if stored == _PASSED else Verdict(passed=False, reason=stored)

    def _count_ready(self, vote: NodeVote) -> str | None:
        """Counts this node as ready, unless its fields contradict another's. Then it returns how they do."""
        count_key, verdict_key = f"save/{vote.sequence}/count", _verdict_key(vote.sequence)
        keys = self._keys_by_sequence[vote.sequence] = [count_key, verdict_key]
        for name, value in vote.compared_fields.items():
            keys.append(key := f"save/{vote.sequence}/claim/{name}")
            if (agreed := self._store.compare_set(key, "", value).decode()) != value:
                return contradiction(name, agreed, value)
        if self._store.add(count_key, 1) == self._nodes:
            self._store.compare_set(verdict_key, "", _PASSED)
        self._delete_keys_before(vote.sequence - _SAVES_KEPT)
        return None

    def _delete_keys_before(self, sequence: int) -> None:
        for old in [old for old in self._keys_by_sequence if old < sequence]:
            for key in self._keys_by_sequence.pop(old):
                self._store.delete_key(key)


def _verdict_key(sequence: int) -> str:
    return f"save/{sequence}/verdict"
