"""The values that the public calls take, and their checks."""

import enum
import numbers
import operator
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from flashckpt_proto.errors import UsageError

DEFAULT_TIMEOUT = 600  # seconds for any one wait; it also serves the calls that take no timeout
_MAX_NUMBER = 10**18
_MAX_SECONDS = 1e7
MAX_METRICS, _MAX_METRIC_NAME = 64, 100  # so that a slot's header and a manifest can hold them


class StorageType(enum.Enum):
    """Where a save goes: only to the node's shared memory, or on to the disk too."""

    MEMORY = 0
    DISK = 1


class Local(enum.Enum):
    """The type of `flashckpt.LOCAL`, which as `process_group` means a run of this rank alone."""

    LOCAL = "local"


MEMORY, DISK, LOCAL = StorageType.MEMORY, StorageType.DISK, Local.LOCAL


def whole_number(name: str, value: Any, least: int) -> int:
    """Returns an argument as an int, or raises. It also takes NumPy's and torch's integers."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= _MAX_NUMBER:
        raise UsageError(f"{name} must be a whole number from {least} to 10**18, not {value!r}.")
    return number


def switch(name: str, value: Any) -> bool:
    """Returns an argument as a bool. It refuses text, because "false" from a command line would be true."""
    if isinstance(value, str):
        raise UsageError(f"{name} must be True or False, not the text {value!r}.")
    return bool(value)


def choice(name: str, value: Any, *allowed: str) -> None:
    if value not in allowed:
        *others, last = (f'"{word}"' for word in allowed)
        raise UsageError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}.")
    return min(float(value), _MAX_SECONDS)


def duration(name: str, value: Any) -> float:
    """Returns an argument that is seconds or a `timedelta` as seconds."""
    return seconds(name, value.total_seconds() if isinstance(value, timedelta) else value)


def metrics(value: Any) -> dict[str, float]:
    """Returns the `metrics` of a save. A value may also be a tensor or an array of one number."""
    if not isinstance(value, Mapping) or len(value) > MAX_METRICS:
        raise UsageError(
            f"metrics must be a dict of at most {MAX_METRICS} names and numbers, not {value!r:.200}."
        )
    found = {}
    for name, number in value.items():
        try:
            if isinstance(number, str | bytes):
                raise TypeError
            found[metric_name("A metric's name", name)] = float(
                number.item() if hasattr(number, "item") else number
            )
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"The metric {name!r} must be one number, not {number!r:.200}.") from None
    return found


def metric_name(what: str, value: Any) -> str:
    if not (isinstance(value, str) and value.isprintable() and 0 < len(value.encode()) <= _MAX_METRIC_NAME):
        raise UsageError(
            f"{what} must be printable text of 1 to {_MAX_METRIC_NAME} bytes, not {value!r:.200}."
        )
    return value


def storage_type(value: Any) -> StorageType:
    if isinstance(value, str) and value.upper() in StorageType.__members__:
        return StorageType[value.upper()]
    if not isinstance(value, StorageType):
        raise UsageError(f"storage must be flashckpt.MEMORY or flashckpt.DISK, not {value!r}.")
    return value


def copy_threads(ranks_on_node: int) -> int:
    """Returns this rank's share of the cores. A dozen threads fill the memory bus, or a GPU's."""
    if setting := os.environ.get("FLASHCKPT_THREADS", "").strip():
        if not (setting.isdecimal() and len(setting) < 4 and int(setting)):
            raise UsageError(f"FLASHCKPT_THREADS must be a whole number from 1 to 999, not {setting!r}.")
        return int(setting)
    return max(1, min(12, len(os.sched_getaffinity(0)) // ranks_on_node))
