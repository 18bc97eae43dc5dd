"""`flashckpt verify`: reads every byte of a save and holds it against its checksum."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from flashckpt.cli import output
from flashckpt.cli.listing import ListedFolder, read_catalog
from flashckpt.cli.output import Exit, counted
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import data_file, names, tree
from flashckpt_proto.formats.folder import StepFolder, read_index
from flashckpt_proto.formats.index import TENSOR, Index, Table, check_against
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.formats.schema import Schema
from flashckpt_proto.sizes import show_size
from flashckpt_proto.storage import Folder, Source

_READERS = 4
_READ_BYTES = 8 << 20
_MAX_METADATA_BYTES = 8 << 30


class Problem(NamedTuple):
    """One damaged file."""

    file: str
    message: str


@dataclass(frozen=True)
class Verdict:
    """What was found in one save."""

    entry: ListedFolder
    state: str  # ok, damaged, or why the folder was passed over
    problems: list[Problem]
    note: str = ""


def report(path: str, step: int | None, newest: bool, as_json: bool) -> Exit:
    catalog = read_catalog(path)
    saves = catalog.saves(step)[-1 if newest else 0 :]
    passed = [] if newest or step is not None else [entry for entry in catalog.folders if not entry.is_save]
    verdicts = [Verdict(entry, entry.state, [], entry.note) for entry in passed]
    total = sum(entry.manifest.nbytes for entry in saves if entry.manifest)
    with output.progress("Verifying", total) as advance, ThreadPoolExecutor(_READERS) as pool:
        verdicts += [_verify_save(entry, pool, advance) for entry in saves]
    states = {verdict.state for verdict in verdicts}
    code = Exit.FAILED if "damaged" in states else Exit.OK if "ok" in states else Exit.ABSENT
    if as_json:
        steps = [_document(verdict) for verdict in verdicts]
        output.show_json({"directory": catalog.location, "ok": code == Exit.OK, "steps": steps})
    else:
        rows = [_row(each, catalog.name(each.entry)) for each in verdicts]
        output.show(*output.table([">STEP", "STATE", ">SIZE", "FOLDER", "NOTE"], rows))
        output.show(*(output.line(problem.message, "red") for each in verdicts for problem in each.problems))
    return code


def _verify_save(entry: ListedFolder, pool: Executor, advance: Callable[[int], None]) -> Verdict:
    folder, manifest, save = entry.folder, entry.manifest, entry.save
    if manifest is None:
        return Verdict(
            entry, "damaged", [Problem(folder.path(names.save_file(save, names.MANIFEST)), entry.note)]
        )
    problems = list(_check_ranks(folder, manifest, pool, advance))
    metadata = _check_metadata(folder, manifest)
    # A running job may prune or replace the save meanwhile. Either begins with the manifests.
    now = StepFolder.list(folder)
    if (problems or metadata) and now.committed != save:
        return Verdict(entry, "gone", [], "pruned or replaced while it was being read")
    announced = any(file.save > save and file.kind == names.PENDING for file in now.files.values())
    if metadata and announced and not problems:
        return Verdict(entry, "ok", [], f"{names.METADATA} is that of a later save, not yet committed")
    return Verdict(entry, "damaged" if problems or metadata else "ok", problems + metadata)


def _check_metadata(folder: Folder, manifest: Manifest) -> list[Problem]:
    file = folder.path(names.METADATA)
    try:
        if (
            xxhash.xxh3_64_hexdigest(folder.read(names.METADATA, _MAX_METADATA_BYTES))
            == manifest.metadata_checksum
        ):
            return []
        message = f"{file} is damaged: it fails its checksum"
    except OSError as error:
        message = f"Cannot read {file}: {error.strerror or error}"
    return [Problem(file, f"{message}. Only torch.distributed.checkpoint needs this file.")]


def _check_ranks(
    folder: Folder, manifest: Manifest, pool: Executor, advance: Callable[[int], None]
) -> Iterator[Problem]:
    """Checks every rank's files, with one index in memory at a time. It goes on after a problem."""
    schemas: dict[int, Schema] = {}
    for rank in range(manifest.world_size):
        name = names.save_file(manifest.id, names.INDEX, rank)
        try:
            index = read_index(folder, manifest.run_id, manifest.id, rank)
            if (index.seal.step, index.seal.world_size) != (manifest.step, manifest.world_size):
                raise DamagedError(f"{index.name} has another step or world size than the manifest")
            schema = schemas[index.schema_digest] = schemas.get(index.schema_digest) or index.parse_schema()
            check_against(schema, [index])
            batches = _batches(index)
            name = names.save_file(manifest.id, names.DATA, rank)
            _check_data(data_file.open_data_file(folder, index.seal), index, schema, batches, pool, advance)
        except DamagedError as error:
            if (frozen := names.save_file(manifest.id, names.FROZEN, rank)) in str(error):
                name = frozen
            yield Problem(folder.path(name), str(error))
        except OSError as error:
            yield Problem(folder.path(name), f"Cannot read {folder.path(name)}: {error.strerror or error}")


def _batches(index: Index) -> list[Table]:
    """Returns the numbers of the spans that are in the data file, grouped into reads."""
    starts, ends, _ = index.spans
    durable = np.flatnonzero((starts >= 0) & (ends > starts))
    cuts = np.flatnonzero(np.diff(starts[durable] // _READ_BYTES)) + 1
    return np.split(durable, cuts) if len(durable) else []


def _check_data(
    source: Source,
    index: Index,
    schema: Schema,
    batches: list[Table],
    pool: Executor,
    advance: Callable[[int], None],
) -> None:
    """Reads one data file, and names the tensors whose checksums fail."""

    def failing(batch: Table) -> list[int]:
        starts, ends = index.spans.starts[batch], index.spans.ends[batch]
        data = np.empty(ends[-1] - starts[0], np.uint8).data
        source.read_into(int(starts[0]), [data])
        extents = zip((starts - starts[0]).tolist(), (ends - starts[0]).tolist())
        found = np.array([xxhash.xxh3_64_intdigest(data[start:end]) for start, end in extents], np.uint64)
        advance(len(data))
        return list(batch[found != index.checksums[batch]])

    if bad := [span for spans in pool.map(failing, batches) for span in spans]:
        name, position = data_file.locate(source, int(index.spans.starts[bad[0]]))
        raise DamagedError(
            f"{name} is damaged: {counted(len(bad), 'block')} with a wrong checksum, "
            f"the first at byte {position}, in {_owner(index, schema, bad[0])}"
        )


def _owner(index: Index, schema: Schema, span: int) -> str:
    """Returns the key that a span belongs to."""
    piece = int(np.searchsorted(index.spans.first, span, "right")) - 1
    if piece == len(index.pieces):
        return "the plain values"
    paths = (path for path, number in tree.leaves(schema.root) if number == index.pieces[piece, TENSOR])
    return ("the frame before " if span == index.spans.first[piece] else "") + tree.dotted(next(paths, ()))


def _document(verdict: Verdict) -> dict[str, object]:
    return {
        "step": verdict.entry.step,
        "path": verdict.entry.folder.location,
        "state": verdict.state,
        "note": verdict.note,
        "problems": [problem._asdict() for problem in verdict.problems],
    }


def _row(verdict: Verdict, name: str) -> list[object]:
    manifest = verdict.entry.manifest
    note = counted(len(verdict.problems), "file") if verdict.problems else verdict.note
    return [verdict.entry.step, verdict.state, manifest and show_size(manifest.nbytes), name, note]
