"""The saves that a run has, in memory and on disk, newest first."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import StepFolder, read_manifest, step_folders
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId, claims, judge
from flashckpt_proto.storage import Folder

NOT_OURS = SaveId(0, 0)


class Candidate(NamedTuple):
    id: SaveId
    step: int
    world_size: int = 0
    complete: bool = True
    in_memory: bool = False  # some of it, on some node
    whole: bool = False  # all of it is in the job's memory
    folder: str | None = (
        None  # its name in the run's folder, if it is committed; empty for that folder itself
    )
    run_id: str = ""
    problem: str = ""  # why what is on disk cannot be read

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Candidate":
        return cls(SaveId(*fields[0]), *fields[1:])


def report(slots: Iterable[pb.OfferedSlot]) -> list[list[Any]]:
    """What a rank tells rank 0 of its node's memory."""
    return [
        [*SaveId.of(s.seal), s.seal.step, s.seal.world_size, s.seal.rank, s.complete, claims(s.seal)]
        for s in slots
    ]


def in_memory(reports: Iterable[list[list[Any]]]) -> list[Candidate]:
    saves: dict[SaveId, list[list[Any]]] = {}
    for slots in reports:
        for attempt, sequence, *slot in slots:
            saves.setdefault(SaveId(attempt, sequence), []).append(slot)
    found = []
    for save, held in saves.items():
        steps, world_sizes, ranks, known_complete, statements = zip(*held)
        whole = len(set(ranks)) == world_sizes[0] and judge(statements) is None
        found.append(Candidate(save, steps[0], world_sizes[0], whole or any(known_complete), True, whole))
    return found


def on_disk(run: Folder) -> list[Candidate]:
    """Also those that have a problem, because a checkpoint that cannot be read is never a fresh start."""
    try:
        listed = step_folders(run)
    except OSError as error:
        raise DamagedError(f"Cannot list {run.location}: {error.strerror or error}") from error
    found = (examine(step, number, names.step_folder(number)) for number, step in listed.items())
    return [candidate for candidate in found if candidate]


def examine(step: StepFolder, number: int | None, name: str) -> Candidate | None:
    """None for a folder that was never finished, or is being pruned."""
    location, save = step.folder.location, step.committed
    if save is None:
        if not step.has_metadata or any(file.kind == names.PENDING for file in step.files.values()):
            return None
        if not step.files:
            problem = f"{location} was not written by flashckpt. Read it with flashckpt.load"
            return Candidate(NOT_OURS, number or 0, folder=name, problem=problem)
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
        if twin := held.pop((stored.id, stored.step), None):
            stored = stored._replace(in_memory=True, whole=twin.whole, world_size=twin.world_size)
        found.append(stored)
    found += [candidate for candidate in held.values() if candidate.complete]
    return sorted(
        found, key=lambda candidate: (candidate.id, not candidate.problem, candidate.step), reverse=True
    )
