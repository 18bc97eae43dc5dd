"""Puts a run's newest save on disk for `Checkpointer.close`, which frees the memory next."""

from contextlib import suppress

from flashckpt.options import DISK, MEMORY
from flashckpt.save.completion.tracker import Tracker
from flashckpt.session.restorable import Candidate
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import OutdatedAgentError, UnavailableError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


def persist_newest(session: RunSession, tracker: Tracker, resumed: Candidate | None) -> None:
    """Writes this attempt's newest complete save or, if it has made none, the one that it resumed from."""
    newest = tracker.outcomes.newest_complete
    if not session.trainer.run.rescue or session.read_only:
        return
    if newest is not None and (newest.storage is MEMORY or newest.error):
        save = SaveId(session.trainer.attempt, newest.sequence)
        try:
            _persist(session, tracker, save, newest.step)
        except UnavailableError:  # this node has lost its memory, and a peer may write its part
            is_replicated = session.trainer.peering.holders and not newest.error
            if not (is_replicated and tracker.wait_for_commit(save)):
                raise
    elif not session.last_sequence and resumed and resumed.whole:
        with suppress(UnavailableError):  # this node has none of it, or the job that made it has gone on
            if resumed.folder is None:  # the agent may remember a commit that has been pruned since
                with suppress(OutdatedAgentError):
                    session.agent.promote(_request(session, resumed.id))
            _persist(session, tracker, resumed.id, resumed.step)


def _persist(session: RunSession, tracker: Tracker, save: SaveId, step: int) -> None:
    session.agent.persist(_request(session, save))
    tracker.follow(save, step, DISK, None).wait()


def _request(session: RunSession, save: SaveId) -> pb.PersistRequest:
    return pb.PersistRequest(trainer=session.reference, save=save.message())
