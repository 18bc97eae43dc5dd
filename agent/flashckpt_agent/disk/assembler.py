"""Makes the files that committed saves have attached, such as a Hugging Face model's, on a thread of its own.

A record in `_flashckpt/unassembled/` is made before the commit and removed after the last file, so a later
agent finishes what a killed one has left. `catalog/attached_files.py` says why no file can be stale.
"""

import logging
import os
import threading
from contextlib import suppress

from flashckpt_agent.disk.commit import read_indexes
from flashckpt_agent.disk.stored_tensors import StoredTensors
from flashckpt_agent.scheduling import lower_priority
from flashckpt_proto.catalog.attached_files import is_allowed
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.formats import attachments, names
from flashckpt_proto.formats.folder import StepFolder, read_manifest, unassembled_records
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder

log = logging.getLogger(__name__)


class _OvertakenError(Exception):
    """The folder no longer stands for the save, or soon will not."""


class Assembler:
    """Assembles one run's files. Its public methods are called with the lock of `changed` held."""

    def __init__(self, run: Folder, changed: threading.Condition) -> None:
        self._error = ""  # of a save that did not get its files in the last round
        self.is_running = False
        self._run, self._changed = run, changed
        self._is_due = False

    def wake(self) -> None:
        """Has the files of every recorded save made, once that is committed."""
        self._is_due = True
        if isinstance(self._run, LocalFolder) and not self.is_running:
            self.is_running = True
            threading.Thread(target=self._work, name="assemble", daemon=True).start()

    def wait(self, timeout: float) -> str:
        """Waits for the files, and returns why some are missing, or ""."""
        if self._changed.wait_for(lambda: not self.is_running, timeout):
            return self._error
        return (
            f"After {timeout:g} s, the agent is still making the Hugging Face files in {self._run.location}"
        )

    def _work(self) -> None:
        lower_priority()
        while self._next_round():
            with suppress(OSError):
                records = map(names.parse_folder_record, unassembled_records(self._run).list())
                for save, folder_name in sorted(filter(None, records), reverse=True):
                    self._assemble(save, folder_name)

    def _next_round(self) -> bool:
        with self._changed:
            self.is_running, self._is_due = self._is_due, False
            if self.is_running:
                self._error = ""
            self._changed.notify_all()
            return self.is_running

    def _assemble(self, save: SaveId, folder_name: str) -> None:
        folder, records = self._run.child(folder_name), unassembled_records(self._run)
        record = names.folder_record(save, folder_name)
        try:
            listing = StepFolder.list(folder)
            if save in listing.save_ids and (listing.committed or NO_SAVE) < save:
                return  # whoever commits it assembles it
            try:
                _make_files(folder, save)
            except (_OvertakenError, OSError, CheckpointError):
                # Without its record, another node has finished it, and has swept our draft away.
                if _is_wanted(folder, save) and record in records.list():
                    raise
            records.remove(record)
            drafts = f"{names.save_file(save, names.FILE_LIST)}.tmp-"  # a killed agent's
            folder.remove_all([name for name in listing.save_names if name.startswith(drafts)])
        except Exception as error:
            self._error = f"{folder.location} can be resumed, but lacks its Hugging Face files: {error}"
            log.error("%s", self._error, exc_info=not isinstance(error, OSError | CheckpointError))


def _make_files(folder: Folder, save: SaveId) -> None:
    """Publishes the files in the order of their attachments, which puts what loaders look for last."""
    assert isinstance(folder, LocalFolder)
    stored = StoredTensors(folder, read_indexes(folder, read_manifest(folder, save).run_id, save))
    for attachment in stored.attachments:
        if (path := attachments.file_name(attachment)) and is_allowed(path):
            with folder.drafting(
                names.save_file(save, names.FILE_LIST), stored.file_contents(attachment)
            ) as draft:
                if not _is_wanted(folder, save):
                    raise _OvertakenError
                (home := folder.child(os.path.dirname(path))).make(parents=True)
                os.replace(folder.path(draft), folder.path(path))
            home.sync()


def _is_wanted(folder: Folder, save: SaveId) -> bool:
    """Returns False once the save is being pruned or replaced."""
    listing = StepFolder.list(folder)
    is_replaced = any(file.save > save and file.kind == names.PENDING for file in listing.files.values())
    return (
        not is_replaced
        and listing.committed == save
        and names.save_file(save, names.FILE_LIST) in listing.files
    )
