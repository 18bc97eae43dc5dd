"""Checks the options that users give to an integration, and warns them."""

import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

from flashckpt.checkpointer import Checkpointer
from flashckpt_proto.errors import CheckpointWarning, UsageError


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns a copy of keywords for Checkpointer, or raises if it would not take one of them.

    The Checkpointer is made much later, and a mistyped keyword should not wait for that to show.
    """
    known = list(inspect.signature(Checkpointer).parameters)[1:]
    if unknown := [name for name in options or {} if name not in known]:
        raise UsageError(f"Checkpointer has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
    return dict(options or {})


def check_pickle_allowed(writer: str, folder: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
    """Raises unless the options allow pickle. Call this before a framework reads a pickle of its own."""
    if not options.get("allow_pickle"):
        raise UsageError(
            f"{writer} wrote {folder} with pickle, and reading that runs code. If you trust it, pass "
            'checkpointer_options={"allow_pickle": True}.'
        )


def warn(message: str) -> None:
    """Gives a CheckpointWarning that points at the caller of the function that calls this."""
    warnings.warn(message, CheckpointWarning, stacklevel=3)
