"""Turns what an object's own loader raises into a MismatchError that names the object."""

from collections.abc import Callable
from typing import Any

import torch

from flashckpt_proto.errors import CheckpointError, MismatchError
from flashckpt_proto.formats.tree import KeyPath, dotted


def run_for(path: KeyPath, action: Callable[[], object]) -> None:
    """Runs an action that loads the value at `path`."""
    try:
        action()
    except (CheckpointError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:1000].rstrip(".")
        message = f"{dotted(path)} refused what was saved: {type(error).__name__}: {reason}."
        raise _also_of_type(MismatchError(message), error) from error


def _also_of_type(mismatch: MismatchError, cause: Exception) -> MismatchError:
    """Returns the error in a class that derives from its cause's too, since scripts may catch that one."""
    if isinstance(mismatch, type(cause)):
        return mismatch
    methods = {"__str__": BaseException.__str__, "__reduce__": lambda error: (MismatchError, error.args)}
    try:
        kind: Any = type(MismatchError.__name__, (MismatchError, type(cause)), methods)
        both: MismatchError = kind.__new__(kind)
    except TypeError:  # the two classes cannot be joined
        return mismatch
    both.args = mismatch.args
    vars(both).update(vars(cause))
    return both
