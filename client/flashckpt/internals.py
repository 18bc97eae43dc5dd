"""What flashckpt's own plug-ins may use of a Checkpointer, beyond its public methods.

The DCP plug-ins, the integrations and the compatibility layers reach it as `checkpointer.internals`, and use
no private attribute of the Checkpointer. It is not public, and may change in any release.
"""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from flashckpt import gc_pause, liveness, options, user_warnings
from flashckpt.call_guard import CallGuard, Result
from flashckpt.journal import Journal
from flashckpt.restore.find.pinned_saves import PinnedSaves
from flashckpt.restore.records import Outcome, Request
from flashckpt.restore.restorer import Restorer
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.completion.tracker import Tracker
from flashckpt.save.folder_terms import FolderTerms
from flashckpt.save.planner.omission import Omission
from flashckpt.save.saver import Saver
from flashckpt.session import fresh_start, restorable
from flashckpt.session.run_session import RunSession
from flashckpt_proto.catalog import name_in_run, newest_committed
from flashckpt_proto.formats import names
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE


class CheckpointerInternals:
    """The ranks, the lock and the reader of one Checkpointer. Its own restores go through here too.

    Attributes:
        group: the ranks of the run, with their timeout and `agree`.
        allow_pickle: the Checkpointer's argument of that name.
        resumed_from: the save that the last `resume` read, unless its request named a step or a folder.
    """

    def __init__(
        self,
        session: RunSession,
        guard: CallGuard,
        tracker: Tracker,
        saver: Saver,
        journal: Journal,
        allow_pickle: bool,
    ) -> None:
        self.group = session.group
        self.allow_pickle = allow_pickle
        self.resumed_from: restorable.Candidate | None = None
        self._session = session
        self._guard = guard
        self._outcomes, self._reviews = tracker.outcomes, tracker.reviews
        self._journal = journal
        self._listed: list[restorable.Candidate] = []  # by the last restore
        self._saver = saver

    def collective(self, work: Callable[[], Result]) -> Result:
        """Returns `work()`, which may call `group.agree`, and keeps the Checkpointer's other calls out."""
        return self._guard.exclusive(partial(self.group.in_own_phase, work))

    def folder_name(self, folder: str | os.PathLike[str] | None, step: int | None = None) -> str | None:
        """Checks a `folder=` argument, and returns it as the name below the run's that a `Request` takes."""
        return (
            None
            if folder is None
            else self._session.with_deadline(lambda run: name_in_run(run, folder, step))
        )

    def has_save(self, name: str) -> bool:
        """Returns whether this folder of the run has a save, on disk or so far only in this node's memory."""
        self._saver.wait_sealed()
        seals = [slot.seal for slot in self._session.offer(hold=False).slots]
        in_memory = name in (seal.folder or names.step_folder(seal.step) for seal in seals)
        return in_memory or bool(self._session.with_deadline(lambda run: restorable.on_disk(run, name)))

    @property
    def has_current_agents(self) -> bool:
        """Whether the job's agents heed `FolderTerms`. Those of the first release do not."""
        return self._session.has_current_agents

    def set_folder_terms(self, terms: FolderTerms) -> None:
        self._saver.folder_terms = terms

    def wait_for_files(self) -> None:
        """Waits until this node has made the committed saves' attached files, and warns if it could not."""
        request = pb.NewsRequest(trainer=self._session.reference, until_assembled=True)
        has_saved = self._session.last_sequence or self.resumed_from
        if self.has_current_agents and has_saved and (error := self._session.agent.news(request).files_error):
            user_warnings.warn(f"{error}. The next job on this run makes those that are missing.")

    def use_omission(self, omission: Omission) -> None:
        """Takes over what was noted of the frozen weights before this Checkpointer was made."""
        self._saver.omission = omission

    def note_frozen_weights(self, state: Any) -> None:
        """Shows `frozen="omit"` the weights as the script has made them, as the first restore does."""
        if self._saver.omission:
            self._saver.omission.look_at(state)

    def wait_unless_another_is_on_disk(self, handle: SaveHandle) -> None:
        """Waits for a DISK save if the run has no other, and else only for the end of that one's commit."""
        newest = self._session.with_deadline(newest_committed)
        if newest == NO_SAVE:
            handle.wait()
        elif newest.attempt == self._session.trainer.attempt:
            self._outcomes.wait(
                [each for each in self._outcomes.pending() if each.sequence <= newest.sequence]
            )

    def never_omit(self, keys: Iterable[str]) -> None:
        """Has these frozen weights saved even with `frozen="omit"`."""
        if self._saver.omission:
            self._saver.omission.always_save(keys)

    def with_restorer(self, request: Request, use: Callable[[Restorer], Result]) -> Result:
        """Returns `use` of a `Restorer` of this run, and pins the saves in memory for it. Collective."""
        session, group = self._session, self.group

        @gc_pause.paused()
        def work() -> Result:
            memory = PinnedSaves(session)
            try:
                self._saver.wait_settled()
                self._outcomes.wait(self._outcomes.pending(), for_disk=False)
                memory.locate()
                threads = options.copy_threads(len(session.trainer.node_ranks))
                restorer = Restorer(
                    request,
                    session.folder,
                    group,
                    group.rank,
                    group.size,
                    threads,
                    memory,
                    check_finite=self._reviews.check_finite,
                )
                result, self._listed = use(restorer), restorer.listed
                if not (request.folder or session.last_sequence):
                    session.newest_seen = restorer.newest_listed.message()
                memory.release()  # here too, because an interrupt can skip a `finally`
            finally:
                memory.release()
            return result

        return self.collective(work)

    def read(self, request: Request) -> Outcome | None:
        """Carries out a restore, and tells nobody of it. Returns None if the run has no save. Collective."""
        return self.with_restorer(request, Restorer.restore)

    def resume(self, request: Request) -> Outcome | None:
        """Reads as `read` does, for a job that goes on from that save. Collective.

        The launcher and the agent's metrics hear of it, and the slots are allocated for the first save.
        """
        began = time.time()
        self.note_frozen_weights(request.state)
        outcome = self.read(request)
        self._journal.note_restore(began, outcome.restored if outcome else None)
        if outcome is None:
            liveness.report_fresh_start()
            fresh_start.warn_of_earlier_saves(self._session)
            return None
        if request.step is None and not request.folder:
            fresh_start.warn_of_withheld_save(self._session, outcome.candidate.id)
        liveness.report_resume(outcome.restored.step, outcome.restored.source)
        self._session.agent.restored(pb.RestoredRequest(source=outcome.restored.source))
        self.resumed_from = outcome.candidate if request.step is None and not request.folder else None
        self._reviews.start_from(outcome.candidate, outcome.plan.saved.own_part.index, self._listed)
        if omission := self._saver.omission:
            omission.resume_from(outcome.plan.saved.rank_groups[0].schema)
        self._preallocate_slots(outcome)
        return outcome

    def _preallocate_slots(self, outcome: Outcome) -> None:
        """Sizes the slots after the restored save, unless this attempt has saved or has other ranks."""
        plan = outcome.plan
        if self._session.last_sequence or self._session.read_only or not plan.saved.same_world:
            return
        device = None
        if torch.accelerator.is_available():
            device = next((read.target.device for read in plan.targets.reads if not read.target.is_cpu), None)
        self._saver.prepare_for(plan.saved.own_part.index, device)
