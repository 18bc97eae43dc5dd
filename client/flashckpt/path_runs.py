"""The runs that stay open behind calls which name a folder each time, and have no object to close."""

import os
from contextlib import suppress
from typing import Any, Literal

import torch.distributed as dist

from flashckpt.checkpointer import Checkpointer
from flashckpt.options import DEFAULT_TIMEOUT, Local
from flashckpt.session.group import Group, initialized
from flashckpt.state.sharding.shard_spec import Ranks
from flashckpt_proto import catalog
from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import CheckpointError, UsageError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import run_ids
from flashckpt_proto.storage import open_folder

ProcessGroup = dist.ProcessGroup | Local | None
_MAX_OPEN = 4  # each has slots of its own


class OpenRun:
    """A Checkpointer that stays open between calls, with the options that it was made with."""

    def __init__(self, directory: str, process_group: ProcessGroup, options: dict[str, Any]) -> None:
        self.checkpointer = Checkpointer(directory, process_group=process_group, **options)
        self.folder = open_folder(directory)
        self.process_group, self.options = process_group, options
        self.group = Group(process_group, options.get("timeout", DEFAULT_TIMEOUT))
        self.has_saved = False
        self.roles: dict[tuple[str, int | None], str] = {}  # that have saved, by folder and step
        self._ids = run_ids(self.folder)

    @cached_property
    def replicas(self) -> tuple[Ranks, Ranks]:
        """This rank, and all of the run's. A layout compares them by identity."""
        return (self.group.members[self.group.rank],), tuple(sorted(self.group.members))

    @property
    def deleted(self) -> bool:
        return run_ids(self.folder) != self._ids

    def make(self, name: str) -> None:
        """Makes a save's folder now, since scripts put their files into it as soon as the call returns."""
        if "://" not in self.folder.location:
            with suppress(OSError):  # the save will say why
                os.makedirs(self.folder.path(name), exist_ok=True)


_open: dict[str, OpenRun] = {}  # from the least to the most recently used


def get(
    directory: str,
    purpose: Literal["save", "load"],
    process_group: ProcessGroup = None,
    **options: Any,
) -> OpenRun:
    """Returns the run in `directory`.

    Opening it is collective, and all ranks open and close at the same calls.
    """
    if process_group is None and initialized():
        process_group = dist.group.WORLD  # so that a new world is noticed
    run = _open.get(directory)
    if run and run.deleted:
        with suppress(CheckpointError):  # its saves have nowhere to go
            close(run)
    elif run and (run.process_group is not process_group or run.options != options):
        close(run)
    others = [other for location, other in _open.items() if location != directory]
    for number, other in enumerate(reversed(others), 1):
        if number >= _MAX_OPEN or (purpose == "save" and not other.has_saved):
            close(other)
    run = _open.pop(directory) if directory in _open else OpenRun(directory, process_group, options)
    run.has_saved |= purpose == "save"
    _open[directory] = run
    return run


def place(path: str | os.PathLike[str]) -> catalog.SavePath:
    """Returns the run and the name for a save to `path`."""
    if catalog.is_run(path):
        location = open_folder(path).location
        raise UsageError(f"{location} holds a run's checkpoints, and cannot be one. Name a folder inside it.")
    return catalog.split(path)


def step_of(name: str, given: int | None = None) -> int:
    """Returns a save's step.

    Its folder's name stands in for one that is not given, and `step-N` has no other.
    """
    return given if given is not None and names.parse_step(name) is None else catalog.step_in(name) or 0


def close(run: OpenRun) -> None:
    if _open.get(run.folder.location) is run:
        del _open[run.folder.location]
        run.checkpointer.close()
