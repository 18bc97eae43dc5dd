"""Tells which attempt owns a run. An attempt takes it over at its first save, with a marker in the folder."""

import re

from flashckpt_proto.catalog.attempts import MARKERS_KEPT
from flashckpt_proto.formats import names
from flashckpt_proto.storage import Folder

_OWNER = re.compile(r"owner-([0-9]{1,18})")


def newest_owner(run: Folder, run_id: str, *, claimant: int = 0) -> int:
    """Returns the highest attempt that has saved to the run, or 0 if the folder is no longer that run.

    A `claimant` takes the run over unless a higher attempt has. The highest marker wins in whatever order the
    markers appear, so this needs no conditional write.
    """
    markers = run.child(names.RUN_FOLDER)
    listed = markers.list()
    if f"id-{run_id}" not in listed:
        return 0
    owners = [int(match[1]) for match in map(_OWNER.fullmatch, listed) if match]
    if claimant <= max(owners, default=0):
        return max(owners, default=0)
    markers.claim(f"owner-{claimant}")
    for earlier in sorted(owners)[:-MARKERS_KEPT]:
        markers.remove(f"owner-{earlier}")
    return claimant
