"""`flashckpt ls` shows the saves in a folder, and the other checkpoints that lie there."""

import math

from flashckpt.cli import output
from flashckpt.cli.listing import ListedFolder, read_catalog
from flashckpt.cli.output import Exit
from flashckpt.session.restorable import strays
from flashckpt_proto.errors import some_of
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.sizes import show_size
from flashckpt_proto.storage import open_folder


def report(path: str, as_json: bool) -> Exit:
    """Prints the listing. The exit status says whether any save's manifest is damaged."""
    listing = read_catalog(path)
    sound = [listed for listed in reversed(listing.folders) if listed.manifest]
    newest = min(sound, key=lambda listed: listed.is_passed_over, default=None)
    others = sorted(set(strays(open_folder(path))) - set(map(listing.name, listing.folders)))
    if as_json:
        head = {"directory": listing.location, "newest": newest and newest.step}
        output.show_json({**head, "steps": list(map(_document, listing.folders)), "others": others})
    elif listing.folders:
        rows = [_row(listed, listing.name(listed), listed is newest) for listed in listing.folders]
        output.show(*output.table([">STEP", "STATE", ">SIZE", ">RANKS", "SAVED", "FOLDER", "NOTE"], rows))
    else:
        output.show(output.line(f"{listing.location} has no save on disk yet."))
    if others and not as_json:
        output.show(
            output.line(f"Checkpoints that are not this run's saves: {some_of(others)}. Give one as SOURCE.")
        )
    return Exit.FAILED if any(listed.state == "damaged" for listed in listing.folders) else Exit.OK


def facts(manifest: Manifest | None) -> dict[str, object]:
    """Returns a manifest's fields for JSON output. Without a manifest they are all null."""
    if manifest is None:
        return dict.fromkeys(("save", "world_size", "bytes", "time"))
    return {
        "save": str(manifest.id),
        "world_size": manifest.world_size,
        "bytes": manifest.nbytes,
        "time": manifest.time,
    }


def _document(listed: ListedFolder) -> dict[str, object]:
    where = {"step": listed.step, "state": listed.state, "path": listed.folder.location}
    return {
        **where,
        **facts(listed.manifest),
        "note": listed.note,
        "marks": listed.marks,
        "metrics": dict(listed.manifest.metrics) if listed.manifest else {},
    }


def _row(listed: ListedFolder, name: str, newest: bool) -> list[object]:
    manifest = listed.manifest
    if manifest is None:
        return [listed.step, listed.state, None, None, None, name, listed.note]
    size, saved = show_size(manifest.nbytes), output.local_time(manifest.time)
    notes = [*["newest"] * newest, *listed.marks]
    if manifest.finding.health:
        notes[-1] += f": {manifest.finding.describe()}"
    notes += [f"{key}={math.nan if value is None else value:.6g}" for key, value in manifest.metrics]
    return [listed.step, listed.state, size, manifest.world_size, saved, name, ", ".join(notes)]
