"""Removes a save's files in an order that a kill cannot turn into a damaged save."""

from collections.abc import Callable
from contextlib import suppress

from flashckpt_proto.catalog import attached_files
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder, remove_tree


def remove_committed_save(
    folder: Folder, save: SaveId, is_pinned: Callable[[], bool] = lambda: False, *, whole: bool = False
) -> None:
    """Removes a committed save and any older one from its folder, so that a kill leaves it whole or gone.

    The manifest goes first. Before that, a pending file tells readers that it will be missing on purpose.
    """
    try:
        folder.claim(names.save_file(save, names.PENDING))
    except FileNotFoundError:  # another node has removed the folder already
        return
    if is_pinned():
        folder.remove(names.save_file(save, names.PENDING))
        return
    listing = StepFolder.list(folder)
    for name, file in sorted(listing.files.items(), key=lambda item: item[1].save):
        if file.kind == names.MANIFEST and file.save <= save:
            folder.remove(name)
    folder.sync()
    if names.save_file(save, names.FILE_LIST) in listing.files:
        listing = StepFolder.list(folder)  # for the drafts that were begun while the manifest was there
    remove_files(listing, {other for other in listing.save_ids if other <= save}, whole=whole)


def _is_megatron_file(folder: Folder, name: str) -> bool:
    """Returns whether a commit has written this file for Megatron. A user's may have the same name."""
    if name.partition(".tmp-")[0] != names.MEGATRON_FILE:
        return False
    with suppress(OSError):
        return folder.read(name, len(names.MEGATRON_CONFIG)) == names.MEGATRON_CONFIG
    return False


def remove_files(listing: StepFolder, saves: set[SaveId], *, whole: bool = False) -> None:
    """Removes the files of `saves`, `.metadata` unless another save needs it, and the folder if empty.

    With `whole`, what a script has put into the folder goes too, unless another save is being written there.
    """
    folder = listing.folder
    staying = (file for file in listing.files.values() if file.save not in saves)
    if not any(file.kind in (names.PENDING, names.MANIFEST) for file in staying):
        for name in listing.others:
            if name == names.METADATA or names.is_temporary_metadata(name) or _is_megatron_file(folder, name):
                folder.remove(name)
        folder.sync()  # Stock PyTorch must never find `.metadata` without its data.
        attached_files.remove_made(listing, saves)
        if whole and saves >= listing.save_ids and isinstance(folder, LocalFolder):
            for name in listing.others:
                remove_tree(folder, name)
    # Indexes go before the data that they vouch for, and the pending file goes last.
    order = {names.INDEX: 0, names.PENDING: 2}
    for turn in range(3):
        files = listing.files.items()
        folder.remove_all(
            [name for name, file in files if file.save in saves and order.get(file.kind, 1) == turn]
        )
    folder.remove_if_empty()
