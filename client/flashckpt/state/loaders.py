"""torchdata's StatefulDataLoader, saved and restored without moving the random stream.

Making an iterator draws a seed from torch's generator. The loader makes one when asked for its state too
early, and again on resuming, where an unbroken run draws nothing. This is where its private names are used.
"""

import warnings
from typing import Any

import torch
from torch.utils.data import RandomSampler

from flashckpt.state import optional
from flashckpt_proto.errors import CheckpointWarning


class LoaderState:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.saved = (loader.next_iter_state or {}) if loader._iterator is None else loader.state_dict()

    def load(self, saved: dict[str, Any]) -> None:
        sampler = getattr(self._loader.batch_sampler, "sampler", self._loader.sampler)
        if saved and isinstance(sampler, RandomSampler):
            warnings.warn(
                "torch's RandomSampler cannot repeat its order, so the rest of this epoch is shuffled anew. "
                "Give the StatefulDataLoader shuffle=True instead.",
                CheckpointWarning,
                2,
            )
        load(self._loader, saved)


def is_stateful_loader(value: Any) -> bool:
    return issubclass(type(value), optional.classes(optional.LOADER))  # Accelerate's loaders fake `__class__`


def load(loader: Any, saved: dict[str, Any], *, draw: bool = False) -> None:
    """`load_state_dict`, for a loader of any kind. `draw` is for a caller that has rewound the generator."""
    loader.load_state_dict(saved)
    if not is_stateful_loader(loader):
        return
    vars(loader).pop("_get_iterator", None)
    loader.next_iter_state = saved or None  # an empty state would leave an earlier one

    # Not now, because the script has yet to tell its sampler the epoch.
    def resume() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[], enabled=not draw):
            iterator = loader._get_iterator()
        _recount(iterator, saved)
        return iterator

    if saved:
        loader._get_iterator = resume


def _recount(iterator: Any, saved: dict[str, Any]) -> None:
    """torchdata counts twice what it passes over in a stream that has no state, and the next resume would
    pass over twice as much."""
    if "_snapshot" not in saved:
        iterator._num_yielded = saved["_num_yielded"]
        return
    excess = iterator._num_yielded - saved["_snapshot"]["_snapshot_step"] - saved["_steps_since_snapshot"]
    iterator._num_yielded -= excess
    iterator._snapshot["_snapshot_step"] -= excess
