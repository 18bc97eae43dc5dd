"""The saves that a run has, in memory and on disk, newest first."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from flashckpt.session import foreign
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, read_manifest, save_folders
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SaveId, claims, find_conflict
from flashckpt_proto.storage import Folder

NOT_OURS = NO_SAVE  # so another tool's checkpoint is older than any save of ours
_METADATA_BYTES = 1 << 31
_LOOKED_AT = 100


class Candidate(NamedTuple):
    id: SaveId
    step: int
    world_size: int = 0
    complete: bool = True
    in_memory: bool = False  # some of it, on some node
    whole: bool = False  # all of it is in the job's memory
    folder: str | None = None  # its name in the run's folder once committed; empty for that folder itself
    run_id: str = ""
    problem: str = ""  # why what is on disk cannot be read
    named: str = ""  # the folder that it named, whether or not it is committed
    was_committed: bool = False  # as an agent remembers
    foreign: str = ""  # its format, if another tool wrote it; then `folder` may be a file

    @property
    def home(self) -> str:
        """The folder that it has, or would get."""
        return self.folder if self.folder is not None else self.named or names.step_folder(self.step)

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Candidate":
        return cls(SaveId(*fields[0]), *fields[1:])


class SlotReport(NamedTuple):
    """What a rank tells rank 0 of one slot in its node's memory. It travels as a JSON list."""

    attempt: int
    sequence: int
    step: int
    world_size: int
    rank: int
    claims: dict[str, str]
    run_id: str
    named: str
    complete: bool  # as far as that node knows
    committed: bool


def report(slots: Iterable[pb.OfferedSlot]) -> list[SlotReport]:
    def one(slot: pb.OfferedSlot) -> SlotReport:
        s = slot.seal
        sealed = s.step, s.world_size, s.rank, claims(s), s.run_id, s.folder
        return SlotReport(s.attempt, s.sequence, *sealed, slot.complete, slot.committed)

    return list(map(one, slots))


def in_memory(reports: Iterable[Iterable[Sequence[Any]]], run: Folder | None = None) -> list[Candidate]:
    """With `run`, a rank's index on disk also shows that it sealed: its node may be gone."""
    saves: dict[SaveId, list[SlotReport]] = {}
    for slot in map(SlotReport._make, chain.from_iterable(reports)):
        saves.setdefault(SaveId(slot.attempt, slot.sequence), []).append(slot)
    return [_held(save, slots, run) for save, slots in saves.items()]


def _held(save: SaveId, slots: list[SlotReport], run: Folder | None) -> Candidate:
    first, ranks = slots[0], {slot.rank for slot in slots}
    agreed = find_conflict(slot.claims for slot in slots) is None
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
    )
    if run and agreed and not candidate.complete:
        with suppress(OSError):  # listing the saves on disk says so
            written = StepFolder.list(run.child(candidate.home)).ranks(save, names.INDEX)
            return candidate._replace(complete=len({*ranks, *written}) == first.world_size)
    return candidate


def on_disk(run: Folder, folder: str | None = None) -> list[Candidate]:
    """The run's saves, or whatever save `folder` holds.

    Also those that have a problem, because a checkpoint that cannot be read is never a fresh start.
    """
    try:
        listed = {folder: StepFolder.list(run.child(folder))} if folder else save_folders(run)
        found = (examine(step, names.parse_step(name), name) for name, step in listed.items())
        return [unless_overwritten(c, listed[c.folder]) for c in found if c and c.folder]
    except OSError as error:
        raise DamagedError(f"Cannot list {run.location}: {error.strerror or error}") from error


def children_where(parent: Folder, wanted: Callable[[Folder], object]) -> list[str]:
    """For a hint, so it looks at only so many, and passes over what cannot be read."""
    found = []
    with suppress(OSError):
        for name in sorted(parent.list())[:_LOOKED_AT]:
            with suppress(OSError):
                if wanted(parent.child(name)):
                    found.append(name)
    return found


def strays(run: Folder) -> list[str]:
    """Folders that hold a checkpoint, whatever their names."""

    def holds_one(folder: Folder) -> object:
        step = StepFolder.list(folder)
        return step.committed or (not step.files and foreign.metadata_files(step.others))

    return children_where(run, holds_one)


def unless_overwritten(candidate: Candidate, step: StepFolder) -> Candidate:
    """PyTorch's own writer replaces `.metadata`, and leaves our files beside its own."""
    if candidate.foreign:
        return candidate
    if candidate.problem or not (step.has_metadata and any(n.endswith(names.DATA) for n in step.others)):
        return candidate
    if any(file.kind == names.PENDING for file in step.files.values()):
        return candidate
    checksum = xxh3_64_hexdigest(step.folder.read(names.METADATA, _METADATA_BYTES))
    if checksum == read_manifest(step.folder, candidate.id).metadata_checksum:
        return candidate
    problem = f"{step.folder.location} was overwritten by another program. Move it away"
    return Candidate(NOT_OURS, candidate.step, folder=candidate.folder, problem=problem)


def examine(step: StepFolder, number: int | None, name: str) -> Candidate | None:
    """None for a folder that was never finished, or is being pruned."""
    location, save = step.folder.location, step.committed
    if not step.files and foreign.metadata_files(step.others):
        number = foreign.step_in(location.rpartition("/")[2]) if number is None else number
        return Candidate(NOT_OURS, number, folder=name, foreign=foreign.DCP)
    if save is None:
        if not step.has_metadata or any(file.kind == names.PENDING for file in step.files.values()):
            return None
        save = max(file.save for file in step.files.values())
    try:
        manifest = read_manifest(step.folder, save)
    except DamagedError as error:
        if (again := StepFolder.list(step.folder)) != step:  # pruned or replaced this instant
            return examine(again, number, name)
        return Candidate(save, number or 0, folder=name, problem=str(error))
    if number not in (None, manifest.step):
        problem = (
            f"{location} holds step {manifest.step}. Name it step-{manifest.step}, or use flashckpt.load"
        )
        return Candidate(NOT_OURS, number or 0, folder=name, problem=problem)
    return Candidate(save, manifest.step, manifest.world_size, folder=name, run_id=manifest.run_id)


def combine(memory: list[Candidate], disk: list[Candidate]) -> list[Candidate]:
    held = {(candidate.id, candidate.step): candidate for candidate in memory}
    found = []
    for stored in disk:
        twin = held.get((stored.id, stored.step))
        if twin and (not twin.named or (twin.named, twin.run_id) == (stored.folder, stored.run_id)):
            del held[stored.id, stored.step]
            stored = stored._replace(in_memory=True, whole=twin.whole, world_size=twin.world_size)
        found.append(stored)
    # Who deletes or replaces a folder that they named wants neither that save back, nor the one before it.
    undone = max((c.id for c in held.values() if c.named and c.was_committed), default=NOT_OURS)
    found += [candidate for candidate in held.values() if candidate.complete and candidate.id > undone]
    return sorted(
        found, key=lambda candidate: (candidate.id, not candidate.problem, candidate.step), reverse=True
    )
