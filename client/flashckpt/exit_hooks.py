"""Makes a normal exit wait for the saves that the script asked for, and fail if they do."""

import multiprocessing.util
import os
import sys
from collections.abc import Callable

from flashckpt_proto.errors import CheckpointError

_Hook = Callable[[], None]
# This also keeps each open Checkpointer from the garbage collector, which would do harm in a forked child.
_waits: dict[_Hook, tuple[_Hook, multiprocessing.util.Finalize]] = {}


def register(wait: _Hook, stop: _Hook) -> None:
    """Has `wait` called at a normal exit, and then `stop`, which is also called after an exception."""
    # Unlike `atexit`, this also runs when a worker of `multiprocessing` ends, and never in a forked child.
    _waits[wait] = stop, multiprocessing.util.Finalize(None, _finish, exitpriority=100)


def unregister(wait: _Hook) -> None:
    if registered := _waits.pop(wait, None):
        registered[1].cancel()


def _finish() -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    crashed = error is not None and not isinstance(error, SystemExit)
    failed = False
    for wait, (stop, _) in list(_waits.items()):
        try:
            if not crashed:  # a crash should be quick, and the agent goes on without us
                wait()
        except CheckpointError as failure:
            print(f"flashckpt: {failure}", file=sys.stderr)
            failed = True
        stop()
        unregister(wait)
    if failed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the exit code
