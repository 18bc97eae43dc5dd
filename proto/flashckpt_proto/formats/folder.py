"""Reads a run's folder: its identity, and what each step folder holds."""

import re
import secrets
from dataclasses import dataclass

from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import index, manifest, names
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder


@dataclass(frozen=True)
class StepFolder:
    """One listing of a step folder."""

    folder: Folder
    files: dict[str, names.SaveFile]
    others: list[str]

    @classmethod
    def list(cls, folder: Folder) -> "StepFolder":
        parsed = {name: names.parse_file(name) for name in folder.list()}
        files = {name: file for name, file in parsed.items() if file}
        return cls(folder, files, [name for name in parsed if name not in files])

    @property
    def committed(self) -> SaveId | None:
        """The save that this folder stands for: the highest id that has a manifest."""
        return max((file.save for file in self.files.values() if file.kind == names.MANIFEST), default=None)

    @property
    def has_metadata(self) -> bool:
        return names.METADATA in self.others

    def ranks(self, save: SaveId, kind: str) -> set[int | None]:
        return {file.rank for file in self.files.values() if file.save == save and file.kind == kind}


def step_folders(run: Folder) -> dict[int, StepFolder]:
    steps = {names.parse_step(name): name for name in run.list()}
    return {step: StepFolder.list(run.child(name)) for step, name in steps.items() if step is not None}


def register(run: Folder) -> Folder:
    """Tells which folders saves have named, so that nothing else in the run's is ever searched or pruned."""
    return run.child(names.RUN_FOLDER).child(names.NAMED)


def named_folders(run: Folder) -> dict[str, set[SaveId]]:
    found: dict[str, set[SaveId]] = {}
    for save, name in filter(None, map(names.parse_entry, register(run).list())):
        found.setdefault(name, set()).add(save)
    return found


def save_folders(run: Folder) -> dict[str, StepFolder]:
    """The step folders, and the named ones that still hold a save that named them."""
    found = {names.step_folder(step): listing for step, listing in step_folders(run).items()}
    for name, saves in named_folders(run).items():
        listing = found.get(name) or StepFolder.list(run.child(name))
        held = {listing.committed} if listing.committed else {file.save for file in listing.files.values()}
        if not saves.isdisjoint(held):
            found[name] = listing
    return found


def newest_committed(run: Folder) -> SaveId:
    return max((step.committed for step in save_folders(run).values() if step.committed), default=NO_SAVE)


def read_manifest(folder: Folder, save: SaveId) -> Manifest:
    name = names.save_file(save, names.MANIFEST)
    found = Manifest.decode(folder.path(name), _read(folder, name, manifest.MAX_BYTES))
    if found.id != save:
        raise DamagedError(f"{folder.path(name)} is the manifest of another save, {found.id}")
    return found


def read_index(folder: Folder, run_id: str, save: SaveId, rank: int) -> Index:
    name = names.save_file(save, names.INDEX, rank)
    found = Index(folder.path(name), _read(folder, name, index.MAX_BYTES))
    if (found.seal.run_id, SaveId.of(found.seal), found.seal.rank) != (run_id, save, rank):
        raise DamagedError(f"{found.name} belongs to another run, save or rank")
    return found


def _read(folder: Folder, name: str, limit: int) -> bytes:
    try:
        return folder.read(name, limit)
    except OSError as error:
        raise DamagedError(f"Cannot read {folder.path(name)}: {error.strerror or error}") from error


def run_ids(run: Folder) -> list[str]:
    """Normally one; more only if several jobs made the folder in the same instant."""
    return sorted(_suffixes(run, r"id-([0-9a-f]{32})"))


def create_run_id(run: Folder) -> str:
    home = run.child(names.RUN_FOLDER)
    home.make()
    home.claim(f"id-{secrets.token_hex(16)}")
    return run_ids(run)[0]


def attempts(run: Folder) -> list[int]:
    return sorted(map(int, _suffixes(run, r"attempt-([0-9]{1,18})")))


def claim_attempt(run: Folder, above: int) -> int:
    """Durably takes a number higher than `above` and than any that the folder has seen."""
    earlier = attempts(run)
    stored = [file.save.attempt for step in save_folders(run).values() for file in step.files.values()]
    attempt = max([above, *earlier, *stored]) + 1
    home = run.child(names.RUN_FOLDER)
    while not home.claim(f"attempt-{attempt}"):
        attempt += 1
    for old in earlier[:-8]:  # a few stay, so that jobs starting together still collide on them
        home.remove(f"attempt-{old}")
    return attempt


def _suffixes(run: Folder, pattern: str) -> list[str]:
    matches = (re.fullmatch(pattern, name) for name in run.child(names.RUN_FOLDER).list())
    return [match[1] for match in matches if match]
