"""Merges the saves in the job's memory with those on disk into the candidates of a restore, newest first.

`flashckpt_proto.catalog` lists and judges what is on disk. This module adds what only the ranks can know.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

from flashckpt.session import foreign
from flashckpt_proto import catalog
from flashckpt_proto.branches import Marks
from flashckpt_proto.catalog.marks import read as read_marks
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.findings import UNSCANNED, Finding, Health, merge
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, run_ids
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SaveId, compared_fields, find_conflict
from flashckpt_proto.storage import Folder

NOT_OURS = NO_SAVE  # the id of another tool's checkpoint, which is thus older than any save of ours
_MAX_CHILDREN_SEARCHED = 100


class Candidate(NamedTuple):
    """A save that a restore may choose. Rank 0 sends it to the other ranks as a JSON list."""

    id: SaveId
    step: int
    world_size: int = 0
    complete: bool = True
    in_memory: bool = False  # some of it is in some node's memory
    whole: bool = False  # all of it is in the job's memory
    folder: str | None = None  # its name in the run's folder once committed; empty for that folder itself
    run_id: str = ""
    problem: str = ""  # why what is on disk cannot be read
    named: str = ""  # the folder that it named, whether or not it is committed
    was_committed: bool = False  # as an agent remembers
    foreign: str = ""  # its format, if another tool wrote it; then `folder` may be a file
    is_copied_in: bool = False  # another run made it, so its id says nothing of its age here
    is_rolled_back: bool = False
    finding: Finding = UNSCANNED

    @property
    def home(self) -> str:
        """The name of the folder that it has, or would get."""
        if self.folder is not None:
            return self.folder
        return self.named or names.step_folder(self.step)

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Candidate":
        return cls._make([SaveId(*fields[0]), *fields[1:-1], Finding.from_json(fields[-1])])


class SlotReport(NamedTuple):
    """What a rank tells rank 0 of one slot in its node's memory. It travels as a JSON list."""

    attempt: int
    sequence: int
    step: int
    world_size: int
    rank: int
    compared_fields: dict[str, str]
    run_id: str
    named: str
    complete: bool  # as far as that node knows
    committed: bool
    finding: Finding = UNSCANNED


def report(slots: Iterable[pb.OfferedSlot]) -> list[SlotReport]:
    """Returns this node's report on the slots that its agent offers."""
    return [
        SlotReport(
            attempt=slot.seal.attempt,
            sequence=slot.seal.sequence,
            step=slot.seal.step,
            world_size=slot.seal.world_size,
            rank=slot.seal.rank,
            compared_fields=compared_fields(slot.seal),
            run_id=slot.seal.run_id,
            named=slot.seal.folder,
            complete=slot.complete,
            committed=slot.committed,
            finding=Finding.of(slot.finding),
        )
        for slot in slots
    ]


def in_memory(reports: Iterable[Iterable[Sequence[Any]]], run: Folder | None = None) -> list[Candidate]:
    """Returns the saves that have a slot in any of the nodes' reports, complete or not.

    With `run`, a rank's index on disk also proves that the rank sealed the save, since its node may be gone.
    """
    saves: dict[SaveId, list[SlotReport]] = {}
    for slot in map(SlotReport._make, chain.from_iterable(reports)):
        saves.setdefault(SaveId(slot.attempt, slot.sequence), []).append(slot)
    return [_from_slots(save, slots, run) for save, slots in saves.items()]


def on_disk(run: Folder, folder: str | None = None) -> list[Candidate]:
    """Returns the run's saves on disk, or whatever save `folder` holds.

    Those with a problem are included, because a checkpoint that cannot be read must never mean a fresh start.
    """
    with _listing(run):
        if folder:
            return _from_stored([catalog.examine(StepFolder.list(run.child(folder)), folder)])
        return _of_run(catalog.list_run(run).saves(), run_ids(run))


def newest_on_disk(run: Folder) -> tuple[list[Candidate], list[catalog.LostSave]]:
    """Returns as much of `on_disk` as a restore needs if its first choice is sound, and the lost saves."""
    with _listing(run):
        newest = catalog.NewestSaves(run)
        lost = [*newest.half_copied(), *(newest.renamed() if newest.manifest else ())]
        return _of_run(newest.saves, newest.own_ids), lost


def marks_of(run: Folder) -> Marks:
    with _listing(run):
        return read_marks(run)


def in_save_folder(listing: StepFolder) -> list[Candidate]:
    """Returns the save, if there is one, of a folder that is read by itself and not as a part of a run."""
    return _from_stored([catalog.examine(listing)])


def combine(memory: list[Candidate], disk: list[Candidate]) -> list[Candidate]:
    """Returns the complete saves of both tiers, newest first. A save that is in both appears once."""
    only_in_memory = {(candidate.id, candidate.step): candidate for candidate in memory}
    found = []
    for stored in disk:
        held = only_in_memory.get((stored.id, stored.step))
        is_same_folder = held and (
            not held.named or (held.named, held.run_id) == (stored.folder, stored.run_id)
        )
        if held and is_same_folder and not stored.is_copied_in:
            del only_in_memory[stored.id, stored.step]
            stored = stored._replace(in_memory=True, whole=held.whole, world_size=held.world_size)
        found.append(stored)
    # A user who deletes or replaces a folder that they named wants neither that save back, nor an older one.
    deleted = (held.id for held in only_in_memory.values() if held.named and held.was_committed)
    newest_deleted = max(deleted, default=NO_SAVE)
    found += [held for held in only_in_memory.values() if held.complete and held.id > newest_deleted]
    return sorted(found, key=_age, reverse=True)


def marked(saves: list[Candidate], marks: Marks) -> list[Candidate]:
    """Leaves out the saves that the user has removed, and flags those that a rollback has abandoned."""

    def flagged(save: Candidate) -> Candidate:
        if save.id == marks.rollback_target and save.finding.health:  # the user wants it all the same
            return save._replace(finding=save.finding._replace(health=Health.SUSPECT))
        return save._replace(is_rolled_back=marks.is_rolled_back(save.id))

    return [
        save if save.is_copied_in else flagged(save)
        for save in saves
        if save.is_copied_in or not marks.is_removed(save.id, save.step)
    ]


def _age(save: Candidate) -> tuple[bool, SaveId, bool, int]:
    """Orders saves from the oldest.

    The run's own come after those of other runs, and those after other tools'.
    """
    return save.id != NOT_OURS and not save.is_copied_in, save.id, not save.problem, save.step


def children_where(parent: Folder, wanted: Callable[[Folder], object]) -> list[str]:
    """Returns the names of the folders in `parent` that are `wanted`.

    This is only for a hint in a message, so it looks at the first hundred, and skips what it cannot read.
    """

    def name_if_wanted(name: str) -> str | None:
        with suppress(OSError, DamagedError):
            return name if wanted(parent.child(name)) else None
        return None

    with suppress(OSError):
        searched = sorted(parent.list())[:_MAX_CHILDREN_SEARCHED]
        return list(filter(None, in_parallel(name_if_wanted, searched, catalog.REQUESTS_AT_ONCE)))
    return []


def strays(run: Folder) -> list[str]:
    """Returns the folders in `run` that hold a checkpoint, whether or not they are saves of the run."""

    def holds_checkpoint(folder: Folder) -> bool:
        listing = StepFolder.list(folder)
        if listing.files:  # flashckpt's own
            return bool(listing.committed)
        return bool(names.dcp_metadata_files(listing.others))

    return children_where(run, holds_checkpoint)


def inner_runs(run: Folder) -> list[str]:
    """Returns the folders in `run` that are runs of their own, and have a save on disk."""
    return children_where(run, lambda folder: run_ids(folder) and newest_on_disk(folder)[0])


@contextmanager
def _listing(run: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DamagedError(f"Cannot list {run.location}: {error.strerror or error}") from error


def _of_run(saves: list[catalog.StoredSave], own_ids: list[str]) -> list[Candidate]:
    copied_in = {save.name for save in saves if save.manifest and not save.is_own(own_ids)}
    return [save._replace(is_copied_in=save.folder in copied_in) for save in _from_stored(saves)]


def _from_slots(save: SaveId, slots: list[SlotReport], run: Folder | None) -> Candidate:
    """Returns the candidate for a save in memory.

    It is complete if each rank's part is in a slot or on disk.
    """
    first, ranks = slots[0], {slot.rank for slot in slots}
    agreed = find_conflict(slot.compared_fields for slot in slots) is None
    whole = agreed and len(ranks) == first.world_size
    candidate = Candidate(
        save,
        first.step,
        first.world_size,
        complete=whole or any(slot.complete for slot in slots),
        in_memory=True,
        whole=whole,
        run_id=first.run_id,
        named=first.named,
        was_committed=any(slot.committed for slot in slots),
        finding=merge(Finding.from_json(slot.finding) for slot in slots),
    )
    if run and agreed and not candidate.complete:
        with suppress(OSError):  # `on_disk` reports a folder that cannot be listed
            written = StepFolder.list(run.child(candidate.home)).ranks(save, names.INDEX)
            return candidate._replace(complete=len({*ranks, *written}) == first.world_size)
    return candidate


def _from_stored(saves: list[catalog.StoredSave]) -> list[Candidate]:
    found = []
    for stored in saves:
        candidate = Candidate(stored.id, stored.step or 0, folder=stored.name, problem=stored.problem)
        if manifest := stored.manifest:
            found.append(
                candidate._replace(
                    world_size=manifest.world_size, run_id=manifest.run_id, finding=manifest.finding
                )
            )
        elif stored.state is catalog.State.FOREIGN:
            found.append(candidate._replace(foreign=foreign.DCP))
        elif stored.problem:
            found.append(candidate)
    return found
