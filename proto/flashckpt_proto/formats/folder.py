"""Reads the files of a run's folder: the markers in `_flashckpt/`, and a save's manifest and indexes.

Which folders are a run's saves is for `flashckpt_proto.catalog` to say.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.findings import Finding
from flashckpt_proto.formats import index, manifest, names
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder


@dataclass(frozen=True)
class StepFolder:
    """The names in one save's folder at one moment. Files of several saves may lie there together."""

    folder: Folder
    save_names: list[str]  # those that belong to a save. There may be thousands, so they are parsed on demand
    others: list[str]  # `.metadata`, and whatever flashckpt did not write

    @classmethod
    def list(cls, folder: Folder) -> "StepFolder":
        listed = sorted(folder.list())
        save_names = [*filter(names.is_save_file, listed)]
        return cls(folder, save_names, sorted(set(listed).difference(save_names)))

    @cached_property
    def files(self) -> dict[str, names.SaveFile]:
        """The files that belong to a save, by name."""
        return {name: file for name in self.save_names if (file := names.parse_file(name))}

    @cached_property
    def committed(self) -> SaveId | None:
        """The save that this folder stands for, which is the highest id that has a manifest."""
        return max(
            _saves_of(name for name in self.save_names if name.endswith(f".{names.MANIFEST}")), default=None
        )

    @cached_property
    def save_ids(self) -> set[SaveId]:
        """The saves that have any file here."""
        return _saves_of({name.partition(".")[0]: name for name in self.save_names}.values())

    @property
    def has_metadata(self) -> bool:
        return names.METADATA in self.others

    @property
    def has_pending(self) -> bool:
        """Whether a commit or a pruning has begun here and not ended."""
        return any(name.endswith(f".{names.PENDING}") for name in self.save_names)

    def ranks(self, save: SaveId, kind: str) -> set[int | None]:
        """Returns the ranks that have a file of this kind for this save."""
        return {file.rank for file in self.files.values() if file.save == save and file.kind == kind}


def folder_records(run: Folder) -> Folder:
    """Returns the folder with a record, which is an empty file, of each save's folder.

    Thanks to these records, no folder of the user's is ever pruned, and a restart need not list every step.
    """
    return run.child(names.RUN_FOLDER).child(names.FOLDER_RECORDS)


def unassembled_records(run: Folder) -> Folder:
    """Returns the folder with such a record for each save whose attached files are not all made."""
    return run.child(names.RUN_FOLDER).child(names.UNASSEMBLED_RECORDS)


def named_folders(run: Folder) -> dict[str, set[SaveId]]:
    """Returns each folder other than `step-N` that has a record, with the saves that named it."""
    return {name: saves for name, saves in recorded_folders(run).items() if names.parse_step(name) is None}


def recorded_folders(run: Folder) -> dict[str, set[SaveId]]:
    """Returns each folder that has a record, with the saves that are recorded for it."""
    found: dict[str, set[SaveId]] = {}
    for save, name in filter(None, map(names.parse_folder_record, folder_records(run).list())):
        found.setdefault(name, set()).add(save)
    return found


def read_manifest(folder: Folder, save: SaveId) -> Manifest:
    """Reads and checks a save's manifest. A missing one raises DamagedError too."""
    name = names.save_file(save, names.MANIFEST)
    found = Manifest.decode(folder.path(name), _read(folder, name, manifest.MAX_BYTES))
    if found.id != save:
        raise DamagedError(f"{folder.path(name)} is the manifest of another save, {found.id}")
    return found


def read_index(folder: Folder, run_id: str, save: SaveId, rank: int) -> Index:
    """Reads and checks one rank's index. A missing one raises DamagedError too."""
    name = names.save_file(save, names.INDEX, rank)
    found = Index(folder.path(name), _read(folder, name, index.MAX_BYTES))
    if (found.seal.run_id, SaveId.of(found.seal), found.seal.rank) != (run_id, save, rank):
        raise DamagedError(f"{found.name} belongs to another run, save or rank")
    return found


def is_of_another_run(listing: StepFolder, own_ids: Collection[str]) -> bool:
    """Returns whether an index shows that another run wrote the files of a folder that has no manifest."""
    name = next((name for name, file in listing.files.items() if file.kind == names.INDEX), None)
    with suppress(DamagedError):
        return bool(
            name and Index(name, _read(listing.folder, name, index.MAX_BYTES)).seal.run_id not in own_ids
        )
    return False


def read_finding(folder: Folder, save: SaveId, rank: int | None) -> Finding:
    """Reads the finding of one rank's part, which has such a file unless it is `CLEAN`."""
    name = names.save_file(save, names.FINDING, rank)
    with parsing(folder.path(name)):
        return Finding.from_json(json.loads(_read(folder, name, manifest.MAX_BYTES)))


def run_ids(run: Folder) -> list[str]:
    """Returns the ids in a run's folder. There are several only if jobs made it in the same instant."""
    return sorted(_marker_values(run, r"id-([0-9a-f]{32})"))


def create_run_id(run: Folder) -> str:
    """Makes the folder a run, and returns its id. Of ids that were made at once, the lowest counts."""
    markers = run.child(names.RUN_FOLDER)
    markers.make()
    markers.claim(f"id-{secrets.token_hex(16)}")
    return run_ids(run)[0]


def attempts(run: Folder) -> list[int]:
    """Returns the last few attempt numbers that were claimed, lowest first."""
    return sorted(map(int, _marker_values(run, r"attempt-([0-9]{1,18})")))


def owners(run: Folder) -> list[int]:
    """Returns the last few attempts that have saved, lowest first."""
    return sorted(map(int, _marker_values(run, r"owner-([0-9]{1,18})")))


def _saves_of(file_names: Iterable[str]) -> set[SaveId]:
    return {file.save for file in map(names.parse_file, file_names) if file}


def _read(folder: Folder, name: str, limit: int) -> bytes:
    try:
        return folder.read(name, limit)
    except OSError as error:
        raise DamagedError(f"Cannot read {folder.path(name)}: {error.strerror or error}") from error


def _marker_values(run: Folder, pattern: str) -> list[str]:
    """Returns the group of `pattern` from each name in `_flashckpt/` that matches it."""
    matches = (re.fullmatch(pattern, name) for name in run.child(names.RUN_FOLDER).list())
    return [match[1] for match in matches if match]
