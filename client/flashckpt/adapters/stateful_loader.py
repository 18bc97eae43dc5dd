"""The adapter for torchdata's StatefulDataLoader."""

from functools import partial
from typing import Any

from torch.utils.data import RandomSampler

from flashckpt import user_warnings
from flashckpt.adapters.base import ObjectAdapter
from flashckpt.adapters.interfaces import SavedValue
from flashckpt.state import loaders
from flashckpt.torch_private.loaders import without_new_iterator


class StatefulLoaderAdapter(ObjectAdapter):
    """Saves and restores a loader's position without drawing from torch's generator."""

    @classmethod
    def handles(cls, value: Any) -> bool:
        return loaders.is_stateful_loader(value)

    def read(self) -> Any:
        with without_new_iterator(self.value):  # making one would start the workers and fix the epoch's order
            return self.value.state_dict()

    def capture(self, *, use_cache: bool) -> None:
        """Reads the position now. A restore takes it whole, so no object inside it gets an adapter."""
        _ = self.contents

    @property
    def template(self) -> None:
        return None

    def restore(self, saved: SavedValue) -> Any:
        saved.then(partial(self.load, saved.take()))
        return self.value

    def load(self, contents: Any) -> None:
        sampler = getattr(self.value.batch_sampler, "sampler", self.value.sampler)
        if contents and isinstance(sampler, RandomSampler):
            user_warnings.warn(
                "torch's RandomSampler cannot repeat its order, so the rest of this epoch is shuffled anew. "
                "Give the StatefulDataLoader shuffle=True instead."
            )
        loaders.load(self.value, contents)
