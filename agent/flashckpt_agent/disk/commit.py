"""Commits a save through the storage alone, so that any node's agent can, with no trainer alive.

The order is: every rank's data, then its index; a pending file; `.metadata`; the manifest. Each step is
durable before the next, and every committer of one save writes the same bytes.
"""

import enum
import json
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath

import xxhash

from flashckpt_agent.disk.metadata import MetadataWriter, signature
from flashckpt_proto.catalog import attached_files, newest_committed
from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.findings import CLEAN, UNSCANNED, Finding, merge
from flashckpt_proto.formats import attachments, names
from flashckpt_proto.formats.folder import (
    StepFolder,
    folder_records,
    read_finding,
    read_index,
    read_manifest,
    run_ids,
    unassembled_records,
)
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.manifest import FROZEN_VERSION, Manifest, stored_metrics
from flashckpt_proto.formats.parsing import VERSION
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SaveId, compared_fields, find_conflict
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder, is_link, remove_link

_READERS, _INDEXES_PER_READER = 64, 4


class FolderGoneError(CheckpointError):
    """The run's folder has been deleted or replaced."""


class CommitStatus(enum.Enum):
    """How far a save has come in the run's folder."""

    WAITING = enum.auto()  # for another node's indexes
    READY = enum.auto()
    COMMITTED = enum.auto()
    OVERTAKEN = enum.auto()  # a newer save has replaced it, or caused it to be pruned


def check_run(run: Folder, run_id: str) -> None:
    """Raises FolderGoneError unless the folder is still the run with this id."""
    if run_id not in run_ids(run):
        raise FolderGoneError(
            f"The agent does not see this run in {run.location}. Either the folder was deleted or replaced, "
            "or it is not mounted at that path where the agent runs."
        )


def read_indexes(folder: Folder, run_id: str, save: SaveId) -> list[Index]:
    """Reads all ranks' indexes, and raises if they are not of one save."""
    read = partial(read_index, folder, run_id, save)
    size = (first := read(0)).seal.world_size
    indexes = [first, *in_parallel(read, range(1, size), min(_READERS, 1 + size // _INDEXES_PER_READER))]
    if conflict := find_conflict(compared_fields(index.seal) for index in indexes):
        raise CheckpointError(conflict)
    return indexes


@dataclass(frozen=True)
class Commit:
    """The steps by which one node writes its part of a save, and commits the whole."""

    run: Folder
    seal: pb.Seal

    @property
    def save(self) -> SaveId:
        return SaveId.of(self.seal)

    @property
    def folder_name(self) -> str:
        return self.seal.folder or names.step_folder(self.seal.step)

    @property
    def folder(self) -> Folder:
        return self.run.child(self.folder_name)

    def prepare_folder(self) -> set[int | None] | None:
        """Makes the save's folder, and returns the ranks whose files are there already.

        It returns None if this save, or a newer one, has been committed there.
        """
        check_run(self.run, self.seal.run_id)
        if self.seal.folder and (problem := names.name_problem(self.seal.folder)):
            raise CheckpointError(f"it cannot have the folder {self.seal.folder!r}: {problem}")
        step = StepFolder.list(self.folder)
        if step.committed and step.committed >= self.save:
            # A run's attempts start above those of its step folders, but one may be copied in or named later.
            self._refuse_another_runs(step.committed)
            return None
        if step.has_metadata and not step.files:
            raise CheckpointError(
                f"{self.folder.location} holds a checkpoint that flashckpt did not write. Move it away."
            )
        # A link in a step's place leads to an archived save, which this one would replace. It steps aside.
        if (
            not self.seal.folder
            and is_link(self.folder)
            and (step.committed or not os.path.exists(self.folder.location))
        ):
            # Another node may have done it. A rename could hit the folder that it has made.
            with suppress(OSError):
                os.symlink(os.readlink(self.folder.location), f"{self.folder.location}.archived")
            remove_link(self.folder)
        elif step.committed and not self.seal.folder:
            with suppress(DamagedError):  # an older save that is damaged may be replaced
                self._refuse_another_runs(step.committed)
        if self.seal.folder:
            self._register()
        for parent in reversed(PurePosixPath(self.seal.folder).parents[:-1]):
            self.run.child(str(parent)).make()
        self.folder.make()
        return step.ranks(self.save, names.INDEX)

    def write_data(self, rank: int, data: memoryview) -> None:
        """Writes one rank's data file, without the frozen weights at its start."""
        self.folder.remove(names.save_file(self.save, names.FAILED, rank))
        self.write_file(names.save_file(self.save, names.DATA, rank), data)

    def write_file(self, name: str, data: memoryview) -> None:
        if self.seal.replicas and isinstance(self.folder, LocalFolder):
            self._write_aside(name, data)
        else:
            self.folder.write(name, data)

    def write_finding(self, rank: int, finding: Finding) -> None:
        """Tells the committer, ahead of a rank's index, what the scan of its part has found."""
        if self.seal.review.scan and finding != CLEAN:
            self.folder.publish(
                names.save_file(self.save, names.FINDING, rank), [json.dumps(finding).encode()]
            )

    def finding(self, listing: StepFolder | None = None) -> Finding:
        """Returns that of the whole save, all of whose indexes are in the folder."""
        if not self.seal.review.scan:
            return UNSCANNED
        ranks = (listing or StepFolder.list(self.folder)).ranks(self.save, names.FINDING)
        return merge([CLEAN, *in_parallel(partial(read_finding, self.folder, self.save), ranks, _READERS)])

    def write_index(self, rank: int, index: memoryview) -> None:
        """Writes one rank's index, which tells every node that its data file is whole."""
        self.folder.publish(names.save_file(self.save, names.INDEX, rank), [index])

    def give_up(self, rank: int) -> None:
        """Frees the space of a failed write, and tells the other nodes not to wait."""
        with suppress(OSError):
            # With replicas the file is whole or absent, and may be another node's work.
            if not self.seal.replicas and rank not in StepFolder.list(self.folder).ranks(
                self.save, names.INDEX
            ):
                self.folder.remove(names.save_file(self.save, names.DATA, rank))
                self.folder.remove(names.save_file(self.save, names.FROZEN, rank))
        with suppress(OSError):
            if len(self.seal.node_ranks) < self.seal.world_size:
                self.folder.claim(names.save_file(self.save, names.FAILED, rank))
            self.folder.remove_if_empty()

    def mark_failed_if_awaited(self) -> bool:
        """Marks this node's parts as failed if another node has written its own. Returns whether it has."""
        present = StepFolder.list(self.folder).ranks(self.save, names.INDEX)
        if present.issubset(self.seal.node_ranks):
            return False
        for rank in set(self.seal.node_ranks) - present:
            self.folder.claim(names.save_file(self.save, names.FAILED, rank))
        return True

    def status(self, *, heed_failures: bool) -> CommitStatus:
        """Looks at the folder.

        With `heed_failures`, it raises if another node has marked its write as failed.
        """
        step = StepFolder.list(self.folder)
        if step.committed and step.committed >= self.save:
            return CommitStatus.COMMITTED if step.committed == self.save else CommitStatus.OVERTAKEN
        present = step.ranks(self.save, names.INDEX)
        if present >= set(range(self.seal.world_size)):
            return CommitStatus.READY
        if heed_failures and (failed := step.ranks(self.save, names.FAILED) - present):
            raise CheckpointError(f"the node of rank {failed.pop()} could not write its part")
        if not present >= set(self.seal.node_ranks):
            check_run(self.run, self.seal.run_id)
            if newest_committed(self.run) > self.save:
                return CommitStatus.OVERTAKEN
            raise CheckpointError("its files were removed before it could be committed")
        return CommitStatus.WAITING

    def publish(self, writer: MetadataWriter, *, rescued: bool) -> None:
        """Commits the save, whose indexes must all be there: the pending file, `.metadata`, the manifest."""
        folder, save = self.folder, self.save
        indexes = self._indexes(save)
        metadata = writer.chunks(save, indexes)
        check_run(self.run, self.seal.run_id)
        listing, earlier, attached = StepFolder.list(folder), None, writer.first_schema.attachments
        with suppress(DamagedError):
            earlier = read_manifest(folder, listing.committed) if listing.committed else None
        has_frozen_parts = attachments.OMITTED in attached or any(index.seal.frozen_size for index in indexes)
        manifest = Manifest(
            run_id=self.seal.run_id,
            attempt=save.attempt,
            sequence=save.sequence,
            step=self.seal.step,
            world_size=len(indexes),
            # A rescue that replaces a save which a trainer asked for inherits that.
            rescued=rescued and (earlier.rescued if earlier else not listing.committed),
            time=max(index.seal.time for index in indexes),
            nbytes=sum(index.seal.size for index in indexes),
            metadata_checksum=_checksum(metadata),
            finding=self.finding(listing),
            metrics=self._metrics(indexes, earlier),
            version=FROZEN_VERSION if has_frozen_parts else VERSION,
        )
        if self.seal.folder:
            self._register()  # again: retention may have removed the entry before any file was there
        if not folder.claim(names.save_file(save, names.PENDING)):
            folder.sync()  # the indexes too must be durable, and their writer may have died before its sync
        if not self.seal.folder:
            self._register()  # after the pending file, so that a record without either shows a lost manifest
        paths = list(filter(None, map(attachments.file_name, attached)))
        self._replace_attached_files(paths, has_earlier_save=len(listing.save_ids) > 1)
        folder.publish(names.METADATA, metadata)
        if writer.is_megatrons:
            folder.publish(names.MEGATRON_FILE, [names.MEGATRON_CONFIG])
        folder.publish(names.save_file(save, names.MANIFEST), [manifest.encode()])

    def promote(self) -> None:
        """Makes a committed rescue an ordinary DISK save."""
        manifest = read_manifest(self.folder, self.save)
        if manifest.rescued:
            name = names.save_file(self.save, names.MANIFEST)
            self.folder.publish(name, [replace(manifest, rescued=False).encode()])

    def remove_superseded(self, writer: MetadataWriter) -> None:
        """Removes the files of older saves from this save's folder, and makes `.metadata` the newest one's.

        Two saves of one step may commit at once, and both replace `.metadata`. Each announces itself before
        that and looks again after it, so whichever wrote last sees the other, and puts the higher one's back.
        """
        folder = self.folder
        folder.sync()  # the manifest's writer may have died before its sync
        step = StepFolder.list(folder)
        if step.committed is None:
            return
        top = max(file.save for file in step.files.values() if file.kind in (names.MANIFEST, names.PENDING))
        if not self._describes(top):
            with suppress(DamagedError):  # it is being pruned
                folder.publish(names.METADATA, writer.chunks(top, self._indexes(top)))
        superseded = []
        for name, file in step.files.items():
            spent = file.save == step.committed and file.kind in (names.PENDING, names.FAILED)
            spent |= file.save == step.committed and f".{names.DATA}.tmp-" in name
            if file.save < step.committed or spent:
                superseded.append(name)
        folder.remove_all([name for name in superseded if step.files[name].kind == names.MANIFEST])
        folder.remove_all([name for name in superseded if step.files[name].kind != names.MANIFEST])

    def _refuse_another_runs(self, save: SaveId) -> None:
        """Raises if another run has committed this save here, or DamagedError if that cannot be told."""
        try:
            run_id = read_manifest(self.folder, save).run_id
        except DamagedError:
            if self.seal.folder or StepFolder.list(self.folder).committed == save:
                raise
            return  # it was pruned or replaced this instant
        if run_id != self.seal.run_id:
            raise CheckpointError(f"{self.folder.location} holds a save of another run. Move it away.")

    def _write_aside(self, name: str, data: memoryview) -> None:
        """Writes a data file under a temporary name, and renames it.

        A rank's own node and its replica's may both write it, and neither may truncate the other's file.
        """
        folder, draft = self.folder, f"{name}.tmp-{secrets.token_hex(6)}"
        try:
            folder.write(draft, data)
            os.replace(folder.path(draft), folder.path(name))
            folder.sync()
        except OSError:
            with suppress(OSError):
                folder.remove(draft)
            committed = StepFolder.list(folder).committed
            if committed is None or committed < self.save:  # else the commit has swept the draft away
                raise

    def _register(self) -> None:
        """Records in the run's folder which folder this save has."""
        (records := folder_records(self.run)).make()
        if not records.claim(names.folder_record(self.save, self.folder_name)):
            records.sync()  # its writer may have died before its sync

    def _indexes(self, save: SaveId) -> list[Index]:
        return read_indexes(self.folder, self.seal.run_id, save)

    def _metrics(
        self, indexes: list[Index], earlier: Manifest | None
    ) -> tuple[tuple[str, float | None], ...]:
        """A save with none inherits those of the same step that it replaces, which may be the best."""
        if given := next((index.seal.metrics for index in indexes if index.seal.metrics), None):
            return stored_metrics(given)
        is_a_repeat = earlier and (earlier.step, earlier.attempt) == (self.seal.step, self.seal.attempt)
        return earlier.metrics if earlier and is_a_repeat else ()

    def _replace_attached_files(self, paths: list[str], *, has_earlier_save: bool) -> None:
        """Removes the files that earlier saves have had made here, and records those that this one will."""
        if not isinstance(self.folder, LocalFolder) or not (paths or has_earlier_save):
            return
        listing = StepFolder.list(
            self.folder
        )  # after the pending file, so that it has every draft that counts
        if (listing.committed or NO_SAVE) >= self.save:
            return
        attached_files.remove_made(listing, {save for save in listing.save_ids if save < self.save})
        if paths:
            (records := unassembled_records(self.run)).make()
            records.claim(names.folder_record(self.save, self.folder_name))
            if self.seal.storage != pb.DISK:  # else the trainer has, before its callbacks wrote there
                attached_files.remove_stock_checkpoint(listing)
            self.folder.publish(names.save_file(self.save, names.FILE_LIST), [json.dumps(paths).encode()])

    def _describes(self, save: SaveId) -> bool:
        """Returns whether the folder's `.metadata` is that of `save`."""
        start = bytearray(len(signature(save)))
        try:
            self.folder.source(names.METADATA).read_into(0, [memoryview(start)])
        except OSError:
            return False
        return start == signature(save)


def _checksum(chunks: Sequence[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
