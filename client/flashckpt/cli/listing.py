"""Turns the catalog of a run's folder, or of one save's, into what the commands show and choose from."""

import os
from dataclasses import dataclass, replace

from flashckpt.cli import output
from flashckpt.session.restorable import children_where
from flashckpt_proto import catalog
from flashckpt_proto.branches import Marks, abandoned
from flashckpt_proto.catalog.marks import read as read_marks
from flashckpt_proto.errors import AbsentError, CheckpointError, DamagedError, UsageError
from flashckpt_proto.findings import Health
from flashckpt_proto.formats.folder import StepFolder, run_ids
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder, open_folder

_MAX_SHOWN = 10


@dataclass(frozen=True)
class ListedFolder:
    """One save's folder, as a row of `flashckpt ls`."""

    folder: Folder
    step: int | None
    state: str  # committed, rescued, damaged, incomplete or foreign
    save: SaveId
    manifest: Manifest | None
    note: str
    marks: tuple[str, ...] = ()  # of: pinned, abandoned, removed, poisoned and suspect

    @property
    def is_passed_over(self) -> bool:
        """Whether a restore would take it only if there is no other, or not at all."""
        return not {"abandoned", "removed", "poisoned"}.isdisjoint(self.marks)

    @property
    def is_save(self) -> bool:
        """Whether a save was committed here, even if it can no longer be read."""
        return self.state in ("committed", "rescued", "damaged")


@dataclass(frozen=True)
class Listing:
    """The save folders at the path that the user gave."""

    location: str
    folders: list[ListedFolder]  # The saves come last, from the oldest to the newest.

    def name(self, listed: ListedFolder) -> str:
        """Returns a folder's path below the user's, or its own name if it is the user's."""
        location = listed.folder.location
        return location[len(self.location) :].lstrip("/") or os.path.basename(location)

    def saves(self, step: int | None = None) -> list[ListedFolder]:
        """Returns all saves, or those of one step. If there is none, the error says what there is."""
        saves = [listed for listed in self.folders if listed.is_save]
        if chosen := [listed for listed in saves if step in (None, listed.step)]:
            return chosen
        message = f"{self.location} has no committed save" + ("." if step is None else f" of step {step}.")
        unusable = [listed for listed in self.folders if step in (None, listed.step)]
        if unusable:
            message += f" {self.name(unusable[-1])} is {unusable[-1].state}: {unusable[-1].note}."
        if saves:
            shown = ", ".join(str(listed.step) for listed in saves[-_MAX_SHOWN:])
            message += f" It has {'..., ' if len(saves) > _MAX_SHOWN else ''}{shown}."
        if not unusable:
            message += " `flashckpt status` shows the saves that are only in memory."
        raise AbsentError(message)

    def choose(self, step: int | None) -> tuple[Folder, Manifest]:
        """Returns the save of this step, or the newest if `step` is None."""
        saves = self.saves(step)
        *others, newest = [
            listed for listed in saves if step is not None or not listed.is_passed_over
        ] or saves
        if newest is not saves[-1]:
            marks = " and ".join(saves[-1].marks)
            output.complain(f"Passing over step {saves[-1].step}, which is {marks}. --step picks it.")
        if others and step is not None:
            folders = ", ".join(map(self.name, [*others, newest]))
            raise UsageError(
                f"Step {step} is in several folders of {self.location}: {folders}. Name one of them."
            )
        if newest.manifest is None:
            raise DamagedError(f"{newest.note}. `flashckpt ls` shows the other steps, and --step picks one.")
        return newest.folder, newest.manifest


def read_catalog(path: str) -> Listing:
    """Lists a run's folder or one save's folder. Any other path raises an error that says what it is."""
    folder = open_folder(path)
    contents = StepFolder.list(folder)
    if contents.files or contents.has_metadata:
        return Listing(folder.location, [_describe(catalog.examine(contents))])
    folders = [_describe(stored) for stored in catalog.list_run(folder).saves()]
    if not folders and not run_ids(folder):
        raise _no_checkpoint_error(folder, contents.others)
    folders.sort(key=lambda listed: (listed.is_save, listed.save, listed.step or 0))
    return Listing(folder.location, _with_marks(folders, read_marks(folder)))


def _with_marks(folders: list[ListedFolder], marks: Marks) -> list[ListedFolder]:
    present = [(each.save, each.step or 0) for each in reversed(folders) if each.manifest]
    left_behind = abandoned([save for save in present if not marks.is_removed(*save)], marks)

    def marked(listed: ListedFolder) -> ListedFolder:
        if listed.manifest is None:
            return listed
        health = listed.manifest.finding.health
        facts = {
            "pinned": listed.step in marks.pinned,
            "abandoned": listed.save in left_behind,
            "removed": marks.is_removed(listed.save, listed.manifest.step),
            "poisoned": health == Health.POISONED,
            "suspect": health == Health.SUSPECT,
        }
        return replace(listed, marks=tuple(name for name, holds in facts.items() if holds))

    return list(map(marked, folders))


def _describe(stored: catalog.StoredSave) -> ListedFolder:
    """Puts the catalog's verdict into the words that the commands show."""
    listing = stored.listing
    not_ours = f"{listing.folder.location} was not written by flashckpt"
    if stored.manifest:
        state, note = "rescued" if stored.manifest.rescued else "committed", ""
    elif stored.problem:
        state = "damaged" if stored.state is catalog.State.DAMAGED else "foreign"
        note = stored.problem.rstrip(".")
    elif stored.state is catalog.State.FOREIGN:
        state, note = "foreign", f"{not_ours}. A restore or flashckpt.load reads it"
    elif listing.others and not listing.files:
        state, note = "foreign", not_ours
    else:
        state, note = "incomplete", "being written or pruned, or left by a save that failed"
    return ListedFolder(listing.folder, stored.step, state, stored.id, stored.manifest, note)


def _no_checkpoint_error(folder: Folder, children: list[str]) -> CheckpointError:
    if os.path.isfile(folder.location):
        return UsageError(f"{folder.location} is a file. Name a run folder or a step folder.")
    if not children:
        hint = " Its name ends with white space." if folder.location[-1].isspace() else ""
        return AbsentError(f"{folder.location} is empty or does not exist.{hint}")
    runs = children_where(folder, run_ids)
    hint = f" These folders in it are runs: {', '.join(runs[:_MAX_SHOWN])}." if runs else ""
    return AbsentError(f"{folder.location} is neither a run folder nor a step folder.{hint}")
