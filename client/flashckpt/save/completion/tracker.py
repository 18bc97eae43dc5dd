"""Follows sealed saves to their outcome, on a background thread."""

import threading
import time
from dataclasses import dataclass, field

from flashckpt import user_warnings
from flashckpt.options import DISK, StorageType
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.completion.outcomes import Outcomes
from flashckpt.save.completion.replication import Replication, ReplicationState
from flashckpt.save.completion.review_vote import ReviewState, ReviewVote
from flashckpt.save.completion.reviews import Reviews
from flashckpt.save.completion.vote import CompletionVote, NodeVote
from flashckpt.session.group import poll
from flashckpt.session.run_session import RunSession
from flashckpt_proto.catalog import newest_committed
from flashckpt_proto.errors import CheckpointError, DeadlineError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SAME_SAVES, SaveId

_LISTING_PAUSE = 0.25
_WATCH_SECONDS = 0.5  # how long one Watch call blocks when nothing changes
_MIN_VOTE_POLL, _MAX_VOTE_POLL = 0.001, 0.05  # the same while another node's vote is awaited
_VERDICT_SECONDS = 10.0  # for the votes of nodes that have scanned as much as this one
_MAX_SAVES_AHEAD = 3  # of one node over another
_LOST = "The agent was restarted, and did not find it in memory."


@dataclass(eq=False)
class _TrackedSave:
    """A sealed save that has no outcome yet, or whose replication or review has no verdict."""

    id: SaveId
    handle: SaveHandle
    sealed_at: float = field(default_factory=time.monotonic)
    awaits_votes: bool = False  # this node has sealed it, and waits to hear that the others have
    replication: ReplicationState = field(default_factory=ReplicationState)
    review: ReviewState = field(default_factory=ReviewState)


class Tracker:
    """Asks the agent how the pending saves stand, votes on them with the other nodes, and resolves them.

    Its thread starts with the first save that the seal does not settle. It then sleeps between saves,
    because starting a thread would cost each `save_checkpoint` more than waking one.
    """

    def __init__(self, session: RunSession, reviews: Reviews) -> None:
        self.reviews = reviews
        self.outcomes = Outcomes(session.timeout, session.folder.location)
        self._session = session
        self._changed = threading.Condition()
        self._tracked: list[_TrackedSave] = []
        self._thread_runs = False
        self._prune_error, self._failed_prunings = "", 0  # in a row
        self._warned_of_pruning = False
        self._stopping = False
        nodes, rank = len(set(session.node_of)), session.group.rank
        votes = nodes > 1 and rank == session.trainer.node_ranks[0]
        self._completion_vote = CompletionVote(session.group.store, nodes, rank == 0) if votes else None
        self.replication = Replication(session, votes)
        self._review_vote = ReviewVote(session, nodes) if votes and reviews.is_on else None

    def follow(
        self,
        save: SaveId,
        step: int,
        storage: StorageType,
        progress: pb.Progress | None,
        handle: SaveHandle | None = None,
    ) -> SaveHandle:
        """Tracks a save until it has an outcome, and returns its handle: `handle`, or else a new one.

        `progress` is the agent's reply to the seal, which often settles the save at once. It is None for an
        earlier save that is now being written to disk.
        """
        if handle is None:
            handle = SaveHandle(self.outcomes, save.sequence if self._is_ours(save) else 0, step, storage)
            self.outcomes.add(handle)
        tracked = _TrackedSave(save, handle)
        tracked.replication.pending = progress is not None and bool(self._session.addresses)
        tracked.review.pending = progress is not None and self._review_vote is not None
        needs_vote = self._completion_vote is not None or tracked.replication.pending
        if progress is not None and not needs_vote and self._settle(tracked, progress):
            return handle
        with self._changed:
            self._tracked.append(tracked)
            if not self._thread_runs:
                self._thread_runs = True
                threading.Thread(target=self._run, name="flashckpt-tracker", daemon=True).start()
            self._changed.notify()
        return handle

    def wait_for_reviews(self, *, for_verdicts: bool) -> None:
        """Waits until this node has voted on its saves. The other nodes' next saves would wait for that.

        With `for_verdicts` it waits for their votes too, which all are about to cast, and then for the disk.
        """

        def is_settled() -> bool:
            now, states = time.monotonic(), [save.review for save in self._tracked]
            patience = _VERDICT_SECONDS if for_verdicts else 0
            return all(not s.pending or (s.voted_at and now >= s.voted_at + patience) for s in states)

        poll(is_settled, self._session.timeout)
        self.reviews.ask(until_written=for_verdicts)

    def wait_for_commit(self, save: SaveId) -> bool:
        """Returns whether other nodes commit a save, or a newer one, in time."""
        session = self._session
        return poll(lambda: session.with_deadline(newest_committed) >= save, session.timeout, _LISTING_PAUSE)

    def warn(self) -> None:
        """Warns of saves that were not replicated, and once of old saves that could not be removed.

        One failed pruning is worth a warning only at the end, since the next commit tries again.
        """
        self.replication.warn()
        if self._failed_prunings > (0 if self._stopping else 1) and not self._warned_of_pruning:
            self._warned_of_pruning = True
            user_warnings.warn(f"{self._prune_error}. `flashckpt status` shows whether this goes on.")

    def abandon(self, save: SaveId, error: BaseException) -> None:
        """Tells the other nodes that this rank will not seal `save`."""
        if self._completion_vote:
            reason = f"Rank {self._session.group.rank} failed: {error!a}"
            self._completion_vote.verdict(NodeVote(save.sequence, error=reason))

    def end_at(self, sequence: int) -> None:
        """Tells the other nodes that this rank will make no save after `sequence`."""
        if self._completion_vote:
            reason = f"Rank {self._session.group.rank} ended without making this save. {SAME_SAVES}"
            for later in range(sequence + 1, sequence + 1 + _MAX_SAVES_AHEAD):
                self._completion_vote.verdict(NodeVote(later, error=reason))

    def stop(self) -> None:
        """Leaves the c10d store alone from now on, and lets the threads end once no save is pending."""
        self.outcomes.close()
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self.replication.close()
        if self._review_vote:
            self._review_vote.close()
        if self._completion_vote:
            self._completion_vote.stop()

    def close(self) -> None:
        """Signs off from the votes at a clean end."""
        self.replication.close()
        if self._completion_vote:
            self._completion_vote.close()

    def _run(self) -> None:
        version, newest_seen = 0, None
        while saves := self._wait_for_saves():
            try:
                # A save that has just joined the list may have changed before the version last seen.
                reply = self._watch(saves, version if saves[-1] is newest_seen else 0)
                version, newest_seen = reply.version, saves[-1]
                for save, progress in zip(saves, reply.saves):
                    self._vote(save, progress)
                    self.replication.advance(save.replication, save.handle.step, progress, save.sealed_at)
                    if self._review_vote:
                        self._review_vote.advance(save.review, progress, save.sealed_at)
                    self._settle(save, progress)
            except Exception as error:
                for save in saves:
                    save.replication.pending = save.review.pending = False
                    message = f"The outcome of the save of step {save.handle.step} is unknown: {error}"
                    self.outcomes.resolve(save.handle, CheckpointError(message))

    def _wait_for_saves(self) -> list[_TrackedSave]:
        """Blocks until there are saves to track, and returns them. An empty list ends the thread."""
        with self._changed:
            self._tracked = [
                s for s in self._tracked if s.replication.pending or s.review.pending or not s.handle.done()
            ]
            self._changed.wait_for(lambda: self._tracked or self._stopping)
            self._thread_runs = bool(self._tracked)
            return list(self._tracked)

    def _watch(self, saves: list[_TrackedSave], version: int) -> pb.WatchReply:
        """Asks the agent how the saves stand, once the run has changed since `version` or time is up.

        The agent does not see votes arrive. While one is awaited, the call therefore blocks for only a tenth
        of the time that has been waited so far.
        """
        waiting_since = [save.sealed_at for save in saves if save.awaits_votes]
        waiting_since += [save.replication.voted_at for save in saves if save.replication.voted_at]
        waiting_since += [save.review.voted_at for save in saves if save.review.voted_at]
        wait = _WATCH_SECONDS
        if waiting_since:
            wait = min(max((time.monotonic() - max(waiting_since)) / 10, _MIN_VOTE_POLL), _MAX_VOTE_POLL)
        request = pb.WatchRequest(
            run_key=self._session.reference.run_key,
            saves=[save.id.message() for save in saves],
            version=version,
            wait=wait,
        )
        return self._session.agent.watch(request)

    def _vote(self, save: _TrackedSave, progress: pb.Progress) -> None:
        """Votes on whether the save is complete. A verdict goes to the agent, and into `progress`."""
        save.awaits_votes = False
        if self._completion_vote is None or progress.complete or not self._is_ours(save.id):
            return
        # The other nodes would otherwise keep their slots for a lost save until the timeout.
        error = progress.error or (self._overdue_reason(save) if progress.known else _LOST)
        verdict = self._completion_vote.verdict(
            NodeVote(save.id.sequence, progress.node_sealed, progress.claims, error)
        )
        if verdict is None:
            save.awaits_votes = progress.node_sealed
        elif not progress.error:
            run_key = self._session.reference.run_key
            self._session.agent.confirm(
                pb.ConfirmRequest(run_key=run_key, save=progress.save, error=verdict.reason)
            )
            progress.complete, progress.error = verdict.passed, verdict.reason

    def _settle(self, save: _TrackedSave, progress: pb.Progress) -> bool:
        """Resolves the save's handle if `progress` shows its outcome, and returns whether it does."""
        handle = save.handle
        if progress.complete:
            self.outcomes.mark_complete(handle)
        if error := self._failure(save, progress):
            if not progress.complete:
                save.replication.pending = False
                save.review.pending &= not progress.error
            self.outcomes.resolve(handle, error)
            return True
        if handle.storage is DISK:
            finished = progress.committed or _left_memory(progress)
        else:
            finished = progress.complete and not save.replication.pending
        if progress.committed and not handle.done():
            self._prune_error = progress.prune_error
            self._failed_prunings = self._failed_prunings + 1 if progress.prune_error else 0
        if finished:
            self.outcomes.resolve(handle, None if handle.storage is DISK else save.replication.error)
        return finished

    def _failure(self, save: _TrackedSave, progress: pb.Progress) -> CheckpointError | None:
        """Returns why the save has failed, or None if it has succeeded or still may."""
        to_disk, failed = save.handle.storage is DISK, f"The save of step {save.handle.step} failed."
        if progress.error:
            return CheckpointError(f"{failed} {progress.error}")
        # Until its verdict a save must stay tracked, or this node would never reuse the slots before it.
        has_verdict = progress.complete or not self._is_ours(save.id)
        if progress.disk_error and to_disk and has_verdict:
            return CheckpointError(progress.disk_error)
        if _left_memory(progress):
            # It left for a good reason if it was committed, or if a newer save has replaced it.
            succeeded = (
                self._session.with_deadline(newest_committed) >= save.id if to_disk else progress.complete
            )
            if succeeded:
                return None
            return CheckpointError(f"{failed} {_LOST}")
        if not progress.complete and (reason := self._overdue_reason(save)):
            return DeadlineError(f"{failed} {reason}")
        return None

    def _overdue_reason(self, save: _TrackedSave) -> str | None:
        if time.monotonic() - save.sealed_at <= self._session.timeout:
            return None
        return f"Not every rank made this save within {self._session.timeout:g} s. {SAME_SAVES}"

    def _is_ours(self, save: SaveId) -> bool:
        """Returns whether this attempt made the save. `close()` may also write one that it restored."""
        return save.attempt == self._session.trainer.attempt


def _left_memory(progress: pb.Progress) -> bool:
    """Returns whether the agent has lost track of the save: a new agent knows only what was in its slots."""
    return not progress.known or (progress.complete and not progress.node_sealed and not progress.committed)
