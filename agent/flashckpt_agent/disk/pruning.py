"""Removes saves from a run's folder: those that `retention.py` says go, and the files of failed saves.

The persister prunes after each commit, before it reports that commit. So pruning has ended when a trainer's
`wait()` or `close()` returns. Every node prunes, and only files that flashckpt wrote are ever removed.
"""

from collections.abc import Callable, Collection
from functools import partial

from flashckpt_agent.disk.retention import RetentionPolicy, plan_retention
from flashckpt_proto import catalog
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, folder_records
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import is_link, remove_link


class Pruner:
    """Prunes one run."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._policy = RetentionPolicy()
        # Folders that are kept for good are not listed again, so a commit costs the same late in a long run.
        self._permanent: set[str] = set()

    def prune(self, policy: RetentionPolicy, committed: pb.Seal, in_progress: Collection[SaveId]) -> None:
        """Prunes after the save `committed`.

        The saves `in_progress` are still on their way to this folder.
        """
        if policy != self._policy:
            self._policy, self._permanent = policy, set()
        self._permanent.discard(committed.folder or names.step_folder(committed.step))
        newest = SaveId.of(committed)

        listing = catalog.list_run(self._run, skip=self._permanent)
        folder_of: dict[Manifest, str] = {}
        removals: list[Callable[[], None]] = []
        for stored in listing.saves():
            if stored.manifest and stored.manifest.run_id == committed.run_id:
                folder_of[stored.manifest] = stored.name
            elif not is_link(stored.listing.folder):
                removals.append(partial(_remove_failed_saves, stored.listing, newest, in_progress))
        for name, saves in listing.stale_records.items():
            removals.append(partial(self._remove_records, name, {save for save in saves if save < newest}))

        plan = plan_retention(folder_of, policy)
        self._permanent.update(folder_of[manifest] for manifest in plan.permanent)
        for manifest in plan.expired:
            folder = self._run.child(folder_of[manifest])
            removals.append(partial(_remove_expired, folder, manifest.id, newest, in_progress))
        errors: list[OSError] = []
        for remove in removals:  # one that fails must not keep the others on the disk
            try:
                remove()
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _remove_records(self, name: str, saves: set[SaveId]) -> None:
        """Removes the records that `saves` named this folder, unless a slow node has written there since."""
        for save in saves - StepFolder.list(self._run.child(name)).save_ids:
            folder_records(self._run).remove(names.folder_record(save, name))


def _remove_expired(folder: Folder, save: SaveId, newest: SaveId, in_progress: Collection[SaveId]) -> None:
    """Removes a save that retention no longer keeps. Of one that was moved away and linked back, the link."""
    if is_link(folder):
        remove_link(folder)
        return
    remove_committed_save(folder, save)
    _remove_failed_saves(StepFolder.list(folder), newest, in_progress)  # a later save here may have failed


def remove_committed_save(folder: Folder, save: SaveId) -> None:
    """Removes a committed save and any older one from its folder, so that a kill leaves it whole or gone.

    The manifest goes first. Before that, a pending file tells readers that it will be missing on purpose.
    """
    try:
        folder.claim(names.save_file(save, names.PENDING))
    except FileNotFoundError:  # another node has removed the folder already
        return
    listing = StepFolder.list(folder)
    for name, file in sorted(listing.files.items(), key=lambda item: item[1].save):
        if file.kind == names.MANIFEST and file.save <= save:
            folder.remove(name)
    folder.sync()
    _remove_files(listing, {other for other in listing.save_ids if other <= save})


def _remove_failed_saves(listing: StepFolder, newest: SaveId, in_progress: Collection[SaveId]) -> None:
    """Removes, from a folder with no committed save, the files of saves that can no longer be committed."""
    if listing.committed is not None:
        return
    if listing.has_metadata and not listing.has_pending:
        return  # This is another program's checkpoint, or one of ours that has lost its manifest.
    if failed := {save for save in listing.save_ids if save < newest and save not in in_progress}:
        _remove_files(listing, failed)


def _remove_files(listing: StepFolder, saves: set[SaveId]) -> None:
    """Removes the files of `saves`, `.metadata` unless another save needs it, and the folder if empty."""
    folder = listing.folder
    staying = (file for file in listing.files.values() if file.save not in saves)
    if not any(file.kind in (names.PENDING, names.MANIFEST) for file in staying):
        for name in listing.others:
            if name == names.METADATA or names.is_temporary_metadata(name):
                folder.remove(name)
        folder.sync()  # Stock PyTorch must never find `.metadata` without its data.
    # Indexes go before the data that they vouch for, and the pending file goes last.
    order = {names.INDEX: 0, names.PENDING: 2}
    for name, file in sorted(listing.files.items(), key=lambda item: order.get(item[1].kind, 1)):
        if file.save in saves:
            folder.remove(name)
    folder.remove_if_empty()
