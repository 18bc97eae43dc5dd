"""torchdata's StatefulDataLoader, saved and restored without moving the random stream.

Making an iterator draws a seed from torch's generator. The loader makes one when asked for its state too
early, and again on resuming, where an unbroken run draws nothing. This is where its private names are used.
"""

import warnings
from typing import Any

import torch
from torch.utils.data import RandomSampler

from flashckpt_proto.errors import CheckpointWarning


class LoaderState:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.saved = (loader.next_iter_state or {}) if loader._iterator is None else loader.state_dict()

    def load(self, saved: dict[str, Any]) -> None:
        loader = self._loader
        vars(loader).pop("_get_iterator", None)
        loader.next_iter_state = None  # an empty state would leave it
        loader.load_state_dict(saved)
        if not saved:
            return
        if isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), RandomSampler):
            warnings.warn(
                "torch's RandomSampler cannot repeat its order, so the rest of this epoch is shuffled anew. "
                "Give the StatefulDataLoader shuffle=True instead.",
                CheckpointWarning,
                2,
            )

        # Not now, because the script has yet to tell its sampler the epoch.
        def resume() -> Any:
            del loader._get_iterator
            with torch.random.fork_rng(devices=[]):
                return loader._get_iterator()

        loader._get_iterator = resume
