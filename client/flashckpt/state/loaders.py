"""Resumes torchdata's StatefulDataLoader without moving the random stream.

Making an iterator draws a seed from torch's generator. A resumed loader makes one in the middle of an epoch,
where an unbroken run draws nothing.
"""

from collections.abc import Callable
from typing import Any

import torch

from flashckpt.torch_private.loaders import STATEFUL_LOADER, correct_batch_count, wrap_next_iterator


def is_stateful_loader(value: Any) -> bool:
    return issubclass(type(value), STATEFUL_LOADER.if_imported())  # Accelerate's loaders fake `__class__`


def load(loader: Any, saved: dict[str, Any], *, draw: bool = False) -> None:
    """Calls `load_state_dict` on a loader of any kind.

    `draw` is for a caller that has rewound the generator.
    """
    if not is_stateful_loader(loader):
        loader.load_state_dict(saved)
        return
    loader.next_iter_state = None  # an empty state would leave an earlier one in place
    loader.load_state_dict(saved)
    position = loader.next_iter_state  # a subclass may have wrapped it in `saved`

    def resume(make_iterator: Callable[[], Any]) -> Any:
        with torch.random.fork_rng(devices=[], enabled=not draw):
            iterator = make_iterator()
        correct_batch_count(iterator, position)
        return iterator

    # The iterator cannot be made now, because the script has yet to tell its sampler the epoch.
    wrap_next_iterator(loader, resume if position else None)
