"""Warnings and errors in the words of the tool whose calls the user makes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from flashckpt_proto.errors import CheckpointError, CheckpointWarning
from flashckpt_proto.saves import UNSHARE


def no_effect(argument: str, value: object, reason: str, *, depth: int = 3) -> None:
    warnings.warn(f"{argument}={value!r} has no effect: {reason}.", CheckpointWarning, depth)


@contextmanager
def if_replicas_differ(advice: str) -> Iterator[None]:
    """Puts `advice` into an error about replicas, whose own advice names an option that these calls lack."""
    try:
        yield
    except CheckpointError as error:
        error.args = (str(error).replace(UNSHARE, advice),)
        raise
