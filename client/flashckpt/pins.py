"""Carries out `Checkpointer.pin` and `unpin`. Rank 0 writes the mark, and retention reads it."""

from collections.abc import Callable
from functools import partial

from flashckpt.internals import CheckpointerInternals
from flashckpt.restore.records import Request
from flashckpt.restore.restorer import Restorer
from flashckpt.session.run_session import RunSession
from flashckpt_proto.catalog import marks
from flashckpt_proto.errors import AbsentError, CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder


def pin(session: RunSession, internals: CheckpointerInternals, step: int) -> SaveId | None:
    """Pins a step. Returns its save if that is now on its way to disk. Collective."""

    def work(restorer: Restorer) -> SaveId | None:
        is_new = _on_rank_0(session, f"pin({step})", partial(marks.pin, step=step))  # ahead of any pruning
        try:
            save = restorer.find()
            assert save  # a step that is not there has raised
            if (name := save.folder) is not None:
                if save.foreign or _on_rank_0(
                    session, f"pin({step})", lambda run: marks.escapes_pruning(run.child(name))
                ):
                    return None
                raise AbsentError(f"Step {step} of {session.folder.location} has just been pruned.")
            request = pb.PersistRequest(trainer=session.reference, save=save.id.message())
            session.group.agree(f"pin({step})", lambda: session.agent.promote(request))
            return save.id
        except CheckpointError:
            if is_new and session.group.rank == 0:
                session.with_deadline(partial(marks.unpin, step=step))
            raise

    return internals.with_restorer(Request(template=False, step=step), work)


def unpin(session: RunSession, internals: CheckpointerInternals, step: int) -> None:
    internals.collective(lambda: _on_rank_0(session, f"unpin({step})", partial(marks.unpin, step=step)))


def _on_rank_0(session: RunSession, call: str, change: Callable[[Folder], object]) -> object:
    def attempt(_: object) -> object:
        try:
            return session.with_deadline(change)
        except OSError as error:
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(f"Cannot {call} in {session.folder.location}: {error.strerror}.") from error

    return session.group.agree(call, lambda: None, attempt)
