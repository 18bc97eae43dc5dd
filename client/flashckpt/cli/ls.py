"""`flashckpt ls`: the steps in a folder."""

from flashckpt.cli import output
from flashckpt.cli.entries import Entry, read_catalog
from flashckpt.cli.output import Exit
from flashckpt.session.catalog import strays
from flashckpt_proto.errors import some_of
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.sizes import show_size
from flashckpt_proto.storage import open_folder


def report(path: str, as_json: bool) -> Exit:
    catalog = read_catalog(path)
    newest = next((entry for entry in reversed(catalog.entries) if entry.manifest), None)
    others = sorted(set(strays(open_folder(path))) - set(map(catalog.name, catalog.entries)))
    if as_json:
        head = {"directory": catalog.location, "newest": newest and newest.step}
        output.show_json({**head, "steps": list(map(_document, catalog.entries)), "others": others})
    elif catalog.entries:
        rows = [_row(entry, catalog.name(entry), entry is newest) for entry in catalog.entries]
        output.show(*output.table([">STEP", "STATE", ">SIZE", ">RANKS", "SAVED", "FOLDER", "NOTE"], rows))
    else:
        output.show(output.line(f"{catalog.location} has no save on disk yet."))
    if others and not as_json:
        output.show(
            output.line(f"Checkpoints that are not this run's saves: {some_of(others)}. Give one as SOURCE.")
        )
    return Exit.FAILED if any(entry.state == "damaged" for entry in catalog.entries) else Exit.OK


def facts(manifest: Manifest | None) -> dict[str, object]:
    if manifest is None:
        return dict.fromkeys(("save", "world_size", "bytes", "time"))
    return {
        "save": str(manifest.id),
        "world_size": manifest.world_size,
        "bytes": manifest.nbytes,
        "time": manifest.time,
    }


def _document(entry: Entry) -> dict[str, object]:
    where = {"step": entry.step, "state": entry.state, "path": entry.folder.location}
    return {**where, **facts(entry.manifest), "note": entry.note}


def _row(entry: Entry, name: str, newest: bool) -> list[object]:
    manifest = entry.manifest
    if manifest is None:
        return [entry.step, entry.state, None, None, None, name, entry.note]
    size, saved = show_size(manifest.nbytes), output.local_time(manifest.time)
    return [entry.step, entry.state, size, manifest.world_size, saved, name, "newest" if newest else ""]
