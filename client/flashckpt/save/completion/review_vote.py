"""The nodes' vote on a save's health, and on whether it goes to disk. One rank of each node takes part.

Each node adds to one counter in the c10d store, so the sum is the verdict, and it is the same for all.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from flashckpt.session.run_session import RunSession
from flashckpt_proto.findings import Health
from flashckpt_proto.rpc import agent_pb2 as pb

_FIELD = 1 << 20  # the counter has a field for the voters, one for each bad health, and one for the disk
_TO_DISK = _FIELD**3
_SAVES_KEPT = 64
_SHUTDOWN_TIMEOUT = 10.0


@dataclass
class ReviewState:
    """How far the vote on one save has come."""

    pending: bool = False
    voted_at: float | None = None


class ReviewVote:
    """Casts this node's votes, and passes the verdicts on to its agent."""

    def __init__(self, session: RunSession, nodes: int) -> None:
        self._session, self._nodes = session, nodes
        store = session.group.store.clone()  # type: ignore[attr-defined]
        self._store: dist.Store | None = dist.PrefixStore("review", store)
        self._lock = threading.Lock()

    def advance(self, state: ReviewState, progress: pb.Progress, sealed_at: float) -> None:
        """Updates `state` from the agent's report.

        If the others' votes never come, this node's own counts.
        """
        state.pending &= not progress.error
        is_overdue = time.monotonic() - sealed_at > self._session.timeout
        is_scanning = progress.awaits_verdict and not progress.HasField("finding")
        if not state.pending or (
            progress.known and (is_scanning or not progress.complete) and not is_overdue
        ):
            return
        verdict = self._vote(state, progress)
        if verdict is None and progress.awaits_verdict and not is_overdue:
            return
        if progress.awaits_verdict:
            verdict = verdict or pb.Verdict(save=progress.save, finding=progress.finding)
            self._session.agent.judge(
                pb.JudgeRequest(run_key=self._session.reference.run_key, verdict=verdict)
            )
        state.pending, state.voted_at = False, None

    def close(self) -> None:
        """Ends the voting. A thread that is inside the store as the interpreter ends aborts the process."""
        self._store = None
        if self._lock.acquire(timeout=_SHUTDOWN_TIMEOUT):
            self._lock.release()

    def _vote(self, state: ReviewState, progress: pb.Progress) -> pb.Verdict | None:
        """Casts the vote unless it has, and returns the verdict once all nodes have."""
        sequence, own, vote = progress.save.sequence, progress.finding, 0
        with self._lock, suppress(dist.DistError):
            if (store := self._store) is None:
                return None
            if state.voted_at is None:
                state.voted_at = time.monotonic()
                vote = 1 + (_FIELD**own.health if own.health else 0) + _TO_DISK * progress.to_disk
                if own.health:
                    store.set(f"{sequence}/{own.health}", own.key)
                if self._session.group.rank == 0:
                    for name in ("sum", *map(int, Health)):
                        store.delete_key(f"{sequence - _SAVES_KEPT}/{name}")
            total = store.add(f"{sequence}/sum", vote)
            if total % _FIELD < self._nodes:
                return None
            health = max(int(each) for each in Health if total // _FIELD**each % _FIELD)
            finding = pb.Finding(
                health=health, key=store.get(f"{sequence}/{health}").decode() if health else ""
            )
            return pb.Verdict(save=progress.save, finding=finding, to_disk=total >= _TO_DISK)
        return pb.Verdict(save=progress.save, finding=own)  # the store's host has ended
