"""Lists the saves that a run has on disk, and says of each whether it can be read.

A restore, retention, the agent's reports and the command line all use this one listing.
"""

import enum
import os
from collections.abc import Collection
from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from flashckpt_proto.catalog.step_names import step_in
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, named_folders, read_manifest
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import is_link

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


@dataclass(frozen=True)
class RunListing:
    """The file names in each of a run's save folders. No file has been read yet."""

    folders: dict[str, StepFolder]  # by their names below the run's folder
    stale_records: dict[str, set[SaveId]]  # by folder: the saves that named it, and have no file in it

    def saves(self) -> list[StoredSave]:
        """Reads the manifests, and returns the verdict on each folder, in no order."""
        return [examine(listing, name) for name, listing in self.folders.items()]


def list_run(run: Folder, *, skip: Collection[str] = ()) -> RunListing:
    """Lists a run's `step-N` folders, and the named folders that still hold a save that named them.

    No other folder is searched, so a user's own folders and nested runs are never taken for saves. The
    folders in `skip` cost no request.
    """
    named = named_folders(run)
    numbered = {name for name in run.list() if names.parse_step(name) is not None}
    folders, stale_records = {}, {}
    for name in sorted(numbered.union(named).difference(skip)):
        listing, named_by = StepFolder.list(run.child(name)), named.get(name, set())
        held = {listing.committed} if listing.committed else listing.save_ids
        if name in numbered or held & named_by:
            folders[name] = listing
        if absent := named_by - listing.save_ids:
            stale_records[name] = absent
    return RunListing(folders, stale_records)


def newest_committed(run: Folder) -> SaveId:
    """Returns the highest id that has a manifest, readable or not, or NO_SAVE. No file is read."""
    return max((listing.committed or NO_SAVE for listing in list_run(run).folders.values()), default=NO_SAVE)


def newest_manifest(run: Folder) -> Manifest | None:
    """Returns the manifest of the newest committed save. Those of older saves are not read."""
    folders = list_run(run).folders
    for name in sorted(folders, key=lambda name: folders[name].committed or NO_SAVE, reverse=True):
        if manifest := examine(folders[name], name).manifest:
            return manifest
    return None


def examine(listing: StepFolder, name: str = "") -> StoredSave:
    """Returns the verdict on one folder, whose name in its run is `name`.

    Inside a run, `step-N` must hold step N. A folder that is read by itself has no `name`, and may hold any.
    """
    step = step_in(listing.folder.location.rpartition("/")[2])
    if not listing.files and names.dcp_metadata_files(listing.others):
        return StoredSave(name, listing, State.FOREIGN, step)
    location = listing.folder.location
    if not listing.files and is_link(listing.folder) and not os.path.exists(location):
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
