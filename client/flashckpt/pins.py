"""Carries out `Checkpointer.pin` and `unpin`. Rank 0 writes the mark, and retention reads it."""

from collections.abc import Callable
from functools import partial

from flashckpt.internals import CheckpointerInternals
from flashckpt.options import DISK
from flashckpt.restore.records import Request
from flashckpt.restore.restorer import Restorer
from flashckpt.save.completion.tracker import Tracker
from flashckpt.session.restorable import Candidate
from flashckpt.session.run_session import RunSession
from flashckpt_proto.catalog import marks
from flashckpt_proto.errors import AbsentError, CheckpointError, UnavailableError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.storage import Folder


def pin(session: RunSession, internals: CheckpointerInternals, tracker: Tracker, step: int) -> None:
    """Pins a step, and returns once it is on disk. Collective."""

    def work(restorer: Restorer) -> None:
        is_new = _on_rank_0(session, f"pin({step})", partial(marks.pin, step=step))  # ahead of any pruning
        try:
            save = restorer.find()
            assert save  # a step that is not there has raised
            if (name := save.folder) is not None:
                if save.foreign or _on_rank_0(
                    session, f"pin({step})", lambda run: marks.escapes_pruning(run.child(name))
                ):
                    return
                raise AbsentError(f"Step {step} of {session.folder.location} has just been pruned.")
            _write_to_disk(session, tracker, save)
        except CheckpointError:
            if is_new and session.group.rank == 0:
                session.with_deadline(partial(marks.unpin, step=step))
            raise

    internals.with_restorer(Request(template=False, step=step), work)


def unpin(session: RunSession, internals: CheckpointerInternals, step: int) -> None:
    internals.collective(lambda: _on_rank_0(session, f"unpin({step})", partial(marks.unpin, step=step)))


def _write_to_disk(session: RunSession, tracker: Tracker, save: Candidate) -> None:
    """Has the nodes that hold a save write it, while any others wait. Collective."""
    call, holds_it = f"pin({save.step})", False

    def promote() -> bool:
        nonlocal holds_it
        try:
            session.agent.promote(pb.PersistRequest(trainer=session.reference, save=save.id.message()))
        except UnavailableError:
            if not save.whole:
                raise
            return False  # this node has joined since, or has lost its memory
        holds_it = True
        return True

    def wait() -> None:
        if holds_it:
            tracker.follow(save.id, save.step, DISK, None).wait()

    if not session.group.agree(call, promote, any):
        raise UnavailableError(f"Step {save.step} of {session.folder.location} is no longer in memory.")
    session.group.agree(call, wait)


def _on_rank_0(session: RunSession, call: str, change: Callable[[Folder], object]) -> object:
    def attempt(_: object) -> object:
        try:
            return session.with_deadline(change)
        except OSError as error:
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(f"Cannot {call} in {session.folder.location}: {error.strerror}.") from error

    return session.group.agree(call, lambda: None, attempt)
