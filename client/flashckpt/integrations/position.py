"""How far an epoch has come, and the way back there for loaders that do not know it themselves.

An epoch's order depends on the random state at its start, so that is kept. A resumed epoch starts from it
again and passes over the batches that were used: by their indices where it can, so that they are not loaded.
The last two are loaded all the same, because a framework that reads ahead has by then drawn the next batch's
augmentations, and must draw the same again. This is where DataLoader's private `_iterator` is used.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from flashckpt.integrations import loader_rng
from flashckpt.state.loaders import is_stateful_loader, load

_RELOADED = 2


@dataclass
class Position:
    """Its fields are plain values: `vars` of it is what a save holds."""

    batches: int = 0  # handed out in this epoch; none between epochs
    generators: loader_rng.Own = field(default_factory=list)  # at the epoch's start
    workers: list[bool] = field(default_factory=list)  # likewise: whose had stayed from an earlier epoch
    before_start: loader_rng.Global | None = None
    before_first: loader_rng.Global | None = None
    before_last: loader_rng.Global | None = None

    def start(self, loaders: Sequence[Any]) -> None:
        """Call this just before the iterator is made."""
        self.batches, self.generators, self.workers = 0, loader_rng.of_loaders(loaders), have_workers(loaders)
        self.before_start = loader_rng.of_process()

    def fetching(self) -> None:
        """Call this just before each batch is taken, and count the batch afterwards."""
        self.before_last = loader_rng.of_process()
        if not self.batches:
            self.before_first = self.before_last

    def replay(
        self, loaders: Sequence[Any], iterate: Callable[[], Iterator[Any]], *, by_index: bool
    ) -> Iterator[Any]:
        """An iterator that goes on from here. `by_index`: each batch is one of the one loader's."""
        assert self.before_first and self.before_last
        indexed = by_index and len(loaders) == 1 and _has_indices(loaders[0])
        skipped = max(0, self.batches - _RELOADED) if indexed else 0
        now = loader_rng.of_loaders(loaders)
        with loader_rng.kept(), _skipping(loaders[0], skipped) as sampler:
            for loader in loaders:
                if isinstance(loader, DataLoader):
                    loader._iterator = None  # persistent workers would keep the sampler that they have
            start_workers(loaders, self.workers)
            sampler.count = skipped
            self._rewind(loaders)
            iterator = iterate()
            loader_rng.set_process(self.before_first)
            with suppress(StopIteration):  # the data has become shorter
                for number in range(skipped + 1, self.batches + 1):
                    if number == self.batches:
                        loader_rng.set_process(self.before_last)
                    next(iterator)
        loader_rng.set_loaders(loaders, now)
        return iterator

    def resume(
        self, loaders: Sequence[Any], states: Sequence[Any], iterate: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """Like `replay`, for loaders that `has_own_state` is true of."""
        with loader_rng.kept(), ExitStack() as stack:
            self._rewind(loaders)
            for loader, state, had_workers in zip(loaders, states, self.workers, strict=True):
                load(loader, state, draw=True)
                if had_workers:  # then this epoch drew no seed for them
                    stack.callback(setattr, loader, "generator", loader.generator)
                    loader.generator = torch.Generator()
            return iterate()

    def _rewind(self, loaders: Sequence[Any]) -> None:
        assert self.before_start
        loader_rng.set_loaders(loaders, self.generators)
        loader_rng.set_process(self.before_start)


def has_own_state(loader: Any) -> bool:
    """A StatefulDataLoader that would only count is replayed, as it forgets a wrapped sampler's order."""
    if not is_stateful_loader(loader):
        return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    parts = (
        loader.dataset,
        loader.sampler,
        loader.batch_sampler,
        getattr(loader.batch_sampler, "sampler", 0),
    )
    return isinstance(loader.dataset, IterableDataset) or any(hasattr(part, "state_dict") for part in parts)


def have_workers(loaders: Sequence[Any]) -> list[bool]:
    return [
        isinstance(one, DataLoader) and one.persistent_workers and one._iterator is not None
        for one in loaders
    ]


def start_workers(loaders: Sequence[Any], wanted: Sequence[bool]) -> None:
    """Persistent workers draw their seed in their first epoch only. Set loaders' generators afterwards."""
    with loader_rng.kept():
        for loader, had, has in zip(loaders, wanted, have_workers(loaders)):
            if had and not has:
                iter(loader)


def _has_indices(loader: Any) -> bool:
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return (plain or is_stateful_loader(loader)) and not isinstance(loader.dataset, IterableDataset)


class _Skipper:
    """A sampler that leaves out its first `count` items, once."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.count = 0

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._sampler)  # at once, because some samplers draw here

        def rest() -> Iterator[Any]:
            count, self.count = self.count, 0
            yield from islice(_pull(items), count, None)

        return rest()

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


def _pull(items: Iterator[Any]) -> Iterator[Any]:
    """Some samplers' iterators have no `__iter__`."""
    return iter(lambda: next(items, _pull), _pull)


@contextmanager
def _skipping(loader: Any, count: int) -> Iterator[_Skipper]:
    if not count:
        yield _Skipper(None)
        return
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    attributes = vars(loader)  # a DataLoader refuses to have its samplers set
    original = attributes[name]
    attributes[name] = _Skipper(original)
    try:
        yield attributes[name]
    finally:
        attributes[name] = original
