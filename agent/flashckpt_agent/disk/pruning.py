"""Removes saves from a run's folder: those that `retention.py` says go, and the files of failed saves.

The persister prunes after each commit, before it reports that commit. So pruning has ended when a trainer's
`wait()` or `close()` returns. One node prunes, and only files that this run wrote are ever removed.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from flashckpt_agent.disk.retention import RetentionPolicy, plan_retention
from flashckpt_proto import catalog
from flashckpt_proto.catalog import marks
from flashckpt_proto.catalog.removal import remove_committed_save, remove_files
from flashckpt_proto.catalog.step_names import names_whole_save
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, folder_records, is_of_another_run, read_manifest
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import is_link, remove_link

_SAVES_LISTED_AGAIN = 8  # the newest, so that a damaged one does not count as kept
_STALE_STEP_RECORDS = 16  # they do no harm, and go in one batch
_FRAMEWORKS_FOLDER = re.compile(r"/checkpoint[-_][0-9]+$")


class Pruner:
    """Prunes one run. Old folders are not listed again, so a commit stays cheap late in a long run."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self.unseen: list[int] = []  # the steps that the last pruning has left out, as `_is_unseen` says
        self._policy = RetentionPolicy()
        self._permanent: dict[str, SaveId] = {}  # by folder: the saves that are kept for good
        self._kept: dict[str, Manifest] = {}  # and those that will expire some day

    def prune(
        self,
        policy: RetentionPolicy,
        committed: pb.Seal,
        in_progress: Collection[SaveId],
        *,
        keeps_committed: bool = False,
    ) -> None:
        """Prunes after the save `committed`.

        The saves `in_progress` are still on their way to this folder. `keeps_committed` is for a save that
        the script has gone back to, which looks expired until a later save abandons the newer ones.
        """
        if policy != self._policy:
            self._policy, self._permanent, self._kept = policy, {}, {}
        folders = catalog.RunFolders.of(self._run)
        self._forget_changed(folders)
        listing = folders.list(folders.names.difference(self._permanent, self._kept))
        saves = listing.saves()
        in_progress = {*in_progress, *_possible_ways_back(saves, SaveId.of(committed))}
        remove_failed = partial(_remove_failed_saves, committed=committed, in_progress=in_progress)

        folder_of = {manifest: name for name, manifest in self._kept.items()}
        removals: list[Callable[[], None]] = []
        for stored in saves:
            if stored.manifest and _is_replaced_in_place(stored.name):
                continue
            if stored.manifest and stored.is_own([committed.run_id]):
                folder_of[stored.manifest] = stored.name
            elif not is_link(stored.listing.folder):
                removals.append(partial(remove_failed, stored.listing))
        removals.append(partial(self._remove_records, listing.stale_records, SaveId.of(committed)))

        self.unseen = [manifest.step for manifest in folder_of if _is_unseen(manifest, committed)]
        plan = plan_retention(
            [save for save in folder_of if not _is_unseen(save, committed)], policy, marks.read(self._run)
        )
        for manifest in plan.expired:
            if keeps_committed and manifest.id == SaveId.of(committed):
                continue
            removals.append(
                partial(
                    _remove_expired,
                    self._run,
                    self._run.child(folder_of.pop(manifest)),
                    manifest,
                    remove_failed,
                    committed,
                )
            )
        self._permanent.update({folder_of.pop(manifest): manifest.id for manifest in plan.permanent})
        older = sorted(folder_of, key=lambda manifest: manifest.id)[:-_SAVES_LISTED_AGAIN]
        self._kept = {
            folder_of[save]: save for save in older if not save.rescued and names.parse_step(folder_of[save])
        }
        errors: list[OSError] = []
        for remove in removals:  # one that fails must not keep the others on the disk
            try:
                remove()
            except FileNotFoundError:  # rank 0's node and the committer have both come to remove it
                pass
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _forget_changed(self, folders: catalog.RunFolders) -> None:
        """Forgets what it knows of the folders that are gone, or that a later save has been written to."""

        def holds(name: str, save: SaveId) -> bool:
            return name in folders.names and folders.newest_records.get(name, save) == save

        self._permanent = {name: save for name, save in self._permanent.items() if holds(name, save)}
        self._kept = {name: manifest for name, manifest in self._kept.items() if holds(name, manifest.id)}

    def _remove_records(self, stale: dict[str, set[SaveId]], newest: SaveId) -> None:
        """Removes the records of saves that are gone, unless a slow node has written there since."""
        of_steps: list[str] = []
        of_named: list[str] = []
        for name, saves in stale.items():
            gone = {save for save in saves if save < newest}
            if names.parse_step(name) is not None:
                of_steps += (names.folder_record(save, name) for save in gone)
            elif gone:
                gone -= StepFolder.list(self._run.child(name)).save_ids
                of_named += (names.folder_record(save, name) for save in gone)
        folder_records(self._run).remove_all(
            of_named + (of_steps if len(of_steps) > _STALE_STEP_RECORDS else [])
        )


def _is_replaced_in_place(name: str) -> bool:
    """Returns whether a folder is no member of a series, as `ema`, `best` and `best_f1` are not."""
    return not any(map(str.isdigit, name)) or (names_whole_save(name) and catalog.step_in(name) is None)


def _possible_ways_back(saves: list[catalog.StoredSave], committed: SaveId) -> set[SaveId]:
    """Returns the older saves that have files here, if the save `committed` is not finite.

    Other nodes may be writing one as the way back, which a node that has replaced a lost one cannot know.
    """
    manifests = (stored.manifest for stored in saves if stored.manifest)
    if not any(manifest.id == committed and manifest.finding.health for manifest in manifests):
        return set()
    return {save for stored in saves for save in stored.listing.save_ids if save < committed}


def _is_unseen(save: Manifest, committed: pb.Seal) -> bool:
    """Returns whether an earlier job made a save after this one had restored, and is still ahead of it.

    That is a job which was submitted twice, and whose second copy has saved only once the first was far
    along.
    """
    is_later = committed.HasField("newest_seen") and save.id > SaveId.of(committed.newest_seen)
    return is_later and save.attempt < committed.attempt and save.step > committed.step


def was_removed_uncommitted(run: Folder, policy: RetentionPolicy, seal: pb.Seal) -> bool:
    """Returns whether a save whose files are gone was taken for failed, and retention would have kept it."""
    save, name = SaveId.of(seal), seal.folder or names.step_folder(seal.step)
    if StepFolder.list(run.child(name)).committed:
        return False
    stored = (found.manifest for found in catalog.list_run(run).saves())
    others = [manifest for manifest in stored if manifest and manifest.run_id == seal.run_id]
    if not others:
        return True
    absent = replace(others[0], attempt=save.attempt, sequence=save.sequence, step=seal.step, rescued=False)
    return absent not in plan_retention([*others, absent], policy, marks.read(run)).expired


def _remove_expired(
    run: Folder,
    folder: Folder,
    save: Manifest,
    remove_failed: Callable[[StepFolder], None],
    committed: pb.Seal,
) -> None:
    """Removes a save that retention no longer keeps. Of one that was moved away and linked back, the link."""
    if is_link(folder):
        remove_link(folder)
        return
    with suppress(DamagedError):  # another job on this node has removed it, or the user has replaced it
        if read_manifest(folder, save.id).run_id == save.run_id:
            whole = _goes_whole(folder, committed)
            remove_committed_save(folder, save.id, lambda: save.step in marks.read(run).pinned, whole=whole)
    remove_failed(StepFolder.list(folder))  # a later save here may have failed


def _remove_failed_saves(listing: StepFolder, committed: pb.Seal, in_progress: Collection[SaveId]) -> None:
    """Removes, from a folder with no committed save, the files of saves that can no longer be committed."""
    if listing.committed is not None:
        return
    if listing.has_metadata and not listing.has_pending:
        return  # This is another program's checkpoint, or one of ours that has lost its manifest.
    failed = {save for save in listing.save_ids if save < SaveId.of(committed) and save not in in_progress}
    if failed and not is_of_another_run(listing, [committed.run_id]):  # that one is being copied in
        remove_files(listing, failed, whole=listing.has_pending and _goes_whole(listing.folder, committed))


def _goes_whole(folder: Folder, committed: pb.Seal) -> bool:
    """Returns whether the framework itself would remove this folder with all that is in it."""
    return committed.prunes_whole_folders and bool(_FRAMEWORKS_FOLDER.search(folder.location))
