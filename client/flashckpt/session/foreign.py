"""Tells other tools' checkpoints by their names. Nothing here imports torch, or opens a file."""

import re
from collections.abc import Collection

from flashckpt_proto.formats.names import METADATA

DCP, TORCH, BYTECHECKPOINT = "dcp", "torch", "bytecheckpoint"  # keys of `formats.READERS`


def metadata_files(names: Collection[str]) -> list[str]:
    """With `use_collectives=False`, DCP writes one for each rank."""
    if METADATA in names:
        return [METADATA]
    return sorted(
        (name for name in names if re.fullmatch(r"__\d+\.metadata", name)), key=lambda n: (len(n), n)
    )


def step_in(name: str) -> int:
    """The step that a name such as `step-500` or `checkpoint_500.pt` tells, or 0."""
    found = re.search(r"(?:step|iter|checkpoint|ckpt)[-_=]?([0-9]{1,18})(?![0-9])", name, re.IGNORECASE)
    return int(found[1]) if found else 0
