"""The second verdict on a save: whether every node's part has reached its peers.

Like the first it is one for all nodes, or one would let go of the last replicated save while another let go
of this one. A save that is not replicated is still a save, so that is a warning and not an error.
"""

import threading
import time
import warnings
from dataclasses import dataclass

import torch.distributed as dist

from flashckpt.save.completion.vote import CompletionVote
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointWarning, NotReplicatedError
from flashckpt_proto.rpc import agent_pb2 as pb


@dataclass
class ReplicationState:
    """One save's way to its verdict."""

    open: bool = False
    voted_at: float | None = None
    error: NotReplicatedError | None = None


class Replication:
    def __init__(self, session: RunSession, leads: bool) -> None:
        self._session = session
        self._completion_vote: CompletionVote | None = None
        self._voting = threading.Lock()
        if leads and session.addresses:
            store = dist.PrefixStore("replicas", session.group.store)
            self._completion_vote = CompletionVote(store, len(session.addresses), hosts_store=False)
        self._notices: list[str] = []
        self._told = ""  # what the last notice said would survive; one notice for each spell of trouble

    def advance(self, replication: ReplicationState, step: int, progress: pb.Progress, since: float) -> None:
        replication.open &= not progress.error
        if not replication.open:
            return
        timeout = self._session.timeout
        late = f"Its peers took more than {timeout:g} s." * (time.monotonic() - since > timeout)
        if not (progress.known or progress.replicated):
            late = "The agent was restarted, and did not find it in memory."
        if not (progress.replicated or progress.unreplicated):
            self._vote(replication, progress, progress.peer_error or late)
        if progress.replicated:
            replication.open, replication.voted_at, self._told = False, None, ""
        elif why := progress.unreplicated or late:
            replication.open, replication.voted_at = False, None
            replication.error = NotReplicatedError(f"The save of step {step} is not replicated. {why}")
            held = progress.HasField("replicated_step")
            fallback = f"step {progress.replicated_step}" if held else "the newest save on disk"
            if fallback != self._told:
                self._told = fallback
                self._notices.append(
                    f"{replication.error} Saving goes on, but until a save is replicated again, the loss of "
                    f"a node may take the job back to {fallback}."
                )

    def warn(self) -> None:
        """On the training thread, where warnings can be filtered and caught."""
        while self._notices:
            warnings.warn(self._notices.pop(0), CheckpointWarning, 3)

    def close(self) -> None:
        """A thread that is inside the store while the interpreter ends aborts the process."""
        with self._voting:
            self._completion_vote = None

    def _vote(self, replication: ReplicationState, progress: pb.Progress, error: str) -> None:
        ready = progress.complete and progress.delivered
        with self._voting:
            if self._completion_vote is None:
                return
            if ready or error:
                replication.voted_at = replication.voted_at or time.monotonic()
            verdict = self._completion_vote.verdict(pb.Progress(save=progress.save, node_sealed=ready), error)
        if verdict is not None:
            request = pb.ConfirmRequest(
                run_key=self._session.reference.run_key, save=progress.save, error=verdict, of_replicas=True
            )
            self._session.agent.confirm(request)
            replication.voted_at = None  # the agent tells every rank of the node, and this one too
