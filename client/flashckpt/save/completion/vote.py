"""Decides whether a save is complete on all nodes, through the c10d store and off the training thread.

One rank of each node takes part. Each save gets one verdict, which the first to know it writes and all obey:
a node that reused its older slot while another dropped the newer one would lose both.
"""

import threading
from contextlib import suppress

import torch.distributed as dist

from flashckpt.session.group import poll
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import contradiction

_COMPLETE = "complete"
_KEPT = 64  # saves whose keys stay in the store; no node can be nearly so far behind
_FAREWELL = 10.0


class CompletionVote:
    def __init__(self, store: dist.Store, nodes: int, hosts_store: bool) -> None:
        # A store serves one call at a time, and the training uses it too.
        self._store: dist.Store = store.clone()  # type: ignore[attr-defined]
        self._nodes = nodes
        self._hosts_store = hosts_store
        self._keys: dict[int, list[str]] = {}
        self._lock = threading.Lock()
        self._stopped = False

    def verdict(self, progress: pb.Progress, error: str) -> str | None:
        """Empty if complete, else why not; None while undecided. `error` is this node's reason to give up."""
        with self._lock:
            return None if self._stopped else self._verdict(progress, error)

    def stop(self) -> None:
        """A thread that is inside the store while the interpreter ends aborts the process."""
        self._stopped = True
        if self._lock.acquire(timeout=_FAREWELL):
            self._lock.release()

    def close(self) -> None:
        """The store may end with rank 0, which therefore leaves last."""
        with suppress(dist.DistError):
            self._store.add("closed", 1)
            if self._hosts_store:
                poll(lambda: self._store.add("closed", 0) >= self._nodes, _FAREWELL)

    def _verdict(self, progress: pb.Progress, error: str) -> str | None:
        sequence = progress.save.sequence
        key = f"save/{sequence}/verdict"
        try:
            if progress.node_sealed and not error and sequence not in self._keys:
                error = self._vote(sequence, progress)
            if error:
                self._store.compare_set(key, "", error)
            found = self._store.get(key).decode() if self._store.check([key]) else None
        except dist.DistError:  # its host has ended; the storage can still decide a DISK save
            return None
        return "" if found == _COMPLETE else found

    def _vote(self, sequence: int, progress: pb.Progress) -> str:
        count, verdict = f"save/{sequence}/count", f"save/{sequence}/verdict"
        keys = self._keys[sequence] = [count, verdict]
        for topic, value in progress.claims.items():
            keys.append(f"save/{sequence}/claim/{topic}")
            if (agreed := self._store.compare_set(keys[-1], "", value).decode()) != value:
                return contradiction(topic, agreed, value)
        if self._store.add(count, 1) == self._nodes:
            self._store.compare_set(verdict, "", _COMPLETE)
        for old in [old for old in self._keys if old < sequence - _KEPT]:
            for key in self._keys.pop(old):
                self._store.delete_key(key)
        return ""
