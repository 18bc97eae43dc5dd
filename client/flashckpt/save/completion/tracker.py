"""Follows sealed saves to their outcome, on a thread that runs only while some are pending."""

import threading
import time
from dataclasses import dataclass, field

from flashckpt.options import DISK, StorageType
from flashckpt.save.completion.handle import Outcomes, SaveHandle
from flashckpt.save.completion.replication import Replication, ReplicationState
from flashckpt.save.completion.vote import CompletionVote
from flashckpt.session.run_session import RunSession
from flashckpt_proto.catalog import newest_committed
from flashckpt_proto.errors import CheckpointError, DeadlineError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SAME_SAVES, SaveId

_WAIT = 0.5
_POLL = (0.001, 0.05)  # for another node's vote


@dataclass(eq=False)
class _Watched:
    save: SaveId
    handle: SaveHandle
    since: float = field(default_factory=time.monotonic)
    voting: bool = False
    replication: ReplicationState = field(default_factory=ReplicationState)


class Tracker:
    def __init__(self, session: RunSession) -> None:
        self.outcomes = Outcomes(session.timeout)
        self._session = session
        self._lock = threading.Lock()
        self._watched: list[_Watched] = []
        self._running = False
        nodes, rank = len(set(session.node_of)), session.group.rank
        leads = nodes > 1 and rank == session.trainer.node_ranks[0]
        self._completion_vote = CompletionVote(session.group.store, nodes, rank == 0) if leads else None
        self.replication = Replication(session, leads)

    def follow(
        self,
        save: SaveId,
        step: int,
        storage: StorageType,
        progress: pb.Progress | None,
        handle: SaveHandle | None = None,
    ) -> SaveHandle:
        """`progress` is what the agent said at the seal; often that settles it."""
        current = save.attempt == self._session.trainer.attempt
        watched = _Watched(save, handle or self.outcomes.open(save.sequence if current else 0, step, storage))
        watched.replication.open = progress is not None and bool(self._session.addresses)
        if (
            progress is None
            or self._completion_vote
            or watched.replication.open
            or not self._settle(watched, progress)
        ):
            with self._lock:
                self._watched.append(watched)
                if not self._running:
                    self._running = True
                    threading.Thread(target=self._watch, name="flashckpt-tracker", daemon=True).start()
        return watched.handle

    def abandon(self, save: SaveId, error: BaseException) -> None:
        """Tells the other nodes of a save that this rank did not seal."""
        if self._completion_vote:
            self._completion_vote.verdict(
                pb.Progress(save=save.message()), f"Rank {self._session.group.rank} failed: {error!a}"
            )

    def end_at(self, sequence: int) -> None:
        """Tells the other nodes that no later save will be complete. They may be three saves ahead."""
        if self._completion_vote:
            reason = f"Rank {self._session.group.rank} ended without making this save. {SAME_SAVES}"
            for later in range(sequence + 1, sequence + 4):
                self._completion_vote.verdict(pb.Progress(save=pb.SaveId(sequence=later)), reason)

    def stop_voting(self) -> None:
        self.replication.close()
        if self._completion_vote:
            self._completion_vote.stop()

    def close(self) -> None:
        self.replication.close()
        if self._completion_vote:
            self._completion_vote.close()

    def _watch(self) -> None:
        version, seen = 0, None
        while True:
            with self._lock:
                self._watched = watched = [
                    e for e in self._watched if e.replication.open or not e.handle.done()
                ]
                if not watched:
                    self._running = False
                    return
                watched = list(watched)
            try:
                # A save that has joined the list may have changed before the version that was last seen.
                reply = self._ask(watched, version if watched[-1] is seen else 0)
                version, seen = reply.version, watched[-1]
                for entry, progress in zip(watched, reply.saves):
                    self._vote(entry, progress)
                    self.replication.advance(entry.replication, entry.handle.step, progress, entry.since)
                    self._settle(entry, progress)
            except Exception as error:
                for entry in watched:
                    entry.replication.open = False
                    failure = CheckpointError(
                        f"The outcome of the save of step {entry.handle.step} is unknown: {error}"
                    )
                    self.outcomes.resolve(entry.handle, failure)

    def _ask(self, watched: list[_Watched], version: int) -> pb.WatchReply:
        waits = [(time.monotonic() - entry.since) / 10 for entry in watched if entry.voting]
        waits += [(time.monotonic() - e.replication.voted_at) / 10 for e in watched if e.replication.voted_at]
        request = pb.WatchRequest(
            run_key=self._session.reference.run_key,
            saves=[entry.save.message() for entry in watched],
            version=version,
            wait=min(max(min(waits), _POLL[0]), _POLL[1]) if waits else _WAIT,
        )
        reply: pb.WatchReply = self._session.call("Watch", request)
        return reply

    def _vote(self, entry: _Watched, progress: pb.Progress) -> None:
        entry.voting = False
        if (
            self._completion_vote is None
            or progress.complete
            or entry.save.attempt != self._session.trainer.attempt
        ):
            return
        verdict = self._completion_vote.verdict(progress, progress.error or self._overdue(entry))
        entry.voting = verdict is None and progress.node_sealed
        if verdict is not None and not progress.error:
            request = pb.ConfirmRequest(
                run_key=self._session.reference.run_key, save=progress.save, error=verdict
            )
            self._session.agent.confirm(request)
            progress.complete, progress.error = not verdict, verdict

    def _overdue(self, entry: _Watched) -> str:
        late = time.monotonic() - entry.since > self._session.timeout
        return f"Not every rank made this save within {self._session.timeout:g} s. {SAME_SAVES}" * late

    def _settle(self, entry: _Watched, progress: pb.Progress) -> bool:
        handle, error = entry.handle, None
        failed = f"The save of step {handle.step} failed."
        # Until its verdict a save must stay watched, or this node would never reuse the slots before it.
        decided = progress.complete or entry.save.attempt != self._session.trainer.attempt
        if progress.complete:
            self.outcomes.mark_complete(handle)
        if progress.error:
            error = CheckpointError(f"{failed} {progress.error}")
        elif progress.disk_error and handle.storage is DISK and decided:
            error = CheckpointError(progress.disk_error)
        elif not progress.known or (
            progress.complete and not progress.node_sealed and not progress.committed
        ):
            # A new agent has only what was in memory, and a save leaves that when it is done with.
            if not (self._on_disk(entry.save) if handle.storage is DISK else progress.complete):
                error = CheckpointError(f"{failed} The agent was restarted, and did not find it in memory.")
        elif not progress.complete and (reason := self._overdue(entry)):
            error = DeadlineError(f"{failed} {reason}")
        elif not (progress.committed if handle.storage is DISK else progress.complete):
            return False
        if error and not progress.complete:
            entry.replication.open = False
        elif not error and handle.storage is not DISK:
            if entry.replication.open:
                return False
            error = entry.replication.error
        self.outcomes.resolve(handle, error)
        return True

    def _on_disk(self, save: SaveId) -> bool:
        """Committed, or replaced by a newer commit."""
        return newest_committed(self._session.folder) >= save
