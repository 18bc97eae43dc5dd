"""Records how far an epoch has come, and brings loaders back there after a restore.

An epoch's order depends on the random state at its start, so the position keeps that state. A resumed epoch
starts from it again and skips the batches that were used: by their indices where it can, so that they are not
loaded. The last two are loaded all the same. A framework that reads ahead had drawn the next batch's
augmentations before the save, and must draw the same ones again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from flashckpt.integrations import loader_rng
from flashckpt.integrations.loader_rng import GlobalRngState, LoaderRngState
from flashckpt.integrations.loaders import (
    can_skip_by_index,
    skipping_sampler,
    start_workers,
    stop_workers,
    workers_running,
)
from flashckpt.state.loaders import load

_BATCHES_LOADED_AGAIN = 2


@dataclass
class EpochPosition:
    """The position of one or more loaders in an epoch. Saves hold `vars` of it, so its field names stay."""

    batches: int = 0  # how many have been handed out in this epoch; 0 between epochs
    generators: LoaderRngState = field(default_factory=list)  # the loaders' own, at the epoch's start
    workers: list[bool] = field(default_factory=list)  # whose persistent workers were running then
    # The global random state before the iterator was made, and before the first and the latest batch.
    before_start: GlobalRngState | None = None
    before_first: GlobalRngState | None = None
    before_last: GlobalRngState | None = None

    def record_epoch_start(self, loaders: Sequence[Any]) -> None:
        """Records the state that decides the epoch's order. Call this just before the iterator is made."""
        self.batches = 0
        self.generators = loader_rng.get_loader_state(loaders)
        self.workers = workers_running(loaders)
        self.before_start = loader_rng.get_global_state()

    def record_fetch(self) -> None:
        """Records the random state. Call this just before each batch is taken, and count the batch after."""
        self.before_last = loader_rng.get_global_state()
        if not self.batches:
            self.before_first = self.before_last

    def resume_by_replay(
        self, loaders: Sequence[Any], make_iterator: Callable[[], Iterator[Any]], *, by_index: bool
    ) -> Iterator[Any]:
        """Starts the epoch again, passes the used batches, and returns the iterator. No generator is changed.

        `by_index` allows skipping without loading. That is right only if the iterator gives one batch for
        each of the loader's.
        """
        assert self.before_first and self.before_last
        skipped = 0
        if by_index and len(loaders) == 1 and can_skip_by_index(loaders[0]):
            skipped = max(0, self.batches - _BATCHES_LOADED_AGAIN)
        current_generators = loader_rng.get_loader_state(loaders)
        with loader_rng.fork_global_state(), ExitStack() as stack:
            sampler = stack.enter_context(skipping_sampler(loaders[0])) if skipped else None
            stop_workers(loaders)  # persistent ones would keep the sampler that they have
            start_workers(loaders, self.workers)
            if sampler is not None:  # only now, because starting workers makes a pass of its own
                sampler.to_skip = skipped
            self._rewind_generators(loaders)
            iterator = make_iterator()
            loader_rng.set_global_state(self.before_first)
            with suppress(StopIteration):  # the data has become shorter
                for number in range(skipped + 1, self.batches + 1):
                    if number == self.batches:
                        loader_rng.set_global_state(self.before_last)
                    next(iterator)
        loader_rng.set_loader_state(loaders, current_generators)
        return iterator

    def repeat_epoch(
        self, loaders: Sequence[Any], make_iterator: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """Yields the epoch from its first batch, in the order that it had. The used ones draw no numbers."""
        assert self.before_first and self.before_last
        current_generators, rng = loader_rng.get_loader_state(loaders), self.before_first
        with loader_rng.fork_global_state():
            stop_workers(loaders)
            start_workers(loaders, self.workers)
            self._rewind_generators(loaders)
            iterator = make_iterator()
        for number in range(1, self.batches + 1):
            with loader_rng.fork_global_state():
                loader_rng.set_global_state(self.before_last if number == self.batches else rng)
                used, rng = list(islice(iterator, 1)), loader_rng.get_global_state()
            yield from used
        loader_rng.set_loader_state(loaders, current_generators)
        yield from iterator

    def resume_from_states(
        self, loaders: Sequence[Any], states: Sequence[Any], make_iterator: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """Gives loaders that have their own state the saved one, and returns the iterator."""
        with loader_rng.fork_global_state(), ExitStack() as stack:
            self._rewind_generators(loaders)
            for loader, state, workers_were_running in zip(loaders, states, self.workers, strict=True):
                load(loader, state, draw=True)
                if workers_were_running:
                    # The epoch drew no seed for them, so the new workers take theirs from a spare generator.
                    stack.callback(setattr, loader, "generator", loader.generator)
                    loader.generator = torch.Generator()
            return make_iterator()

    def _rewind_generators(self, loaders: Sequence[Any]) -> None:
        """Sets the loaders' generators and the global ones to what they were at the epoch's start."""
        assert self.before_start
        loader_rng.set_loader_state(loaders, self.generators)
        loader_rng.set_global_state(self.before_start)
