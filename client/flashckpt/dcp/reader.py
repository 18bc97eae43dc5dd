"""`FlashReader`: DCP plans the load, and a Checkpointer's reader carries it out."""

import io
import operator
import os
import uuid
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from flashckpt import options
from flashckpt.checkpointer import Checkpointer
from flashckpt.dcp import listing
from flashckpt.restore.find.rank_groups import SavedSubtrees
from flashckpt.restore.match.plan import Plan
from flashckpt.restore.match.targets import Read
from flashckpt.restore.read.reading import read_all
from flashckpt.restore.records import Request, Restored
from flashckpt.state import tensors
from flashckpt.state.flat import planner_bytes
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.values import dtype_name
from flashckpt_proto.errors import AbsentError, CheckpointWarning, UsageError, some_of
from flashckpt_proto.formats import names
from flashckpt_proto.formats.tree import Key, KeyPath, dotted


class FlashReader(StorageReader):
    """A `storage_reader` for the newest save of `checkpointer`, or for `step` or `folder`.

    After `dcp.load`, `restored` tells the step and where it came from.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        step: int | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(checkpointer, Checkpointer):
            raise UsageError(f"FlashReader needs a flashckpt.Checkpointer, not {checkpointer!r}.")
        self.restored: Restored | None = None
        self.load_id = str(uuid.uuid4())
        self._checkpointer = checkpointer
        self._step = None if step is None else options.whole_number("step", step, 0)
        self._folder = checkpointer.internals.folder_name(folder)
        self._leaves: dict[str, listing.Leaf] = {}
        self._metadata = Metadata({})

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._folder = self._checkpointer.internals.folder_name(checkpoint_id) or self._folder
        self.load_id = str(uuid.uuid4())

    @property
    def checkpoint_id(self) -> str:
        """The folder of the save that was asked for, or the run's if that is the newest."""
        name = self._folder or (None if self._step is None else names.step_folder(self._step))
        return "/".join(filter(None, (self._checkpointer.directory, name)))

    def read_metadata(self) -> Metadata:
        """Returns each key's shape, dtype and chunks, with its path in `planner_data`. Collective."""

        def describe(plan: Plan) -> None:
            self._leaves = listing.leaves(plan.saved)
            self._metadata = listing.metadata(plan.saved, self._leaves)
            meta.save_id = listing.save_id(plan.saved)
            plan.saved.differing.clear()  # nothing has been given to anyone yet

        meta = StorageMeta(load_id=self.load_id)
        meta.checkpoint_id = f"{self._checkpointer.directory}/{self._restore(describe, resumes=False).folder}"
        self._metadata.storage_meta = meta
        return self._metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **_: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        self.restored = self._restore(
            lambda ours: _Loading(self, ours, planner).add(plan.items), resumes=True
        )
        future: Future[None] = Future()
        future.set_result(None)
        return future

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def _restore(self, extend: Callable[[Plan], None], *, resumes: bool) -> Restored:
        """Runs a restore of an empty state, so that all that is read is what `extend` adds to its plan."""
        checkpointer, internals = self._checkpointer, self._checkpointer.internals
        request = Request({}, step=self._step, allow_pickle=internals.allow_pickle, folder=self._folder)
        request = replace(request, extend=extend)
        outcome = internals.resume(request) if resumes else internals.read(request)
        if outcome is None:
            raise AbsentError(f"{checkpointer.directory} has no save yet. Its `steps()` tells beforehand.")
        return outcome.restored


class _Loading:
    """Adds DCP's read items to a plan of ours."""

    def __init__(self, reader: FlashReader, plan: Plan, planner: LoadPlanner) -> None:
        self._leaves, self._described = reader._leaves, reader._metadata.state_dict_metadata
        self._plan, self._planner = plan, planner
        self._known: dict[KeyPath, dict[Key, SavedSubtrees]] = {}
        self._cast: dict[str, None] = {}
        # Another planner may hand out a buffer that it means to use again once it has been committed.
        self._in_place = type(planner).commit_tensor is DefaultLoadPlanner.commit_tensor

    def add(self, items: list[ReadItem]) -> None:
        for item in items:
            leaf = self._leaves[item.storage_index.fqn]
            if not (subtrees := listing.subtrees_at(self._plan.saved, leaf.path, self._known)):
                self._plan.report_missing(leaf.path)
            elif item.type is LoadItemType.BYTE_IO:
                self._plan.actions.append(partial(self._give, item, self._plan.take(subtrees, leaf.path)))
            else:
                self._add_tensor(item, subtrees, leaf.path)
        if self._cast:
            message = f"These were saved in another dtype, and have been cast: {some_of(list(self._cast))}."
            self._plan.actions.append(partial(warnings.warn, message, CheckpointWarning))

    def _give(self, item: ReadItem, value: Any) -> None:
        if (raw := planner_bytes(value)) is not None:
            data = io.BytesIO(raw)
        else:
            torch.save(value, data := io.BytesIO())
            data.seek(0)
        self._planner.load_bytes(item, data)

    def _add_tensor(self, item: ReadItem, subtrees: SavedSubtrees, path: KeyPath) -> None:
        """Plans one tensor item: straight into the planner's tensor if it can be, else through a copy."""
        kind, targets = self._described[item.storage_index.fqn], self._plan.targets
        assert isinstance(kind, TensorStorageMetadata)
        dtype, corner = kind.properties.dtype, item.storage_index.offset or [0] * len(kind.size)
        box = Box(tuple(map(operator.add, corner, item.storage_offsets)), tuple(item.lengths))
        stored = targets.fitting(subtrees, path, dtype_name(dtype), tuple(kind.size))
        if stored is None or not box.volume:
            return
        pieces = self._plan.saved.cover(stored, box, path)

        def reads(target: torch.Tensor) -> list[Read]:
            return [Read(piece, part, part.within(box).of(target)) for piece, part in pieces]

        if self._in_place:
            target = self._planner.resolve_tensor(item).detach()
            if target.shape != box.sizes:
                return targets.refuse(path, str(list(box.sizes)), str(list(target.shape)))
            if target.dtype == dtype and not tensors.why_unsupported(target):
                targets.reads += reads(target)
                self._plan.actions.append(partial(torch.autograd.graph.increment_version, target))
                return
            if target.dtype != dtype:
                self._cast[dotted(path)] = None
        self._plan.saved.tiers_read.update(piece.part.tier for piece, _ in pieces)
        self._plan.actions.append(partial(self._hand_over, item, dtype, reads))

    def _hand_over(
        self, item: ReadItem, dtype: torch.dtype, reads: Callable[[torch.Tensor], list[Read]]
    ) -> None:
        """Reads one item into a new tensor and gives it to the planner, as DCP's own reader does."""
        read_all(reads(loaded := torch.empty(item.lengths, dtype=dtype, device="cpu")), 1)
        target = self._planner.resolve_tensor(item).detach()
        if target.shape != loaded.shape:
            raise UsageError(
                f"The planner gave {list(target.shape)} for {list(loaded.shape)} of {item.storage_index.fqn}."
            )
        self._planner.commit_tensor(item, target.copy_(loaded))
