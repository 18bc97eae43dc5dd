"""Follows sealed saves to their outcome, on a thread that runs only while some are pending."""

import threading
import time
from dataclasses import dataclass, field

from flashckpt.options import DISK, StorageType
from flashckpt.run.membership import Membership
from flashckpt.save.follow.handle import Outcomes, SaveHandle
from flashckpt.save.follow.replication import Ballot, Replication
from flashckpt.save.follow.tally import Tally
from flashckpt_proto.errors import CheckpointError, DeadlineError
from flashckpt_proto.formats.folder import newest_committed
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
    ballot: Ballot = field(default_factory=Ballot)


class Tracker:
    def __init__(self, member: Membership) -> None:
        self.outcomes = Outcomes(member.timeout)
        self._member = member
        self._lock = threading.Lock()
        self._watched: list[_Watched] = []
        self._running = False
        nodes, rank = len(set(member.node_of)), member.group.rank
        leads = nodes > 1 and rank == member.trainer.node_ranks[0]
        self._tally = Tally(member.group.store, nodes, rank == 0) if leads else None
        self.replication = Replication(member, leads)

    def follow(
        self,
        save: SaveId,
        step: int,
        storage: StorageType,
        progress: pb.Progress | None,
        handle: SaveHandle | None = None,
    ) -> SaveHandle:
        """`progress` is what the agent said at the seal; often that settles it."""
        current = save.attempt == self._member.trainer.attempt
        watched = _Watched(save, handle or self.outcomes.open(save.sequence if current else 0, step, storage))
        watched.ballot.open = progress is not None and bool(self._member.addresses)
        if progress is None or self._tally or watched.ballot.open or not self._settle(watched, progress):
            with self._lock:
                self._watched.append(watched)
                if not self._running:
                    self._running = True
                    threading.Thread(target=self._watch, name="flashckpt-tracker", daemon=True).start()
        return watched.handle

    def abandon(self, save: SaveId, error: BaseException) -> None:
        """Tells the other nodes of a save that this rank did not seal."""
        if self._tally:
            self._tally.verdict(
                pb.Progress(save=save.message()), f"Rank {self._member.group.rank} failed: {error!a}"
            )

    def end_at(self, sequence: int) -> None:
        """Tells the other nodes that no later save will be complete. They may be three saves ahead."""
        if self._tally:
            reason = f"Rank {self._member.group.rank} ended without making this save. {SAME_SAVES}"
            for later in range(sequence + 1, sequence + 4):
                self._tally.verdict(pb.Progress(save=pb.SaveId(sequence=later)), reason)

    def stop_voting(self) -> None:
        self.replication.close()
        if self._tally:
            self._tally.stop()

    def close(self) -> None:
        self.replication.close()
        if self._tally:
            self._tally.close()

    def _watch(self) -> None:
        version, seen = 0, None
        while True:
            with self._lock:
                self._watched = watched = [e for e in self._watched if e.ballot.open or not e.handle.done()]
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
                    self.replication.advance(entry.ballot, entry.handle.step, progress, entry.since)
                    self._settle(entry, progress)
            except Exception as error:
                for entry in watched:
                    entry.ballot.open = False
                    failure = CheckpointError(
                        f"The outcome of the save of step {entry.handle.step} is unknown: {error}"
                    )
                    self.outcomes.resolve(entry.handle, failure)

    def _ask(self, watched: list[_Watched], version: int) -> pb.WatchReply:
        waits = [(time.monotonic() - entry.since) / 10 for entry in watched if entry.voting]
        waits += [(time.monotonic() - e.ballot.voted_at) / 10 for e in watched if e.ballot.voted_at]
        request = pb.WatchRequest(
            run_key=self._member.reference.run_key,
            saves=[entry.save.message() for entry in watched],
            version=version,
            wait=min(max(min(waits), _POLL[0]), _POLL[1]) if waits else _WAIT,
        )
        reply: pb.WatchReply = self._member.call("Watch", request)
        return reply

    def _vote(self, entry: _Watched, progress: pb.Progress) -> None:
        entry.voting = False
        if self._tally is None or progress.complete or entry.save.attempt != self._member.trainer.attempt:
            return
        verdict = self._tally.verdict(progress, progress.error or self._overdue(entry))
        entry.voting = verdict is None and progress.node_sealed
        if verdict is not None and not progress.error:
            request = pb.ConfirmRequest(
                run_key=self._member.reference.run_key, save=progress.save, error=verdict
            )
            self._member.call("Confirm", request)
            progress.complete, progress.error = not verdict, verdict

    def _overdue(self, entry: _Watched) -> str:
        late = time.monotonic() - entry.since > self._member.timeout
        return f"Not every rank made this save within {self._member.timeout:g} s. {SAME_SAVES}" * late

    def _settle(self, entry: _Watched, progress: pb.Progress) -> bool:
        handle, error = entry.handle, None
        failed = f"The save of step {handle.step} failed."
        # Until its verdict a save must stay watched, or this node would never reuse the slots before it.
        decided = progress.complete or entry.save.attempt != self._member.trainer.attempt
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
            entry.ballot.open = False
        elif not error and handle.storage is not DISK:
            if entry.ballot.open:
                return False
            error = entry.ballot.error
        self.outcomes.resolve(handle, error)
        return True

    def _on_disk(self, save: SaveId) -> bool:
        """Committed, or replaced by a newer commit."""
        return newest_committed(self._member.folder) >= save
