"""Runs a restore's reads on several threads, and stops waiting for a storage that hangs."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from flashckpt import devices
from flashckpt.restore.read.buffered import BufferedReader, DeviceInput
from flashckpt_proto.errors import DeadlineError
from flashckpt_proto.helper_threads import LEAST_PATIENCE, Task, storage_hangs

Job = Callable[[BufferedReader], None]
_UNWIND_SECONDS = 2.0  # that the reads under way get after a failure or an interrupt

_unfinished: list["ReadingThreads"] = []  # whose call has raised, and which may still write to their targets


class ReadingThreads:
    """The threads that fill `targets`. `source` names the storage, and is None for this node's memory."""

    def __init__(
        self, targets: Sequence[torch.Tensor], inputs: dict[torch.device, DeviceInput], source: str | None
    ) -> None:
        self._targets, self._inputs, self._source = targets, inputs, source
        self._helpers: list[Task[None]] = []
        self._stopped = False
        self._last_progress = time.monotonic()

    def run(self, jobs: list[Job], threads: int, timeout: float) -> None:
        """Runs the jobs. After a failure none starts, and it is one if none ends for `timeout` seconds."""
        self._wait_for_earlier_reads(timeout)
        work = partial(self._work, iter(jobs), threads)
        works_here = self._source is None  # memory cannot hang
        self._helpers = [Task(partial(work, True)) for _ in range(threads - works_here)]
        self._last_progress = time.monotonic()
        try:
            _unfinished.append(self)
            for helper in self._helpers:
                helper.start()
            if works_here:
                work(False)
            self._join(math.inf if works_here else max(timeout, LEAST_PATIENCE))
        finally:
            if self._stop(_UNWIND_SECONDS) and self in _unfinished:
                _unfinished.remove(self)

    def _work(self, jobs: Iterator[Job], threads: int, on_helper: bool) -> None:
        try:
            if on_helper and self._inputs:
                devices.bind_thread(next(iter(self._inputs)))
            with torch.inference_mode(), BufferedReader(self._inputs, threads) as reader:
                for job in jobs:
                    if not self._stopped:
                        job(reader)
                        self._last_progress = time.monotonic()
        except BaseException:
            self._stopped = True
            raise

    def _join(self, timeout: float) -> None:
        grace = 1.0 if self._inputs else 0.0  # so that a hung device is named first
        for helper in self._helpers:
            while not helper.ended.wait(self._last_progress + timeout + grace - time.monotonic()):
                if time.monotonic() > self._last_progress + timeout + grace:
                    raise DeadlineError(
                        f"{storage_hangs(timeout, str(self._source))} The state is undefined, and the read "
                        "may still write to it, until a restore has succeeded."
                    )
        for helper in self._helpers:
            helper.result()

    def _stop(self, timeout: float) -> bool:
        """Starts no further job, and returns whether those under way have ended in time."""
        self._stopped, deadline = True, time.monotonic() + timeout
        return all(h.cancel() or h.ended.wait(deadline - time.monotonic()) for h in self._helpers)

    def _wait_for_earlier_reads(self, timeout: float) -> None:
        """Raises while a read that was given up could overwrite what this one brings."""
        for earlier in [other for other in _unfinished if other._stopped]:
            if earlier._stop(0 if earlier._storages().isdisjoint(self._storages()) else timeout):
                if earlier in _unfinished:
                    _unfinished.remove(earlier)
            elif not earlier._storages().isdisjoint(self._storages()):
                raise DeadlineError(
                    f"An earlier read of {earlier._source} into this state still hangs, and would overwrite "
                    "it. Wait for that storage, or start the process again."
                )

    def _storages(self) -> set[int]:
        return {target.untyped_storage().data_ptr() for target in self._targets}
