"""Lists the saves among which a restore chooses: those in the job's memory, and those on disk."""

from functools import partial
from typing import Any, NamedTuple

from flashckpt.session import restorable
from flashckpt.session.restorable import Candidate
from flashckpt_proto.branches import NO_MARKS
from flashckpt_proto.catalog import LostSave
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder


class SaveList(NamedTuple):
    """What rank 0 has found. It travels to the other ranks as JSON."""

    candidates: list[Candidate]  # newest first
    lost: list[LostSave]
    newest: SaveId  # of the run's own saves, even if the user has removed it

    @classmethod
    def from_json(cls, fields: Any) -> "SaveList":
        candidates, lost, newest = fields
        lost = [LostSave(SaveId(*save), *rest) for save, *rest in lost]
        return cls(list(map(Candidate.from_json, candidates)), lost, SaveId(*newest))


def list_saves(
    run: Folder, reports: list[Any], folder: str | None, fixed: list[Candidate] | None, *, only_newest: bool
) -> SaveList:
    """Merges the nodes' reports with the disk. `fixed` saves stand in for a run's, and `folder` picks one.

    With `only_newest`, the list is reliable only down to its first sound save on disk.
    """
    marks, gather = (
        restorable.marks_of(run) if fixed is None else NO_MARKS,
        partial(_gather, run, reports, folder, fixed),
    )
    found, lost = gather(only_newest)
    is_first_choice = restorable.marked(found, marks) == found and not (found and found[0].finding.health)
    if only_newest and not is_first_choice:
        found = gather(False)[0]
    newest = max((save.id for save in found if not save.is_copied_in), default=NO_SAVE)
    return SaveList(restorable.marked(found, marks), lost, newest)


def _gather(
    run: Folder, reports: list[Any], folder: str | None, fixed: list[Candidate] | None, only_newest: bool
) -> tuple[list[Candidate], list[LostSave]]:
    in_memory = restorable.in_memory(reports, run)
    if folder:
        in_memory = [candidate for candidate in in_memory if candidate.home == folder]
        return restorable.combine(in_memory, restorable.on_disk(run, folder))[:1], []
    on_disk, lost = fixed, list[LostSave]()
    if on_disk is None:
        on_disk, lost = restorable.newest_on_disk(run) if only_newest else (restorable.on_disk(run), [])
    return restorable.combine(in_memory, on_disk), lost
