"""Keeps an attempt's entry in the run's journal, from which `flashckpt report` works. Only rank 0 does.

It is written in the background every few seconds. A write that fails or hangs costs the job nothing.
"""

import socket
import time
from contextlib import suppress
from functools import partial

from flashckpt import liveness
from flashckpt.restore.records import Restored
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.formats import journal
from flashckpt_proto.formats.folder import run_ids
from flashckpt_proto.formats.journal import Stretch
from flashckpt_proto.helper_threads import Task
from flashckpt_proto.storage.local import LocalFolder

_INTERVAL, _INTERVAL_IN_OBJECT_STORE = 5.0, 30.0
_CLOSE_SECONDS = 2.0
_MAX_TEXT = 300


class Journal:
    """Adds up rank 0's saves and restores."""

    def __init__(self, session: RunSession) -> None:
        self._session = session
        self._stretches: list[Stretch] = []
        self._restored: Stretch | None = None  # it begins a stretch only if the next save goes on from it
        self._writing: Task[None] | None = None
        self._next_write = 0.0
        self._has_folder = False

    def note_restore(self, began: float, restored: Restored | None) -> None:
        stretch = Stretch(restore_began=began, began=time.time())
        if restored:
            reason = next(iter(restored.passed_over.values()), "")[:_MAX_TEXT]
            stretch = stretch._replace(
                first_step=restored.step,
                source=restored.source,
                passed_over=reason,
                newest_step=max(restored.passed_over, default=0),
            )
        self._restored = stretch

    def note_save(self, began: float, step: int) -> None:
        if self._session.group.rank:
            return
        now, restored, self._restored = time.time(), self._restored, None
        if not self._stretches:
            cause, noticed = liveness.restart_cause()
            first = restored or Stretch(restore_began=began, began=began, first_step=step)
            self._begin(first._replace(cause=cause[:_MAX_TEXT], noticed=noticed))
        elif restored and restored.first_step < step <= self._stretches[-1].last_step:
            self._begin(restored)
        last = self._stretches[-1]
        self._stretches[-1] = last._replace(
            last_step=step, last_saved=now, stall=last.stall + max(now - began, 0)
        )
        if time.monotonic() >= self._next_write and (self._writing is None or self._writing.ended.is_set):
            is_local = isinstance(self._session.folder, LocalFolder)
            self._next_write = time.monotonic() + (_INTERVAL if is_local else _INTERVAL_IN_OBJECT_STORE)
            self._writing = Task(partial(self._write, None)).start()

    def close(self, *, is_finished: bool = False) -> None:
        """Writes the last entry, and waits a moment for that."""
        if self._stretches and not self._stretches[-1].has_ended:
            self._stretches[-1] = self._stretches[-1]._replace(has_ended=True, is_finished=is_finished)
            Task(partial(self._write, self._writing)).start().ended.wait(_CLOSE_SECONDS)

    def _begin(self, stretch: Stretch) -> None:
        stretch = stretch._replace(attempt=self._session.trainer.attempt, host=socket.gethostname())
        self._stretches = [*self._stretches[-journal.STRETCHES_KEPT :], stretch]

    def _write(self, after: "Task[None] | None") -> None:
        if after:
            after.ended.wait(self._session.timeout)
        run = self._session.folder
        with suppress(OSError, CheckpointError):
            if self._session.trainer.run.id in run_ids(run):  # or it would put a file into a deleted run
                journal.write(run, list(self._stretches), is_first=not self._has_folder)
                self._has_folder = True
