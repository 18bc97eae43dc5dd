"""`FlashWriter`: DCP plans the save, and a Checkpointer makes it."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from flashckpt import devices, options
from flashckpt.checkpointer import Checkpointer
from flashckpt.dcp.planned import planned_state
from flashckpt.options import DISK, StorageType
from flashckpt.save.completion.handle import SaveHandle
from flashckpt_proto.errors import DeadlineError, UsageError
from flashckpt_proto.formats import names


class FlashWriter(StorageWriter, AsyncStager):
    """A `storage_writer` that makes one save of `checkpointer`. `folder` is as in `save_checkpoint`.

    `dcp.save` returns once the state is in shared memory, and `handle` tells the rest. `dcp.async_save` also
    returns then, having made no copy of its own, and its future ends when `handle` does.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        step: int,
        storage: StorageType = DISK,
        *,
        folder: str | os.PathLike[str] | None = None,
        overwrite: bool = True,
    ) -> None:
        if not isinstance(checkpointer, Checkpointer):
            raise UsageError(f"FlashWriter needs a flashckpt.Checkpointer, not {checkpointer!r}.")
        self.step = options.whole_number("step", step, 0)
        self.storage = options.storage_type(storage)
        self.overwrite = options.switch("overwrite", overwrite)
        self.save_id = str(uuid.uuid4())
        self.handle: SaveHandle | None = None
        self._checkpointer, self._folder = checkpointer, folder
        self._group = checkpointer.internals.group
        self._caller = threading.current_thread()
        self._worker: threading.Thread | None = None
        self._captured = threading.Event()
        self._stream: torch.Stream | None = None

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copies nothing: `synchronize_staging` holds the caller until the slot has the state."""
        self._caller, self._worker = threading.current_thread(), None
        self._captured.clear()
        self._stream = torch.accelerator.current_stream() if torch.accelerator.is_available() else None
        return state_dict

    def synchronize_staging(self) -> None:
        # DCP tells a writer of no failure, but its thread ends then, and the future has the error.
        deadline = time.monotonic() + 3 * self._group.timeout
        while not self._captured.wait(0.02) and (self._worker is None or self._worker.is_alive()):
            if time.monotonic() > deadline:
                raise DeadlineError(f"DCP did not finish planning step {self.step}. Is a rank missing?")

    def close(self) -> None:
        pass

    def __reduce__(self) -> NoReturn:
        self._captured.set()
        raise UsageError(
            "A FlashWriter cannot go to another process, and need not: the agent is one. "
            "Leave async_checkpointer_type at THREAD."
        )

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._worker = threading.current_thread()
        self._folder = checkpoint_id or self._folder
        self.save_id = str(uuid.uuid4())

    @property
    def checkpoint_id(self) -> str:
        """The save's folder, which a MEMORY save gets only if it is written later."""
        return f"{self._checkpointer.directory}/{self._folder_name()}"

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self.save_id)

    def _folder_name(self) -> str:
        return self._checkpointer.internals.folder_name(self._folder) or names.step_folder(self.step)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._worker = threading.current_thread()

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not self.overwrite and self._checkpointer.internals.has_save(self._folder_name()):
            raise UsageError(f"Checkpoint already exists at {self.checkpoint_id}, and overwrite=False.")
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if len(plans) != self._group.size:
            raise UsageError(
                f"DCP plans this save for {len(plans)} ranks, and the Checkpointer has {self._group.size}. "
                "Give both the same process group, and leave no_dist and use_collectives as they are."
            )
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Makes the save. On DCP's own thread, it also waits for the save's outcome."""
        checkpointer, internals = self._checkpointer, self._checkpointer.internals
        try:
            with self._on_the_callers_stream(), torch.no_grad():
                state = internals.collective(lambda: planned_state(plan, planner, self._group, self.save_id))
                self.handle = checkpointer.save_checkpoint(
                    self.step, state, self.storage, folder=self._folder
                )
                self.handle.wait_captured()
        finally:
            self._captured.set()
        if threading.current_thread() is not self._caller:
            self.handle.wait()
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(item.index, 0, None) for item in plan.items])
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Does nothing, because the agents commit among themselves and write `.metadata`."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    @contextmanager
    def _on_the_callers_stream(self) -> Iterator[None]:
        """Makes the stream of `async_save`'s caller current.

        DCP's thread has one that is not ordered after it.
        """
        stream, self._stream = self._stream, None
        if stream is None:
            yield
        else:
            if threading.current_thread() is not self._caller:
                devices.bind_thread(stream.device)
            with devices.using(stream):
                yield
