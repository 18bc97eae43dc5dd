"""Finds a run's newest saves without reading its whole history, and the signs of newer ones that are lost.

A save is recorded in `_flashckpt/folders/` before its manifest appears. So a folder holds nothing newer than
its highest record, and only the folders without any must all be listed.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from flashckpt_proto.catalog.listing import (
    REQUESTS_AT_ONCE,
    RunFolders,
    State,
    StoredSave,
)
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import (
    StepFolder,
    attempts,
    is_of_another_run,
    owners,
    read_manifest,
    run_ids,
)
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder

_OTHER_NAMES_SEARCHED = 100


class LostSave(NamedTuple):
    """A save that a restore cannot use, and that the user may think of as the newest."""

    id: SaveId
    step: int
    reason: str
    is_foreign: bool = False  # another run made it, so only its step tells how new it is


class NewestSaves:
    """`saves` has the run's newest sound save, whatever may be newer, and perhaps some older ones."""

    def __init__(self, run: Folder) -> None:
        self._run, self._folders, self.own_ids = run, RunFolders.of(run), run_ids(run)
        self.saves: list[StoredSave] = []
        recorded = self._folders.newest_records
        self._read(self._folders.names.difference(recorded))
        left, batch = sorted(self._folders.names.intersection(recorded), key=recorded.__getitem__), 1
        while left and recorded[left[-1]] >= self._newest_id():
            self._read(set(left[-batch:]))
            left, batch = left[:-batch], 4 * batch

    @property
    def manifest(self) -> Manifest | None:
        """That of the newest sound save which this run has made."""
        own = (save.manifest for save in self.saves if save.manifest and save.is_own(self.own_ids))
        return max(own, key=lambda manifest: manifest.id, default=None)

    def half_copied(self) -> Iterator[LostSave]:
        """Yields the folders that lack their manifest, although no crash of this run explains that."""
        incomplete = [s for s in self.saves if s.state is State.INCOMPLETE and not s.listing.has_pending]
        claimed = {*attempts(self._run), *owners(self._run)} if incomplete else set()
        for save in incomplete:
            location, newest = save.listing.folder.location, max(save.listing.save_ids, default=NO_SAVE)
            recorded = self._folders.newest_records.get(save.name, NO_SAVE)
            reason = f"{location}, which has no manifest and seems to be half copied"
            if recorded > NO_SAVE and recorded >= newest and names.parse_step(save.name) is not None:
                yield LostSave(recorded, save.step or 0, reason)
            elif save.listing.files and (
                newest.attempt not in claimed or is_of_another_run(save.listing, self.own_ids)
            ):
                yield LostSave(newest, save.step or 0, reason, is_foreign=True)

    def renamed(self) -> list[LostSave]:
        """Returns this run's saves that are newer than `manifest`, in folders whose names hide them."""
        newest = self._newest_id()

        def look(name: str) -> LostSave | None:
            with suppress(OSError, DamagedError):
                listing = StepFolder.list(self._run.child(name))
                if (save := listing.committed) and save > newest:
                    manifest = read_manifest(listing.folder, save)
                    advice = f"To restore that, pass folder={name!r}"
                    reason = f"step {manifest.step}, which was renamed to {name}. {advice}"
                    return LostSave(save, manifest.step, reason) if manifest.run_id in self.own_ids else None
            return None

        others = sorted(self._folders.others, key=lambda name: ("step" not in name, name))
        return list(filter(None, in_parallel(look, others[:_OTHER_NAMES_SEARCHED], REQUESTS_AT_ONCE)))

    def _newest_id(self) -> SaveId:
        return manifest.id if (manifest := self.manifest) else NO_SAVE

    def _read(self, chosen: set[str]) -> None:
        self.saves += self._folders.list(chosen).saves()


def newest_manifest(run: Folder) -> Manifest | None:
    """Returns the manifest of the run's newest committed save."""
    newest = NewestSaves(run)
    return newest.manifest or max(
        (save.manifest for save in newest.saves if save.manifest), key=lambda found: found.id, default=None
    )


def newest_committed(run: Folder) -> SaveId:
    """Returns the highest id that has a manifest, readable or not, or NO_SAVE. Other runs' do not count."""
    newest = NewestSaves(run)
    own = (save for save in newest.saves if not save.manifest or save.is_own(newest.own_ids))
    return max((save.listing.committed or NO_SAVE for save in own), default=NO_SAVE)
