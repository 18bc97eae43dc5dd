"""Makes Accelerate's prepared loaders know their position in the epoch, and go on from a saved one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

import flashckpt.integrations.private.accelerate  # noqa: F401  (it checks the fields that are used here)
from flashckpt.integrations import loader_rng
from flashckpt.integrations.epoch_position import EpochPosition
from flashckpt.integrations.loaders import has_own_state, start_workers, workers_running
from flashckpt.integrations.user_errors import warn
from flashckpt.state.loaders import load
from flashckpt.torch_private.loaders import epoch_has_ended


class TrackedLoader:
    """A mix-in that makes a prepared loader count its batches, and skip the used ones after a restore.

    A save after an epoch's last batch counts as a save at the start of the next epoch.
    """

    # These are Accelerate's.
    base_dataloader: Any
    dl_state_dict: dict[str, Any]  # a StatefulDataLoader's state, without the batch that was read ahead
    end_of_dataloader: bool
    iteration: int  # the epoch

    position: EpochPosition
    trained_on = False  # only then does the position outlast a `break`, or an evaluation would resume halfway
    iterating = False
    _resuming = False  # the next iterator goes on from `position`
    _to_repeat: EpochPosition | None = None  # the next iterator gives that epoch again, from its start
    _gave_last_batch = False  # and Accelerate has not counted that epoch in `iteration` yet

    def __iter__(self) -> Iterator[Any]:
        repeated, batches = self._to_repeat, self._make_iterator()
        position = self.position
        try:
            self.iterating = True
            position.record_fetch()
            if repeated:
                position.before_first = repeated.before_first
            for batch in batches:
                position.batches += 1
                self._gave_last_batch = self.end_of_dataloader
                yield batch
                position.record_fetch()
            self._gave_last_batch = False
            position.batches = 0
        finally:
            self.iterating = False
            if not self.trained_on:
                position.batches = 0

    @property
    def batches_done(self) -> int:
        """The number of batches that have been used of the epoch in which a resumed run would start."""
        return 0 if self._gave_last_batch else self.position.batches

    @property
    def batches_to_skip(self) -> int:
        """The number of batches that the next iterator leaves out."""
        return self.position.batches if self._resuming else 0

    def reset_position(self) -> None:
        """Makes the next iterator start at the first batch."""
        self.position, self._resuming, self._to_repeat = EpochPosition(), False, None

    def restart_epoch(self) -> None:
        """Makes the next iterator give the restored epoch from its first batch, for the script to skip."""
        repeated = self.position if self._resuming and not has_own_state(self.base_dataloader) else None
        self.reset_position()
        self._to_repeat = repeated

    def end_epoch(self, epoch: int) -> None:
        """Moves on to the next epoch.

        This is for a loop that counts batches and never exhausts the loader.
        """
        self.iteration, self._gave_last_batch = epoch + 1, False
        self.reset_position()

    def save_position(self) -> dict[str, Any]:
        """Returns what a save holds of this loader."""
        loaders = [self.base_dataloader]
        return {
            "epoch": self.iteration + 1 if self._gave_last_batch else self.iteration,
            "length": _length(self),
            "position": {**vars(self.position), "batches": self.batches_done},
            "generators": loader_rng.get_loader_state(loaders),
            "workers": workers_running(loaders),
            "state": self.dl_state_dict if has_own_state(self.base_dataloader) else None,
        }

    def load_position(self, saved: dict[str, Any]) -> None:
        """Takes what `save_position` returned.

        The used batches are skipped when the next iterator is made.
        """
        loaders, is_stateful = [self.base_dataloader], has_own_state(self.base_dataloader)
        self.iteration, self._gave_last_batch = saved["epoch"], False
        self.position = EpochPosition(**saved["position"])
        self._resuming = self.position.batches > 0
        self.trained_on |= self._resuming
        if self._resuming and (saved["state"] is not None) != is_stateful:
            warn("use_stateful_dataloader has changed since the save, so the epoch starts again.")
            self.reset_position()
            return
        if self._resuming and saved["length"] != _length(self):
            warn(
                f"A loader had {saved['length']} batches per epoch and now has {_length(self)}. It goes on "
                f"after batch {self.position.batches}, so this epoch will repeat or miss some samples."
            )
        if is_stateful and saved["state"] is not None:
            self._load_own_state(saved["state"])
        elif not self._resuming:
            start_workers(loaders, saved["workers"])
        loader_rng.set_loader_state(loaders, saved["generators"])

    def _make_iterator(self) -> Iterator[Any]:
        """Returns Accelerate's iterator: at the restored position if one waits, or else at a new epoch."""
        loaders = [self.base_dataloader]
        stock_iter: Callable[[], Iterator[Any]] = super().__iter__  # type: ignore[misc]
        resuming, self._resuming, self._gave_last_batch = self._resuming, False, False
        repeated, self._to_repeat = self._to_repeat, None
        if repeated:
            self.position = replace(repeated, batches=0)
            return repeated.repeat_epoch(loaders, stock_iter)
        if not resuming:
            self.position = EpochPosition()
            self.position.record_epoch_start(loaders)
            return iter(stock_iter())
        if has_own_state(self.base_dataloader):
            states = [self.dl_state_dict]
            return self.position.resume_from_states(loaders, states, lambda: _started(stock_iter()))
        # A dispatcher joins several of the loader's batches into one, so it cannot skip by index.
        return self.position.resume_by_replay(loaders, stock_iter, by_index=isinstance(self, DataLoaderShard))

    def _load_own_state(self, state: dict[str, Any]) -> None:
        """Keeps a StatefulDataLoader's state for the next iterator, or loads it now if its epoch is over."""
        self.dl_state_dict = state
        if not self._resuming and epoch_has_ended(state):
            load(self.base_dataloader, state)
            # Asking for the state makes the finished iterator now, so the next epoch draws only its own seed.
            with loader_rng.fork_global_state():
                self.base_dataloader.state_dict()


class _TrackedShard(TrackedLoader, DataLoaderShard):  # type: ignore[misc]
    """A loader of which each rank reads its own share."""


class _TrackedDispatcher(TrackedLoader, DataLoaderDispatcher):  # type: ignore[misc]
    """A loader that rank 0 reads for all ranks."""


def track(loader: Any) -> Any:
    """Returns a TrackedLoader that shares a prepared loader's attributes, or any other loader as it is."""
    tracked_class = {DataLoaderShard: _TrackedShard, DataLoaderDispatcher: _TrackedDispatcher}.get(
        type(loader)
    )
    if tracked_class is None:
        return loader
    tracked: Any = object.__new__(tracked_class)
    tracked.__dict__ = vars(loader)  # the loader's `__class__` is a property, and cannot be set
    tracked.reset_position()
    if tracked.use_stateful_dataloader:
        # Accelerate has made an iterator already, from a random state that nobody has kept. This drops it.
        tracked.base_dataloader.load_state_dict({})
    return tracked


def _started(batches: Iterator[Any]) -> Iterator[Any]:
    """Returns the same batches, with the first one taken now. A prepared loader does nothing until then."""
    return chain(list(islice(batches, 1)), batches)


def _length(loader: Any) -> int | None:
    """Returns the number of batches in an epoch, or None for a stream."""
    try:
        return len(loader)
    except TypeError:
        return None
