"""The folders that saves name for themselves."""

import os
import re

from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import names
from flashckpt_proto.storage import Folder, open_folder

_NUMBERED = re.compile(
    r".*?(?:step|iter|iteration|epoch|checkpoint|ckpt)s?[-_=.]?[0-9]+|[0-9]+", re.IGNORECASE
)
_DIGITS = re.compile(r"[0-9]{1,18}")


def save_folder(run: Folder, folder: str | os.PathLike[str], step: int | None = None) -> str:
    """The name below `run` of a folder that is given relative to it, or in full."""
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
    if not isinstance(text, str):
        raise UsageError(f"folder must be a path, not {folder!r}.")
    if os.path.isabs(os.path.expanduser(text)) or "://" in text:
        name = open_folder(text).location.removeprefix(run.location.rstrip("/") + "/")
    else:
        name = os.path.normpath(text)
    problem = names.name_problem(name)
    if step is not None and name != names.step_folder(step) and names.parse_step(name) is not None:
        problem = f"that name belongs to another step than {step}"
    if problem:
        raise UsageError(f"{text!r} cannot be the folder of a save of {run.location}: {problem}.")
    return name


def split(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The run's folder and the save's, for tools that give only one path per save.

    The run is the folder above, or the next one up in `run/step_5/actor`, so that all steps share its slots.
    """
    run, _, name = open_folder(path).location.rpartition("/")
    above, _, parent = run.rpartition("/")
    if above and _NUMBERED.fullmatch(parent) and not _NUMBERED.fullmatch(name):
        return above, f"{parent}/{name}"
    return run or "/", name


def is_numbered(name: str) -> bool:
    """Whether this is the name of one save among many, such as `checkpoint-500` or `step_5/actor`."""
    return bool(_NUMBERED.fullmatch(name.partition("/")[0]))


def last_number(name: str) -> int | None:
    """The step in a framework's name for a folder: 500 in `epoch=1-step=500/weights`."""
    numbers = _DIGITS.findall(name.partition("/")[0])
    return int(numbers[-1]) if numbers else None
