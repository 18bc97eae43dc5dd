"""Makes a normal exit wait for the saves that the script asked for, and fail if they do."""

import multiprocessing.util
import os
import sys
from collections.abc import Callable

from flashckpt_proto.errors import CheckpointError

# Also keeps each open Checkpointer from the garbage collector, which would do harm in a forked child.
_waits: dict[Callable[[], None], multiprocessing.util.Finalize] = {}


def register(wait: Callable[[], None]) -> None:
    # Unlike `atexit`, this also runs when a worker of `multiprocessing` ends, and never in a forked child.
    _waits[wait] = multiprocessing.util.Finalize(None, _finish, exitpriority=100)


def unregister(wait: Callable[[], None]) -> None:
    if finalizer := _waits.pop(wait, None):
        finalizer.cancel()


def _finish() -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is not None and not isinstance(error, SystemExit):
        return  # a crash should be quick, and the agent goes on without us
    failed = False
    for wait in list(_waits):
        try:
            wait()
        except CheckpointError as failure:
            print(f"flashckpt: {failure}", file=sys.stderr)
            failed = True
        unregister(wait)
    if failed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the exit code
