"""Lists the saves that a run has on disk, and says of each whether it can be read.

A restore, retention, the agent's reports and the command line all use this one listing.
"""

import enum
import os
from collections.abc import Collection
from dataclasses import dataclass, replace

from xxhash import xxh3_64_hexdigest

from flashckpt_proto.caching import cached_property
from flashckpt_proto.catalog.step_names import step_in
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, attempts, owners, read_manifest, recorded_folders
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import is_link

REQUESTS_AT_ONCE = 32
_MAX_METADATA_BYTES = 1 << 31


class State(enum.Enum):
    """What a save's folder holds."""

    COMMITTED = enum.auto()  # a save with a sound manifest
    DAMAGED = enum.auto()  # a save that was committed, and whose manifest is lost or unreadable
    INCOMPLETE = enum.auto()  # no checkpoint: it is being written or pruned, or its save failed
    FOREIGN = enum.auto()  # a checkpoint that stock `torch.distributed.checkpoint` wrote
    DISPLACED = enum.auto()  # a save that was renamed to another step or overwritten, or a dead link to one


@dataclass(frozen=True)
class StoredSave:
    """The catalog's verdict on one save's folder."""

    name: str  # of the folder, below the run's
    listing: StepFolder
    state: State
    step: int | None  # from the manifest if the save is committed, and otherwise from the folder's name
    id: SaveId = NO_SAVE  # of a committed or damaged save
    manifest: Manifest | None = None  # of a committed save
    problem: str = ""  # why a damaged or displaced save cannot be read
    is_of_a_copy: bool = False  # it has the run's id, and a copy of the run has made it

    def is_own(self, run_ids: Collection[str]) -> bool:
        """Returns whether it is a committed save that the run with these ids has made."""
        return self.manifest is not None and self.manifest.run_id in run_ids and not self.is_of_a_copy


@dataclass(frozen=True)
class RunListing:
    """The file names in each of a run's save folders. No file has been read yet."""

    folders: dict[str, StepFolder]  # by their names below the run's folder
    stale_records: dict[
        str, set[SaveId]
    ]  # by folder: the saves that are recorded for it, and have no file in it
    of_copies: Collection[str] = ()  # the folders whose saves a copy of the run has made

    def saves(self) -> list[StoredSave]:
        """Reads the manifests, and returns the verdict on each folder, in no order."""
        found = in_parallel(lambda name: examine(self.folders[name], name), self.folders, REQUESTS_AT_ONCE)
        return [replace(save, is_of_a_copy=True) if save.name in self.of_copies else save for save in found]


@dataclass(frozen=True)
class RunFolders:
    """The names of a run's save folders, which cost two listings however many there are.

    They are the `step-N` folders and those that a save has named. No other folder counts, so a user's own
    folders and nested runs are never taken for saves.
    """

    run: Folder
    records: dict[str, set[SaveId]]  # by folder: the saves that are recorded for it
    names: set[str]
    others: set[str]  # the rest of what the run's folder holds

    @classmethod
    def of(cls, run: Folder) -> "RunFolders":
        records, listed = recorded_folders(run), set(run.list())
        saves = {name for name in listed if names.parse_step(name) is not None}
        saves.update(name for name in records if names.parse_step(name) is None)
        return cls(run, records, saves, listed - saves - {names.RUN_FOLDER})

    @cached_property
    def newest_records(self) -> dict[str, SaveId]:
        return {name: max(saves) for name, saves in self.records.items()}

    def list(self, chosen: Collection[str]) -> RunListing:
        """Lists these folders. A named one counts only while it holds a save that named it."""
        ordered, folders = sorted(chosen), {}
        stale_records = {name: saves for name, saves in self.records.items() if name not in self.names}
        listings = in_parallel(lambda name: StepFolder.list(self.run.child(name)), ordered, REQUESTS_AT_ONCE)
        for name, listing in zip(ordered, listings):
            recorded = self.records.get(name, set())
            held = {listing.committed} if listing.committed else listing.save_ids
            if names.parse_step(name) is not None or held & recorded:
                folders[name] = listing
            if absent := recorded - listing.save_ids:
                stale_records[name] = absent
        return RunListing(folders, stale_records, self._of_copies(folders))

    def _of_copies(self, folders: dict[str, StepFolder]) -> set[str]:
        """Returns the folders whose saves have no record, though this run would have made one.

        Only an earlier release saved without a record. Its attempts were claimed here, and have no owner's
        marker.
        """
        committed = {name: save for name, listing in folders.items() if (save := listing.committed)}
        unrecorded = {
            name: save for name, save in committed.items() if save not in self.records.get(name, ())
        }
        if not (unrecorded and self.records):
            return set()
        claimed, owning = attempts(self.run), owners(self.run)
        records = recorded_folders(self.run)  # again, for a save that was committed since the first listing
        return {
            name
            for name, save in unrecorded.items()
            if save.attempt in owning
            or (save.attempt not in claimed and claimed and save.attempt > claimed[0])
            if save not in records.get(name, ())
        }


def list_run(run: Folder) -> RunListing:
    """Lists all of a run's save folders."""
    folders = RunFolders.of(run)
    return folders.list(folders.names)


def examine(listing: StepFolder, name: str = "") -> StoredSave:
    """Returns the verdict on one folder, whose name in its run is `name`.

    Inside a run, `step-N` must hold step N. A folder that is read by itself has no `name`, and may hold any.
    """
    step = step_in(listing.folder.location.rpartition("/")[2])
    if not listing.save_names and names.dcp_metadata_files(listing.others):
        return StoredSave(name, listing, State.FOREIGN, step)
    location = listing.folder.location
    if not listing.save_names and is_link(listing.folder) and not os.path.exists(location):
        problem = f"{location} is a link to something that is not there. Mount that, or remove the link"
        return StoredSave(name, listing, State.DISPLACED, step, problem=problem)
    if listing.committed is None and (listing.has_pending or not listing.has_metadata):
        return StoredSave(name, listing, State.INCOMPLETE, step)
    # `.metadata` with neither a manifest nor a pending file means that the manifest has been lost.
    save = listing.committed or max(listing.save_ids)
    try:
        manifest = read_manifest(listing.folder, save)
    except DamagedError as error:
        if (again := StepFolder.list(listing.folder)) != listing:  # it was pruned or replaced this instant
            return examine(again, name)
        return StoredSave(name, listing, State.DAMAGED, step, save, problem=str(error))
    if names.parse_step(name) not in (None, manifest.step):
        advice = f"Name it {names.step_folder(manifest.step)}, or use flashckpt.load"
        problem = f"{location} holds step {manifest.step}. {advice}"
        return StoredSave(name, listing, State.DISPLACED, step, problem=problem)
    if _is_overwritten(listing, manifest):
        problem = f"{location} was overwritten by another program. Move it away"
        return StoredSave(name, listing, State.DISPLACED, manifest.step, problem=problem)
    return StoredSave(name, listing, State.COMMITTED, manifest.step, save, manifest)


def _is_overwritten(listing: StepFolder, manifest: Manifest) -> bool:
    """Returns whether PyTorch's own writer has saved here since. It replaces only our `.metadata`."""
    has_foreign_data = any(name.endswith(names.DATA) for name in listing.others)
    if not (has_foreign_data and listing.has_metadata) or listing.has_pending:
        return False
    metadata = listing.folder.read(names.METADATA, _MAX_METADATA_BYTES)
    return xxh3_64_hexdigest(metadata) != manifest.metadata_checksum
