"""What a run folder or one step folder holds, as far as its listings and manifests tell."""

import os
from dataclasses import dataclass

from flashckpt.session.catalog import NOT_OURS, children_where, examine, unless_overwritten
from flashckpt_proto.errors import AbsentError, CheckpointError, DamagedError, UsageError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, read_manifest, run_ids, save_folders
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder, open_folder


@dataclass(frozen=True)
class Entry:
    """One step folder. Its state is committed, rescued, damaged, incomplete or foreign."""

    step: int | None
    listing: StepFolder
    state: str
    save: SaveId = NOT_OURS
    manifest: Manifest | None = None
    note: str = ""

    @property
    def folder(self) -> Folder:
        return self.listing.folder

    @property
    def is_save(self) -> bool:
        """A save was committed here, whether or not it can still be read."""
        return self.state in ("committed", "rescued", "damaged")

    @property
    def order(self) -> tuple[bool, SaveId, int]:
        return self.is_save, self.save, self.step or 0


@dataclass(frozen=True)
class Catalog:
    location: str
    entries: list[Entry]  # the saves come last, from the oldest to the newest

    def name(self, entry: Entry) -> str:
        location = entry.folder.location
        return location[len(self.location) :].lstrip("/") or os.path.basename(location)

    def saves(self, step: int | None = None) -> list[Entry]:
        """All saves, or that of one step. Never none."""
        saves = [entry for entry in self.entries if entry.is_save]
        if chosen := [entry for entry in saves if step in (None, entry.step)]:
            return chosen
        message = f"{self.location} has no committed save" + ("." if step is None else f" of step {step}.")
        passed = [entry for entry in self.entries if step in (None, entry.step)]
        if passed:
            message += f" {self.name(passed[-1])} is {passed[-1].state}: {passed[-1].note}."
        if saves:
            shown = ", ".join(str(entry.step) for entry in saves[-10:])
            message += f" It has {'..., ' if len(saves) > 10 else ''}{shown}."
        if not passed:
            message += " `flashckpt status` shows the saves that are only in memory."
        raise AbsentError(message)

    def choose(self, step: int | None) -> tuple[Folder, Manifest]:
        """The save of this step, or else the newest."""
        *others, entry = self.saves(step)
        if others and step is not None:
            folders = ", ".join(self.name(each) for each in [*others, entry])
            raise UsageError(
                f"Step {step} is in several folders of {self.location}: {folders}. Name one of them."
            )
        if entry.manifest is None:
            raise DamagedError(f"{entry.note}. `flashckpt ls` shows the other steps, and --step picks one.")
        return entry.folder, entry.manifest


def read_catalog(path: str) -> Catalog:
    folder = open_folder(path)
    own = StepFolder.list(folder)
    if own.files or own.has_metadata:
        return Catalog(folder.location, [_entry(own, None)])
    entries = [_entry(listing, names.parse_step(name)) for name, listing in save_folders(folder).items()]
    if not entries and not run_ids(folder):
        raise _nothing_in(folder, own.others)
    return Catalog(folder.location, sorted(entries, key=lambda entry: entry.order))


def _entry(listing: StepFolder, step: int | None) -> Entry:
    """`step` is what the name says inside a run. A folder that the user names may have any name."""
    named = names.parse_step(os.path.basename(listing.folder.location))
    candidate = examine(listing, step, "")  # so that these commands and a restore judge alike
    if candidate is None:
        if listing.others and not listing.files:
            return Entry(
                named, listing, "foreign", note=f"{listing.folder.location} was not written by flashckpt"
            )
        return Entry(
            named, listing, "incomplete", note="being written or pruned, or left by a save that failed"
        )
    candidate = unless_overwritten(candidate, listing)
    if candidate.foreign:
        note = f"{listing.folder.location} was not written by flashckpt. A restore or flashckpt.load reads it"
        return Entry(named, listing, "foreign", note=note)
    if candidate.problem:
        state = "foreign" if candidate.id == NOT_OURS else "damaged"
        return Entry(named, listing, state, candidate.id, note=candidate.problem.rstrip("."))
    try:
        manifest = read_manifest(listing.folder, candidate.id)
    except DamagedError:  # pruned or replaced this instant
        return _entry(StepFolder.list(listing.folder), step)
    return Entry(
        manifest.step, listing, "rescued" if manifest.rescued else "committed", manifest.id, manifest
    )


def _nothing_in(folder: Folder, children: list[str]) -> CheckpointError:
    if os.path.isfile(folder.location):
        return UsageError(f"{folder.location} is a file. Name a run folder or a step folder.")
    if not children:
        stray = " Its name ends with white space." if folder.location[-1].isspace() else ""
        return AbsentError(f"{folder.location} is empty or does not exist.{stray}")
    runs = children_where(folder, run_ids)
    advice = f" These folders in it are runs: {', '.join(runs[:10])}." if runs else ""
    return AbsentError(f"{folder.location} is neither a run folder nor a step folder.{advice}")
