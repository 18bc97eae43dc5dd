"""Issues a `CheckpointWarning` at the line of the script that called into flashckpt."""

import contextlib
import inspect
import os
import warnings

from flashckpt_proto.errors import CheckpointWarning

_LIBRARY_FILES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


def warn(message: str) -> None:
    """Warns from the first frame outside flashckpt. A fixed `stacklevel` would fit only one call path."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FILES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)
