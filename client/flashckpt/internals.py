"""What flashckpt's own plug-ins may use of a Checkpointer, beyond its public methods.

The DCP plug-ins, the integrations and the compatibility layers reach it as `checkpointer.internals`, and use
no private attribute of the Checkpointer. It is not public, and may change in any release.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from flashckpt import liveness, options, user_warnings
from flashckpt.call_guard import CallGuard
from flashckpt.restore.find.pinned_saves import PinnedSaves
from flashckpt.restore.restorer import Outcome, Request, Restorer
from flashckpt.save.completion.outcomes import Outcomes
from flashckpt.save.saver import Saver
from flashckpt.session import restorable
from flashckpt.session.run_session import RunSession
from flashckpt_proto.catalog import name_in_run
from flashckpt_proto.errors import some_of
from flashckpt_proto.formats import names
from flashckpt_proto.rpc import agent_pb2 as pb


class CheckpointerInternals:
    """The ranks, the lock and the reader of one Checkpointer. Its own restores go through here too.

    Attributes:
        group: the ranks of the run, with their timeout and `agree`.
        allow_pickle: the Checkpointer's argument of that name.
        resumed_from: the save that the last `resume` read, unless its request named a step or a folder.
    """

    def __init__(
        self, session: RunSession, guard: CallGuard, outcomes: Outcomes, saver: Saver, allow_pickle: bool
    ) -> None:
        self.group = session.group
        self.allow_pickle = allow_pickle
        self.resumed_from: restorable.Candidate | None = None
        self._session = session
        self._guard = guard
        self._outcomes = outcomes
        self._saver = saver

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps all other calls of the Checkpointer out for the block. Hold it to call `group.agree`."""
        return self._guard.exclusive()

    def folder_name(self, folder: str | os.PathLike[str] | None) -> str | None:
        """Checks a `folder=` argument, and returns it as the name below the run's that a `Request` takes."""
        return None if folder is None else name_in_run(self._session.folder, folder)

    def has_save(self, name: str) -> bool:
        """Returns whether this folder of the run has a save, on disk or so far only in this node's memory."""
        self._saver.wait_sealed()
        seals = [slot.seal for slot in self._session.offer(hold=False).slots]
        in_memory = name in (seal.folder or names.step_folder(seal.step) for seal in seals)
        return in_memory or bool(restorable.on_disk(self._session.folder, name))

    @contextmanager
    def restorer(self, request: Request) -> Iterator[Restorer]:
        """Yields a `Restorer` of this run, and keeps the saves in memory pinned for it. Collective."""
        session, group = self._session, self.group
        with self._guard.exclusive(), PinnedSaves(session) as memory:
            self._outcomes.wait(self._outcomes.pending(), for_disk=False)
            memory.locate()
            threads = options.copy_threads(len(session.trainer.node_ranks))
            yield Restorer(request, session.folder, group, group.rank, group.size, threads, memory)

    def read(self, request: Request) -> Outcome | None:
        """Carries out a restore, and tells nobody of it. Returns None if the run has no save. Collective."""
        with self.restorer(request) as restorer:
            return restorer.restore()

    def resume(self, request: Request) -> Outcome | None:
        """Reads as `read` does, for a job that goes on from that save. Collective.

        The launcher and the agent's metrics hear of it, and the slots are allocated for the first save.
        """
        outcome = self.read(request)
        if outcome is None:
            liveness.report_fresh_start()
            self._warn_of_stray_checkpoints()
            return None
        liveness.report_resume(outcome.restored.step, outcome.restored.source)
        self._session.agent.restored(pb.RestoredRequest(source=outcome.restored.source))
        self.resumed_from = outcome.candidate if request.step is None and not request.folder else None
        self._preallocate_slots(outcome)
        return outcome

    def _warn_of_stray_checkpoints(self) -> None:
        run = self._session.folder
        if self.group.rank:
            return
        if inner := restorable.inner_runs(run):
            user_warnings.warn(
                f"{run.location} has no save of its own, so this is a fresh start, but there are other runs "
                f"in it: {some_of(inner)}. To resume one, name its folder in place of this one."
            )
        if strays := restorable.strays(run):
            user_warnings.warn(
                f"{run.location} has no save of its own, so this is a fresh start, but there are "
                f"checkpoints in it: {some_of(strays)}. To resume from one, pass its name as folder=."
            )

    def _preallocate_slots(self, outcome: Outcome) -> None:
        """Sizes the slots after the restored save, unless this attempt has saved or has other ranks."""
        plan = outcome.plan
        if self._session.last_sequence or self._session.read_only or not plan.saved.same_world:
            return
        device = None
        if torch.accelerator.is_available():
            device = next((read.target.device for read in plan.targets.reads if not read.target.is_cpu), None)
        self._saver.prepare_for(plan.saved.own_part.index, device)
