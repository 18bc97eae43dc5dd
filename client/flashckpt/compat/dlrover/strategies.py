"""Deletion strategies, as the retention policy that the agent applies."""

import os
from dataclasses import dataclass

from flashckpt.options import whole_number
from flashckpt_proto.errors import UsageError
from flashckpt_proto.storage import open_folder


@dataclass(frozen=True)
class KeepLatestStepStrategy:
    """Keeps the newest `max_to_keep` DISK saves, and at least one."""

    max_to_keep: int
    checkpoint_dir: str | os.PathLike[str]


@dataclass(frozen=True)
class KeepStepIntervalStrategy:
    """Keeps the newest DISK save, and those whose step is a multiple of `keep_interval`."""

    keep_interval: int
    checkpoint_dir: str | os.PathLike[str]


Strategy = KeepLatestStepStrategy | KeepStepIntervalStrategy


def retention(strategy: Strategy | None, directory: str) -> tuple[int | None, int | None]:
    """Returns the `keep_last` and `keep_every` that a deletion strategy stands for."""
    if strategy is None:
        return None, None
    if type(strategy) not in (KeepLatestStepStrategy, KeepStepIntervalStrategy):
        raise UsageError(
            f"The agent prunes, and cannot run a {type(strategy).__name__}. deletion_strategy must be "
            "KeepLatestStepStrategy or KeepStepIntervalStrategy from flashckpt.compat.dlrover."
        )
    if (named := open_folder(strategy.checkpoint_dir).location) != directory:
        raise UsageError(f"deletion_strategy is for {named}, and the checkpoints go to {directory}.")
    if isinstance(strategy, KeepLatestStepStrategy):
        return max(1, whole_number("max_to_keep", strategy.max_to_keep, 0)), None
    return 1, whole_number("keep_interval", strategy.keep_interval, 1)
