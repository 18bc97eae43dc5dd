"""The second verdict on a save: whether every node's part has reached its peers.

Like the first, it is one verdict for all nodes. Otherwise one node would drop the last replicated save while
another dropped this one. A save that is not replicated is still a save, so the script only gets a warning.
"""

import threading
import time
from dataclasses import dataclass

import torch.distributed as dist

from flashckpt import user_warnings
from flashckpt.save.completion.vote import CompletionVote, NodeVote
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import NotReplicatedError
from flashckpt_proto.rpc import agent_pb2 as pb


@dataclass
class ReplicationState:
    """How far the replication of one save has come."""

    pending: bool = False  # it is being replicated, and has no verdict yet
    voted_at: float | None = None  # set while this node waits for the other nodes' votes
    error: NotReplicatedError | None = None


class Replication:
    """Follows the replication of one Checkpointer's saves. `votes` says that this rank votes for its node."""

    def __init__(self, session: RunSession, votes: bool) -> None:
        self._session = session
        self._vote: CompletionVote | None = None
        self._vote_lock = threading.Lock()
        if votes and session.addresses:
            store = dist.PrefixStore("replicas", session.group.store)
            self._vote = CompletionVote(store, len(session.addresses), hosts_store=False)
        self._warnings: list[str] = []
        self._warned_fallback: str | None = None  # so that a row of failures gives one warning

    def advance(self, state: ReplicationState, step: int, progress: pb.Progress, sealed_at: float) -> None:
        """Updates `state` from the agent's report, and votes if this node has something to say."""
        if progress.error:
            state.pending = False
        if not state.pending:
            return
        given_up = self._reason_to_give_up(progress, sealed_at)
        if not (progress.replicated or progress.unreplicated):
            self._cast_vote(state, progress, progress.peer_error or given_up)
        if progress.replicated:
            state.pending, state.voted_at = False, None
            self._warned_fallback = None
        elif reason := progress.unreplicated or given_up:
            state.pending, state.voted_at = False, None
            state.error = NotReplicatedError(f"The save of step {step} is not replicated. {reason}")
            self._queue_warning(state.error, progress)

    def warn(self) -> None:
        """Issues the queued warnings. The training thread calls it, so that the script can catch them."""
        while self._warnings:
            user_warnings.warn(self._warnings.pop(0))

    def close(self) -> None:
        """Ends the voting. A thread that is inside the store as the interpreter ends aborts the process."""
        with self._vote_lock:
            self._vote = None

    def _reason_to_give_up(self, progress: pb.Progress, sealed_at: float) -> str | None:
        if not (progress.known or progress.replicated):
            return "The agent was restarted, and did not find it in memory."
        if time.monotonic() - sealed_at > self._session.timeout:
            return f"Its peers took more than {self._session.timeout:g} s."
        return None

    def _queue_warning(self, error: NotReplicatedError, progress: pb.Progress) -> None:
        """Says which save would survive the loss of a node, unless the last warning said the same."""
        fallback = "the newest save on disk"
        if progress.HasField("replicated_step"):
            fallback = f"step {progress.replicated_step}"
        if fallback != self._warned_fallback:
            self._warned_fallback = fallback
            self._warnings.append(
                f"{error} Saving goes on, but until a save is replicated again, the loss of a node may take "
                f"the job back to {fallback}."
            )

    def _cast_vote(self, state: ReplicationState, progress: pb.Progress, error: str | None) -> None:
        """Votes for this node, and passes the verdict on to the agent once there is one."""
        ready = progress.complete and progress.delivered
        with self._vote_lock:
            if self._vote is None:
                return
            if ready or error:
                state.voted_at = state.voted_at or time.monotonic()
            verdict = self._vote.verdict(NodeVote(progress.save.sequence, ready, error=error))
        if verdict is not None:
            run_key = self._session.reference.run_key
            self._session.agent.confirm(
                pb.ConfirmRequest(run_key=run_key, save=progress.save, error=verdict.reason, of_replicas=True)
            )
            state.voted_at = None  # the agent tells every rank of the node, this one too
