"""`Checkpointer`, through which a training script saves and restores one run."""

import functools
import os
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec

import torch.distributed as dist

from flashckpt import exit_hooks, final_save, gc_pause, options, pins, user_warnings
from flashckpt.call_guard import CallGuard, Result, keeping_modes
from flashckpt.internals import CheckpointerInternals
from flashckpt.journal import Journal
from flashckpt.options import DISK, Local, StorageType
from flashckpt.restore.match.warm_start import Rename, Skip, WarmStart
from flashckpt.restore.records import LatestSave, Request, Restored
from flashckpt.restore.restorer import Restorer
from flashckpt.run_policy import run_policy
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.completion.reviews import Reviews
from flashckpt.save.completion.tracker import Tracker
from flashckpt.save.saver import Saver
from flashckpt.session import fresh_start, restorable
from flashckpt.session.agent_client import outdated_agent
from flashckpt.session.group import Group
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError, DeadlineError, UsageError, some_of
from flashckpt_proto.helper_threads import Task, within
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder, open_folder, urls

_Path = str | os.PathLike[str]
_Arguments = ParamSpec("_Arguments")


def _open_local(directory: _Path) -> Folder:
    """Returns the folder, or raises if it lies behind a dead link, whose target a save would make."""
    folder = open_folder(directory)
    path = Path(os.path.expanduser(urls.clean(os.fspath(directory))))
    if dead := next(
        (each for each in (path, *path.parents) if os.path.islink(each) and not os.path.exists(each)), None
    ):
        raise UsageError(f"{dead} is a link to {os.readlink(dead)}, which is not there. Mount or make that.")
    return folder


def _strikes_one_rank(error: BaseException) -> bool:
    """Returns whether the other ranks may have gone on with the call: after an interrupt, or a hung mount."""
    return isinstance(error, DeadlineError) or not isinstance(error, CheckpointError)


def _collective(
    method: Callable[Concatenate["Checkpointer", _Arguments], Result],
) -> Callable[Concatenate["Checkpointer", _Arguments], Result]:
    """Makes a call count from its first line, so that the other ranks hear of an interrupt anywhere in it."""

    @functools.wraps(method)
    def call(self: "Checkpointer", /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Result:
        before = self._session.group.phase
        try:
            return keeping_modes(lambda: method(self, *arguments, **keywords))
        except BaseException as error:
            if _strikes_one_rank(error) and not isinstance(error, TypeError):
                self._session.group.leave_call(before, error)
            raise

    return call


class Checkpointer:
    """Saves and restores the run in `directory`. Every rank makes one, after any `init_process_group`.

    Args:
        keep_last: keep only so many DISK saves, the newest. By default all stay.
        keep_every: also keep the DISK saves whose step is a multiple of this.
        replicated: which tensors are the same on several ranks, so that each saves only a share of them.
            "auto": DDP's parameters with their optimizer state, and `Replicate` placements. "all": also
            every plain tensor of 64 KiB or more. "none": nothing.
        overlap: copy the parameters and state of the optimizers in a state after `save_checkpoint` has
            returned. `optimizer.step()` waits for that; any other change must follow `wait_captured()`.
        replicas: how many other nodes keep a copy of each save in their memory. This opens a TCP port.
        rescue: write the newest MEMORY save to disk when the job crashes or closes.
        allow_pickle: save and read values that only pickle can hold. Reading those runs code.
        process_group: the ranks of this run: by default all, and with `flashckpt.LOCAL` this one alone.
        timeout: the seconds that any one wait may take.
        check_finite: have the agent scan each save for new NaNs and infinities, keep the last finite save on
            disk, and restore that.
        disk_interval: so often, in seconds or as a `timedelta`, a MEMORY save becomes a DISK save.
        keep_best: beside those of `keep_last`, keep so many saves on disk with the best `best_metric`.
        best_metric: one name in the `metrics` of `save_checkpoint`.
        best_mode: whether its lowest or its highest value is best.
        frozen: what becomes of parameters with `requires_grad=False`. "keep": they are in every save, and on
            disk once. "omit": a save has only their fingerprints, and a restore needs the same weights.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        replicated: Literal["auto", "all", "none"] = "auto",
        overlap: bool = False,
        replicas: int = 0,
        rescue: bool = True,
        allow_pickle: bool = False,
        process_group: "dist.ProcessGroup | Local | None" = None,
        timeout: float = options.DEFAULT_TIMEOUT,
        check_finite: bool = True,
        disk_interval: float | timedelta | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        frozen: Literal["keep", "omit"] = "keep",
    ) -> None:
        options.choice("replicated", replicated, "auto", "all", "none")
        options.choice("best_mode", best_mode, "min", "max")
        options.choice("frozen", frozen, "keep", "omit")
        timeout = options.seconds("timeout", timeout)
        if urls.is_url(urls.clean(str(directory))):
            folder = open_folder(directory)
        else:
            folder = within(timeout, str(directory), lambda: _open_local(directory))
        policy = run_policy(
            folder.location,
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            best_metric=best_metric,
            best_mode=best_mode,
            rescue=rescue,
            timeout=timeout,
        )
        self._unseen_metric = policy.best_metric  # until a save has had it, or the script has been warned
        options.copy_threads(1)  # a bad FLASHCKPT_THREADS should raise before any rank waits for this one
        allow_pickle = options.switch("allow_pickle", allow_pickle)
        overlap = options.switch("overlap", overlap)
        replicas = options.whole_number("replicas", replicas, 0)
        check_finite = options.switch("check_finite", check_finite)
        interval = None if disk_interval is None else options.duration("disk_interval", disk_interval)
        self.directory = folder.location
        self._guard = CallGuard(self.directory)
        self._session = RunSession(folder, policy, Group(process_group, policy.timeout), replicas)
        try:
            if (policy.keep_best or frozen == "omit") and not self._session.has_current_agents:
                raise outdated_agent(
                    f"one of this job's does not know {'keep_best' if keep_best else 'frozen'}="
                )
            self._journal = Journal(self._session)
            self._tracker = Tracker(self._session, Reviews(self._session, check_finite, interval))
            self._outcomes = self._tracker.outcomes
            self._saver = Saver(
                self._session,
                self._tracker,
                replicated,
                allow_pickle=allow_pickle,
                overlap=overlap,
                omits_frozen=frozen == "omit",
            )
            self.internals = CheckpointerInternals(
                self._session, self._guard, self._tracker, self._saver, self._journal, allow_pickle
            )
            self._closing = threading.Lock()  # held by the helper thread that carries `close` out
            self._close_errors: list[Exception] = []  # for the call of `close` that is not interrupted
            exit_hooks.register(self._wait_at_exit, self._stop_at_exit)
        except BaseException:
            self._session.leave()
            raise

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        try:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self.close()
        finally:
            self._leave()

    def save_checkpoint(
        self,
        step: int,
        state: Any,
        storage: StorageType = DISK,
        *,
        folder: _Path | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> SaveHandle:
        """Copies `state` to shared memory, and returns a handle that tells the save's outcome.

        `folder` takes the place of `step-N`: a path relative to the run's folder, or a full one inside it.
        `metrics` are numbers by name, which are stored with the save. Of several ranks', the lowest rank's
        count. If an earlier save has failed in the background, this raises its error, after making this save.
        """
        sequence = self._session.last_sequence + 1
        try:
            began = time.time()
            handle = self._save_in_turn(
                options.whole_number("step", step, 0), state, storage, folder, metrics
            )
        except BaseException as error:
            # The other ranks count this save, so it counts here too, wherever the interrupt has landed.
            if _strikes_one_rank(error) and self._session.last_sequence <= sequence:
                self._session.last_sequence = sequence
                self._saver.abandon(sequence, error)
            raise
        self._journal.note_save(began, handle.step)
        self._report_failures(but=handle)
        if metrics and (name := self._unseen_metric):
            self._unseen_metric = ""
            if name not in metrics:
                user_warnings.warn(
                    f"The first metrics have {some_of(list(metrics))}, and not best_metric={name!r}."
                )
        return handle

    @_collective
    @gc_pause.paused()  # until the plan has been dropped, or a collection would walk all its objects
    def restore(
        self,
        state: Any,
        step: int | None = None,
        *,
        strict: bool = True,
        folder: _Path | None = None,
        rename: Rename = None,
        skip: Skip = None,
        cast: bool = False,
    ) -> Restored | None:
        """Fills `state` in place from the newest save, or from that of `step` or `folder`. Collective.

        Returns None if nothing was ever saved. For a warm start, `rename` maps saved prefixes to live ones or
        is a function of the key, `skip` has glob patterns of live keys to leave alone, and `cast` allows
        another floating-point dtype.
        """
        warm_start = WarmStart.of(rename, skip, cast, has_state=True)
        request = self._request(
            step, folder, state=state, strict=options.switch("strict", strict), warm_start=warm_start
        )
        outcome = self.internals.resume(request)
        return outcome.restored if outcome else None

    @_collective
    def load_checkpoint(self, step: int | None = None, *, folder: _Path | None = None) -> Any:
        """Returns this rank's saved tree as new CPU tensors, or `{}` if nothing was saved. Collective."""
        outcome = self.internals.resume(self._request(step, folder, template=False))
        return outcome.plan.tree if outcome else {}

    @_collective
    def latest(self) -> LatestSave | None:
        """Returns the save that `restore` would pick, or None if nothing was ever saved. Collective.

        It reads no tensor, so a restore may still find damage in one and fall back to an older save.
        """
        latest = self.internals.with_restorer(self._request(None, None, template=False), Restorer.latest)
        if latest is None:
            fresh_start.warn_of_earlier_saves(self._session)
        return latest

    @_collective
    def pin(self, step: int) -> None:
        """Keeps the save of `step` from being pruned. One that is only in memory goes to disk. Collective."""
        pins.pin(self._session, self.internals, self._tracker, options.whole_number("step", step, 0))

    @_collective
    def unpin(self, step: int) -> None:
        """Leaves the save of `step` to `keep_last` again, from the next commit on. Collective."""
        pins.unpin(self._session, self.internals, options.whole_number("step", step, 0))

    def prepare(self, state: Any) -> None:
        """Allocates the slots for `state` in the background, so that the first save is as fast as any."""
        self._guard.exclusive(lambda: self._saver.prepare(state))

    def wait(self) -> None:
        """Waits for all pending saves, their callbacks and `prepare`. Raises if a save has failed."""
        self._guard.check_process()
        self._saver.wait_settled()
        self._outcomes.wait_for_all()
        self._saver.wait()
        if not self._guard.closed:
            self._tracker.wait_for_reviews(for_verdicts=self._tracker.reviews.disk_interval is not None)
        self._report_failures()

    def steps(self) -> list[int]:
        """Returns the steps on disk and the newest in this node's memory, in ascending order."""
        self._guard.check_process()
        marks, stored = self._session.with_deadline(
            lambda run: (restorable.marks_of(run), restorable.on_disk(run))
        )
        steps = {save.step for save in restorable.marked(stored, marks) if not save.problem}
        if not self._guard.closed:
            self._saver.wait_sealed()
            complete = [slot.seal for slot in self._session.offer(hold=False).slots if slot.complete]
            if complete := [seal for seal in complete if not marks.is_removed(SaveId.of(seal), seal.step)]:
                steps.add(max(complete, key=SaveId.of).step)
        return sorted(steps)

    def close(self) -> None:
        """Waits for pending saves, puts the newest on disk (unless `rescue=False`), and frees the memory.

        If that save cannot be written, this raises and the memory stays. After an interrupt, call it again.
        """
        if self._guard.closed and not (self._closing.locked() or self._close_errors):
            return
        self._guard.check_process()
        self._guard.check_not_nested()
        try:
            self._saver.wait_settled()
            self._outcomes.wait_for_all()
        except CheckpointError:
            self._leave()
            raise
        Task(self._close).start().result()
        if self._close_errors:
            raise self._close_errors.pop()
        self._report_failures()
        if self._unseen_metric and self._session.last_sequence and not self._session.group.rank:
            user_warnings.warn(
                f"keep_best has kept nothing new: no save had metrics={{{self._unseen_metric!r}: ...}}."
            )

    def abort(self) -> None:
        """Leaves the run at once, as a `with` block does after an exception. It is not collective.

        The saves stay in memory for a restart, and the agent finishes the pending writes and rescues the
        newest save. After `close` or `abort`, and in a forked child, this does nothing.
        """
        self._guard.check_not_nested()
        self._leave()

    def _save_in_turn(
        self, step: int, state: Any, storage: StorageType, folder: _Path | None, metrics: Any
    ) -> SaveHandle:
        session, storage = self._session, options.storage_type(storage)
        name = self.internals.folder_name(folder, step) or ""

        numbers = {} if metrics is None else options.metrics(metrics)

        def save() -> SaveHandle:
            session.check_may_save()
            session.last_sequence += 1
            return self._saver.save(state, session.last_sequence, step, storage, name, numbers)

        return self._guard.exclusive(save)

    def _close(self) -> None:
        """The part of `close` that cannot be undone. It runs on a helper thread, and so to its end."""

        def sign_off() -> None:
            self._tracker.end_at(self._session.last_sequence)
            self._tracker.wait_for_reviews(for_verdicts=True)
            final_save.persist_newest(self._session, self._tracker, self.internals.resumed_from)
            self.internals.wait_for_files()
            self._saver.close()
            self._tracker.close()
            self._session.agent.close_trainer(self._session.reference)
            self._journal.close(is_finished=True)
            self._leave_here()

        with self._closing:
            try:
                self._saver.bind_thread()
                if not self._guard.closed:
                    self._guard.exclusive(sign_off)
            except Exception as error:
                self._close_errors.append(error)
                self._leave_here()

    def _request(self, step: int | None, folder: _Path | None, **fields: Any) -> Request:
        """Checks the arguments that choose a save, and returns the request for a restore of it."""
        return Request(
            folder=self.internals.folder_name(folder),
            step=None if step is None else options.whole_number("step", step, 0),
            allow_pickle=self.internals.allow_pickle,
            **fields,
        )

    def _report_failures(self, *, but: SaveHandle | None = None) -> None:
        """Warns of what went wrong in the background, and raises for the saves that failed, once for each."""
        self._tracker.warn()
        self._outcomes.raise_unreported(but=but)
        self._tracker.reviews.report()

    def _leave(self) -> None:
        """Stops the background threads and gives up the lease. It is the end of `close` and of `abort`."""
        if not (self._guard.closed or self._guard.in_forked_child):
            Task(self._leave_here).start().result()

    def _leave_here(self) -> None:
        if self._guard.closed:
            return
        self._guard.closed = True
        self._saver.bind_thread()
        exit_hooks.unregister(self._wait_at_exit)
        self._tracker.stop()
        self._saver.finish_briefly()  # an overlapped save whose call has returned should still be sealed
        self._session.leave()
        self._journal.close()
        self._guard.when_idle(self._close_saver)

    def _close_saver(self) -> None:
        self._saver.bind_thread()
        self._saver.close()

    def _wait_at_exit(self) -> None:
        """Waits for the DISK saves of a script that ends without `close`, and raises if one has failed."""
        if self._guard.in_forked_child:
            return
        self._outcomes.wait([handle for handle in self._outcomes.pending() if handle.storage is DISK])
        if not self._outcomes.pending():  # a pending MEMORY save would hold the callbacks up
            self._outcomes.wait_for_all()
        self._saver.wait_sealed()
        if self._tracker.reviews.disk_interval is not None and not self._outcomes.pending():
            self._tracker.wait_for_reviews(for_verdicts=True)
        self._outcomes.raise_unreported()

    def _stop_at_exit(self) -> None:
        """Stops the threads, which would abort the process if they were inside torch as Python ends."""
        if not self._guard.in_forked_child:
            self._tracker.stop()
            self._saver.close()
            self._journal.close()
