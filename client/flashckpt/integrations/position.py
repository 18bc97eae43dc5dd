"""How far an epoch has come, and the way back there for loaders that do not know it themselves.

An epoch's order depends on the random state at its start, so that is kept. A resumed epoch starts from it
again and passes over the batches that were used: by their indices where it can, so that they are not loaded.
The last two are loaded all the same, because a framework that reads ahead has by then drawn the next batch's
augmentations, and must draw the same again. This is where DataLoader's private `_iterator` is used.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from flashckpt.integrations import draws

_RELOADED = 2


@dataclass
class Position:
    """Its fields are plain values: `vars` of it is what a save holds."""

    batches: int = 0  # handed out in this epoch; none between epochs
    generators: draws.Own = field(default_factory=list)  # at the epoch's start
    workers: list[bool] = field(default_factory=list)  # likewise: whose had stayed from an earlier epoch
    before_start: draws.Global | None = None
    before_first: draws.Global | None = None
    before_last: draws.Global | None = None

    def start(self, loaders: Sequence[Any]) -> None:
        """Call this just before the iterator is made."""
        self.batches, self.generators, self.workers = 0, draws.of_loaders(loaders), have_workers(loaders)
        self.before_start = draws.of_process()

    def fetching(self) -> None:
        """Call this just before each batch is taken, and count the batch afterwards."""
        self.before_last = draws.of_process()
        if not self.batches:
            self.before_first = self.before_last

    def replay(
        self, loaders: Sequence[Any], iterate: Callable[[], Iterator[Any]], *, by_index: bool
    ) -> Iterator[Any]:
        """An iterator that goes on from here. `by_index`: each batch is one of the one loader's."""
        assert self.before_first and self.before_last
        indexed = by_index and len(loaders) == 1 and _has_indices(loaders[0])
        skipped = max(0, self.batches - _RELOADED) if indexed else 0
        now = draws.of_loaders(loaders)
        with self._rewound(loaders), _skipping(loaders[0], skipped):
            iterator = iterate()
            draws.set_process(self.before_first)
            with suppress(StopIteration):  # the data has become shorter
                for number in range(skipped + 1, self.batches + 1):
                    if number == self.batches:
                        draws.set_process(self.before_last)
                    next(iterator)
        draws.set_loaders(loaders, now)
        return iterator

    def resume(
        self, loaders: Sequence[Any], states: Sequence[Any], iterate: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """Like `replay`, for loaders that have states. Those lack the order if their sampler has none."""
        with self._rewound(loaders):
            for loader, state in zip(loaders, states, strict=True):
                loader.load_state_dict(state)
            return iterate()

    @contextmanager
    def _rewound(self, loaders: Sequence[Any]) -> Iterator[None]:
        assert self.before_start
        with draws.kept(), ExitStack() as stack:
            draws.set_loaders(loaders, self.generators)
            draws.set_process(self.before_start)
            for loader, had_workers in zip(loaders, self.workers):
                if isinstance(loader, DataLoader):
                    loader._iterator = None
                if had_workers:  # then this epoch drew no seed for them
                    stack.enter_context(_replaced(loader, "generator", torch.Generator()))
            yield


def have_workers(loaders: Sequence[Any]) -> list[bool]:
    return [
        isinstance(one, DataLoader) and one.persistent_workers and one._iterator is not None
        for one in loaders
    ]


def start_workers(loaders: Sequence[Any], wanted: Sequence[bool]) -> None:
    """Persistent workers draw their seed in their first epoch only. Set loaders' generators afterwards."""
    with draws.kept():
        for loader, had, has in zip(loaders, wanted, have_workers(loaders)):
            if had and not has:
                iter(loader)


def _has_indices(loader: Any) -> bool:
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and not isinstance(loader.dataset, IterableDataset)


class _Skipper:
    """A sampler that leaves out its first `count` items, once."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler = sampler
        self._count = count

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._sampler)  # at once, because some samplers draw here

        def rest() -> Iterator[Any]:
            count, self._count = self._count, 0
            yield from islice(_pull(items), count, None)

        return rest()

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


def _pull(items: Iterator[Any]) -> Iterator[Any]:
    """Some samplers' iterators have no `__iter__`."""
    return iter(lambda: next(items, _pull), _pull)


def _skipping(loader: Any, count: int) -> AbstractContextManager[None]:
    if not count:
        return nullcontext()
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return _replaced(loader, name, _Skipper(getattr(loader, name), count))


@contextmanager
def _replaced(loader: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(loader)  # a DataLoader refuses to have its samplers set
    original, attributes[name] = attributes[name], value
    try:
        yield
    finally:
        attributes[name] = original
