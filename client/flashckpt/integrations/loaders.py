"""Tells what kind a data loader is, starts and stops its persistent workers, and makes it skip batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from flashckpt.integrations import loader_rng
from flashckpt.state.loaders import is_stateful_loader
from flashckpt.torch_private.loaders import drop_iterator, has_iterator

_END = object()


def has_own_state(loader: Any) -> bool:
    """Returns whether the loader should resume by its own `state_dict`, and not by a replay of its epoch.

    A StatefulDataLoader whose dataset and samplers have no state is replayed. It would only count batches,
    and forget the order of a sampler that a framework has wrapped.
    """
    if not is_stateful_loader(loader):
        return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    inner_sampler = getattr(loader.batch_sampler, "sampler", None)
    parts = (loader.dataset, loader.sampler, loader.batch_sampler, inner_sampler)
    return isinstance(loader.dataset, IterableDataset) or any(hasattr(part, "state_dict") for part in parts)


def can_skip_by_index(loader: Any) -> bool:
    """Returns whether each batch is made from one item of a sampler, so that it can be skipped unloaded."""
    iterates_as_torch = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not (iterates_as_torch or is_stateful_loader(loader)):
        return False
    return not isinstance(loader.dataset, IterableDataset)


def workers_running(loaders: Sequence[Any]) -> list[bool]:
    """Returns for each loader whether it has persistent workers that have been started."""
    return [
        isinstance(loader, DataLoader) and loader.persistent_workers and has_iterator(loader)
        for loader in loaders
    ]


def start_workers(loaders: Sequence[Any], were_running: Sequence[bool]) -> None:
    """Starts the persistent workers that were running at the save.

    A loader draws their seed only when it starts them. If it started them in the resumed epoch, it would draw
    a number that an unbroken run does not. This draws from the loaders' own generators, so set those after.
    """
    with loader_rng.fork_global_state():
        for loader, was_running, is_running in zip(loaders, were_running, workers_running(loaders)):
            if was_running and not is_running:
                iter(loader)


def stop_workers(loaders: Sequence[Any]) -> None:
    """Makes each loader start new workers for its next iterator."""
    for loader in loaders:
        if isinstance(loader, DataLoader):
            drop_iterator(loader)


class SkippingSampler:
    """Wraps a sampler, and leaves out its first `to_skip` items in the next pass only."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler  # `loader_rng` follows this name
        self.to_skip = 0

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._sampler)  # now and not in the generator, because some samplers draw here

        def remaining() -> Iterator[Any]:
            count, self.to_skip = self.to_skip, 0
            iterable = iter(lambda: next(items, _END), _END)  # some samplers' iterators have no `__iter__`
            yield from islice(iterable, count, None)

        return remaining()

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


@contextmanager
def skipping_sampler(loader: Any) -> Iterator[SkippingSampler]:
    """Wraps the sampler that decides the loader's batches. Iterators made in the block keep the wrapper."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    attributes = vars(loader)  # a DataLoader refuses to have its samplers set
    original = attributes[name]
    attributes[name] = SkippingSampler(original)
    try:
        yield attributes[name]
    finally:
        attributes[name] = original
