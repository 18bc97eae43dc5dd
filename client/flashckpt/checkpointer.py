"""The public face of a run."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
import torch.distributed as dist

from flashckpt import exit_hooks, gc_pause, liveness, options
from flashckpt.options import DISK, MEMORY, Local, StorageType
from flashckpt.restore.find.pinned_saves import PinnedSaves
from flashckpt.restore.restorer import Outcome, Request, Restored, Restorer
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.completion.tracker import Tracker
from flashckpt.save.saver import Saver
from flashckpt.session import catalog
from flashckpt.session.group import Group
from flashckpt.session.run_session import RunSession
from flashckpt_proto.catalog import name_in_run
from flashckpt_proto.errors import (
    CheckpointError,
    CheckpointWarning,
    DeadlineError,
    UnavailableError,
    UsageError,
    some_of,
)
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import open_folder

_Path = str | os.PathLike[str]


class Checkpointer:
    """One run of checkpoints in `directory`. Every rank makes one, after any `init_process_group`.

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
        timeout: float = 600,
    ) -> None:
        if replicated not in ("auto", "all", "none"):
            raise UsageError(f'replicated must be "auto", "all" or "none", not {replicated!r}.')
        folder = open_folder(directory)
        if folder.location != folder.location.encode(errors="replace").decode():
            raise UsageError(f"The folder's name {folder.location!a} is not valid UTF-8. Rename it.")
        policy = pb.Run(
            directory=folder.location,
            keep_last=0 if keep_last is None else options.whole_number("keep_last", keep_last, 1),
            keep_every=0 if keep_every is None else options.whole_number("keep_every", keep_every, 1),
            rescue=options.switch("rescue", rescue),
            timeout=options.seconds("timeout", timeout),
            job=os.environ.get("FLASHCKPT_JOB", ""),
        )
        options.copy_threads(1)
        self.directory = folder.location
        self._allow_pickle = options.switch("allow_pickle", allow_pickle)
        overlap = options.switch("overlap", overlap)
        replicas = options.whole_number("replicas", replicas, 0)
        self._session = RunSession(folder, policy, Group(process_group, policy.timeout), replicas)
        self._tracker = Tracker(self._session)
        self._saver = Saver(
            self._session, self._tracker, replicated, allow_pickle=self._allow_pickle, overlap=overlap
        )
        self._outcomes = self._tracker.outcomes
        self._sequence = 0
        self._restored: catalog.Candidate | None = None
        self._closed = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._user: int | None = None
        exit_hooks.register(self._wait_at_exit)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif not self._closed and os.getpid() == self._pid:
            self._leave()

    def save_checkpoint(
        self, step: int, state: Any, storage: StorageType = DISK, *, folder: _Path | None = None
    ) -> SaveHandle:
        """Copies `state` to shared memory, and returns once it may change again.

        `folder` takes the place of `step-N`: a path relative to the run's folder, or a full one inside it.
        Raises if an earlier save has failed in the background, after this one has been made.
        """
        step, storage = options.whole_number("step", step, 0), options.storage_type(storage)
        name = "" if folder is None else name_in_run(self._session.folder, folder, step)
        with self._turn():
            if self._session.read_only:
                raise CheckpointError(f"Cannot save to {self.directory}: {self._session.read_only}.")
            self._sequence += 1
            handle = self._saver.save(state, self._sequence, step, storage, name)
        self._tracker.replication.warn()
        self._outcomes.raise_unreported(but=handle)
        return handle

    @gc_pause.paused()  # until the plan has been dropped, or its objects would all be looked at
    def restore(
        self, state: Any, step: int | None = None, *, strict: bool = True, folder: _Path | None = None
    ) -> Restored | None:
        """Fills `state` in place from the newest save, `step` or `folder`. None in a new run. Collective."""
        name, strict = self._folder_name(folder), options.switch("strict", strict)
        outcome = self._resume(Request(state, True, _step(step), strict, self._allow_pickle, folder=name))
        return outcome.restored if outcome else None

    def load_checkpoint(self, step: int | None = None, *, folder: _Path | None = None) -> Any:
        """This rank's saved tree, as CPU tensors of its own. `{}` if nothing was saved. Collective."""
        name = self._folder_name(folder)
        outcome = self._resume(Request(None, False, _step(step), True, self._allow_pickle, folder=name))
        return outcome.plan.tree if outcome else {}

    def prepare(self, state: Any) -> None:
        """Readies the slots for `state` in the background, so that the first save is as fast as the rest."""
        with self._turn():
            self._saver.prepare(state)

    def wait(self) -> None:
        """Waits for all pending saves, their callbacks and `prepare`. Raises if a save has failed."""
        self._check_process()
        self._outcomes.wait(self._outcomes.pending())
        self._outcomes.wait_for_callbacks()
        self._saver.wait()
        self._tracker.replication.warn()
        self._outcomes.raise_unreported()

    def steps(self) -> list[int]:
        """The steps on disk and the newest in this node's memory, in ascending order."""
        self._check_process()
        steps = {
            candidate.step for candidate in catalog.on_disk(self._session.folder) if not candidate.problem
        }
        if not self._closed:
            self._saver.wait_sealed()
            held = [slot.seal for slot in self._session.offer(hold=False).slots if slot.complete]
            steps.update(seal.step for seal in sorted(held, key=SaveId.of)[-1:])
        return sorted(steps)

    def close(self) -> None:
        """Waits, puts the newest save on disk (unless `rescue=False`), and frees the memory.

        If that save cannot be written, this raises and the memory stays.
        """
        if self._closed:
            return
        self._check_process()
        try:
            self._outcomes.wait(self._outcomes.pending())
            self._outcomes.wait_for_callbacks()
            with self._turn():
                self._tracker.end_at(self._sequence)
                self._persist_newest()
                self._saver.close()
                self._tracker.close()
                self._session.agent.close_trainer(self._session.reference)
        finally:
            self._leave()
        self._tracker.replication.warn()
        self._outcomes.raise_unreported()

    def _read(self, request: Request) -> Outcome | None:
        session = self._session
        with self._turn(), PinnedSaves(session) as memory:
            self._outcomes.wait(self._outcomes.pending(), for_disk=False)
            memory.locate()
            threads = options.copy_threads(len(session.trainer.node_ranks))
            group = session.group
            return Restorer(request, session.folder, group, group.rank, group.size, threads, memory).restore()

    def _resume(self, request: Request) -> Outcome | None:
        """A read that the job goes on from. The launcher and the agent hear of it, and slots are readied."""
        session, outcome = self._session, self._read(request)
        if outcome is None:
            liveness.report_resume(None, None)
            if session.group.rank == 0 and (strays := catalog.strays(session.folder)):
                warnings.warn(
                    f"{self.directory} has no save of its own, so this is a fresh start, but there are "
                    f"checkpoints in it: {some_of(strays)}. To resume from one, pass its name as folder=.",
                    CheckpointWarning,
                    4,
                )
            return None
        liveness.report_resume(outcome.restored.step, outcome.restored.source)
        session.agent.restored(pb.RestoredRequest(source=outcome.restored.source))
        self._restored = outcome.candidate if request.step is None and not request.folder else None
        if not (self._sequence or session.read_only) and outcome.plan.saved.same_world:
            reads = outcome.plan.targets.reads if torch.accelerator.is_available() else ()
            device = next((read.target.device for read in reads if not read.target.is_cpu), None)
            self._saver.prepare_for(outcome.plan.saved.own_part.index, device)
        return outcome

    def _folder_name(self, folder: _Path | None) -> str | None:
        return None if folder is None else name_in_run(self._session.folder, folder)

    def _persist_newest(self) -> None:
        trainer, newest = self._session.trainer, self._outcomes.newest_complete
        if not trainer.run.rescue or self._session.read_only:
            return
        if newest is not None and (newest.storage is MEMORY or newest.error):
            self._persist(SaveId(trainer.attempt, newest._sequence), newest.step)
        elif not self._sequence and self._restored and self._restored.whole:
            with suppress(UnavailableError):  # this node has none of it, or the job that made it has gone on
                self._persist(self._restored.id, self._restored.step)

    def _persist(self, save: SaveId, step: int) -> None:
        self._session.agent.persist(pb.PersistRequest(trainer=self._session.reference, save=save.message()))
        self._tracker.follow(save, step, DISK, None).wait()

    def _leave(self) -> None:
        self._closed = True
        exit_hooks.unregister(self._wait_at_exit)
        self._tracker.stop_voting()
        with suppress(DeadlineError):  # an overlapped save whose call has returned should still be sealed
            self._saver.wait_sealed()
        self._session.leave()
        self._saver.close()

    def _wait_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._outcomes.wait([handle for handle in self._outcomes.pending() if handle.storage is DISK])
            if not self._outcomes.pending():
                self._outcomes.wait_for_callbacks()
            self._tracker.stop_voting()
            self._saver.close()
            self._outcomes.raise_unreported()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """One call at a time. A signal handler that saves inside a save would wait for itself."""
        self._check_process()
        if self._user == threading.get_ident():
            raise UsageError(
                "A Checkpointer was called from inside its own call. In a signal handler, set a flag."
            )
        with self._lock:
            if self._closed:
                raise UsageError(f"The Checkpointer of {self.directory} is closed.")
            self._user = threading.get_ident()
            liveness.heartbeat()
            try:
                yield
            finally:
                self._user = None
                liveness.heartbeat()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                "A Checkpointer cannot be used in a forked child. Make a new one in a spawned process."
            )


def _step(step: int | None) -> int | None:
    return None if step is None else options.whole_number("step", step, 0)
