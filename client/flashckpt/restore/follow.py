"""`flashckpt.follow`: reads a run's saves from another process while the run trains."""

import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from flashckpt import options, user_warnings
from flashckpt.adapters.live_state import LiveState
from flashckpt.call_guard import keeping_modes
from flashckpt.options import DEFAULT_TIMEOUT
from flashckpt.restore.find.fallback import SaveCopy
from flashckpt.restore.find.live_slots import LiveSlots
from flashckpt.restore.match.warm_start import Rename, Skip, WarmStart
from flashckpt.restore.records import Request, Restored
from flashckpt.restore.restorer import Restorer
from flashckpt.session import restorable
from flashckpt.session.group import Group, initialized, rank_and_world_size
from flashckpt.session.restorable import Candidate
from flashckpt.state.containers import MAPPINGS
from flashckpt.torch_private import fsdp1
from flashckpt_proto.branches import NO_MARKS
from flashckpt_proto.errors import DamagedError, UnavailableError, UsageError
from flashckpt_proto.findings import Health
from flashckpt_proto.formats.folder import StepFolder, run_ids
from flashckpt_proto.formats.tree import MAX_DEPTH
from flashckpt_proto.helper_threads import within
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder, open_folder
from flashckpt_proto.storage.local import LocalFolder

_MEMORY_POLL, _DISK_POLL, _STORE_POLL = 0.01, 0.25, 2.0
_OVERWRITES_BEFORE_DISK = 3
_CALL = "follow()"


def follow(
    directory: str | os.PathLike[str],
    state: Any = None,
    *,
    timeout: float | None = None,
    strict: bool = True,
    allow_pickle: bool = False,
    rename: Rename = None,
    skip: Skip = None,
    cast: bool = False,
) -> Iterator[Restored]:
    """Fills `state` from the run's newest save, and then each time from the newest that is newer.

    It reads this node's memory, or else the disk, and holds up no save. `state` may have only some of the
    saved keys, and is whole only while the loop's body runs. The loop ends after `timeout` seconds with
    nothing newer. If the state is sharded, all its ranks must follow together, and they get the same saves.
    The other arguments are as in `restore`.
    """
    is_zero = isinstance(timeout, int | float) and timeout == 0
    patience = math.inf if timeout is None else 0 if is_zero else options.duration("timeout", timeout)
    request = Request(
        {} if state is None else state,
        strict=options.switch("strict", strict),
        allow_pickle=options.switch("allow_pickle", allow_pickle),
        warm_start=WarmStart.of(rename, skip, cast, has_state=state is not None),
        takes_parts=True,
    )
    run = within(DEFAULT_TIMEOUT, str(directory), partial(_open_run, directory))
    return _Follower(run, request).saves(patience)


class _Follower:
    """One loop of `follow`.

    Rank 0 of its group looks at the disk and chooses, and every rank at its memory.
    """

    def __init__(self, run: Folder, request: Request) -> None:
        self._run, self._request = run, request
        self._group, self._slots = Group(_ranks_of(request.state), DEFAULT_TIMEOUT), LiveSlots(run.location)
        self._run_ids: list[str] = []
        self._on_disk: list[Candidate] = []
        self._marks, self._next_listing = NO_MARKS, 0.0
        self._last = ("", NO_SAVE)  # the run and the save that were yielded
        self._unreadable: set[tuple[SaveId, int, bool]] = set()
        self._overwrites = 0  # of the reads since the last yield
        self._is_torn = False
        self._blanks = list(_blanks_in(request.state))

    def saves(self, patience: float) -> Iterator[Restored]:
        deadline = time.monotonic() + patience
        while True:
            is_late = time.monotonic() >= deadline
            if is_late or (self._overwrites >= _OVERWRITES_BEFORE_DISK):
                self._next_listing = 0.0
            copy, is_late = self._choose(is_late)
            if copy and (restored := keeping_modes(partial(self._read, copy))):
                yield restored
                deadline = time.monotonic() + patience
            elif not copy and is_late:
                break
            elif not copy:
                time.sleep(_MEMORY_POLL)
        if self._is_torn:
            user_warnings.warn(
                f"The last read of {self._run.location} failed, so the state is partly overwritten."
            )

    def _choose(self, is_late: bool) -> tuple[SaveCopy | None, bool]:
        """Returns the copy to read next, if any, and whether rank 0's time is up. Collective."""

        def report() -> list[restorable.SlotReport]:
            if time.monotonic() >= self._next_listing:
                within(DEFAULT_TIMEOUT, self._run.location, self._list_disk)
            return self._slots.report(self._run_ids)

        def choose(reports: list[Any]) -> tuple[SaveCopy | None, bool]:
            return self._newest(reports), is_late

        chosen, is_late = self._group.agree(_CALL, report, choose)
        return chosen and SaveCopy(Candidate.from_json(chosen[0]), chosen[1]), is_late

    def _list_disk(self) -> None:
        run = self._run
        self._run_ids = run_ids(run)
        if self._run_ids and not self._group.rank:
            self._marks, self._on_disk = restorable.marks_of(run), restorable.newest_on_disk(run)[0]
            if self._on_disk and not self._wanted(self._on_disk):
                self._on_disk = restorable.on_disk(run)
        else:
            self._marks, self._on_disk = NO_MARKS, []
        self._next_listing = time.monotonic() + (_DISK_POLL if isinstance(run, LocalFolder) else _STORE_POLL)

    def _wanted(self, saves: list[Candidate]) -> list[Candidate]:
        return [
            save
            for save in restorable.marked(saves, self._marks)
            if save.run_id in self._run_ids and not (save.is_copied_in or save.is_rolled_back)
            if save.finding.health < Health.POISONED and (save.id, save.step, False) not in self._unreadable
        ]

    def _newest(self, reports: list[Any]) -> SaveCopy | None:
        """Returns the newest readable copy of a save that is newer than the last one."""
        on_all_nodes = set.intersection(*({tuple(slot[:2]) for slot in report} for report in reports))
        in_memory = [save for save in restorable.in_memory(reports) if save.id in on_all_nodes]
        copies = []
        for save in self._wanted(restorable.combine(in_memory, self._on_disk)):
            if save.run_id != self._last[0] or save.id > self._last[1]:
                copies += [SaveCopy(save, True)] if save.in_memory else []
                copies += [SaveCopy(save, False)] if save.folder is not None else []
        copies = [copy for copy in copies if copy.key not in self._unreadable]
        if self._overwrites >= _OVERWRITES_BEFORE_DISK:  # the trainer saves faster than this process reads
            copies.sort(key=lambda copy: copy.from_memory)
        return copies[0] if copies else None

    def _read(self, copy: SaveCopy) -> Restored | None:
        """Returns None if the copy cannot be read, or no longer. Collective."""
        save = copy.candidate
        rank, world_size = rank_and_world_size()
        held = self._slots.openers(save.id)
        if copy.from_memory and 0 < len(held) < save.world_size:
            rank, world_size = min(held), save.world_size  # a node's ranks have all replicated tensors
        for make_blank in self._blanks:
            make_blank()
        threads = options.copy_threads(1)
        restorer = Restorer(self._request, self._run, self._group, rank, world_size, threads)
        try:
            restored = restorer.restore_copy(copy, held if copy.from_memory else {})
        except (DamagedError, UnavailableError) as error:
            self._is_torn |= restorer.has_read or bool(self._blanks)
            self._note_failure(copy, error)
            return None
        self._last, self._overwrites, self._is_torn = (save.run_id, save.id), 0, False
        self._unreadable = {key for key in self._unreadable if key[0] > save.id}
        return restored

    def _note_failure(self, copy: SaveCopy, error: Exception) -> None:
        """Warns of damage, and of nothing else: a slot may have been reused, or a folder pruned."""
        save = copy.candidate
        self._unreadable.add(copy.key)
        if copy.from_memory:
            self._overwrites += isinstance(error, DamagedError)
            return
        self._next_listing = 0.0
        folder = self._run.child(save.home)
        if within(DEFAULT_TIMEOUT, folder.location, lambda: StepFolder.list(folder).committed) == save.id:
            user_warnings.warn(f"Step {save.step} was passed over: {error}.")


def _blanks_in(state: Any, depth: int = 0) -> Iterator[Callable[[], None]]:
    """Yields a call for each None and each empty container, which makes it so again.

    Those take whatever was saved. Left as the last read has filled them, they would take only its keys.
    """
    if type(state) in (*MAPPINGS, list) and depth < MAX_DEPTH:
        if not state:
            yield state.clear
        for key, item in enumerate(state) if type(state) is list else state.items():
            if item is None:
                yield partial(state.__setitem__, key, None)
            yield from _blanks_in(item, depth + 1)


def _open_run(directory: str | os.PathLike[str]) -> Folder:
    """Returns a run's folder, which need not exist yet."""
    run = open_folder(directory)
    if isinstance(run, LocalFolder) and os.path.isfile(run.location):
        raise UsageError(f"{run.location} is a file. Follow the folder that the trainer's Checkpointer has.")
    if not run_ids(run) and StepFolder.list(run).committed:
        raise UsageError(
            f"{run.location} is one save. Follow its run's folder, or read it with flashckpt.load."
        )
    return run


@torch.no_grad()
def _ranks_of(state: Any) -> Any:
    """Returns the process group over which the state is sharded, or LOCAL."""
    if not initialized():
        return options.LOCAL
    live = LiveState(state)
    modules = [each.value for each in live.adapters.values() if isinstance(each.value, torch.nn.Module)]
    if any(
        isinstance(inner, fsdp1.WRAPPER.if_imported()) for module in modules for inner in module.modules()
    ):
        return None
    meshes = {tensor.device_mesh for tensor in live.dtensors}  # type: ignore[attr-defined]
    if not meshes:
        return options.LOCAL
    return mesh.get_group() if (mesh := meshes.pop()).ndim == 1 and not meshes else None
