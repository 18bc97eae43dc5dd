"""Accelerate's prepared loaders, made to know where they are and to go on from there."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from flashckpt.integrations import loader_rng, position, settings
from flashckpt.integrations.position import Position
from flashckpt.state.loaders import load


class Tracked:
    """Mixed into a prepared loader. After the last batch of an epoch, the next epoch is what remains."""

    base_dataloader: Any
    dl_state_dict: dict[str, Any]
    end_of_dataloader: bool
    iteration: int
    position: Position
    trained_on = False  # a position outlasts a `break` only then, or an evaluation would resume halfway
    iterating = False
    _resuming = False
    _finished = False

    def __iter__(self) -> Iterator[Any]:
        loaders, place = [self.base_dataloader], self.position
        resuming, self._resuming, self._finished = self._resuming, False, False
        stock = super().__iter__  # type: ignore[misc]
        if not resuming:
            place = self.position = Position()
            place.start(loaders)
            batches = stock()
        elif self._has_own_state:
            batches = place.resume(loaders, [self.dl_state_dict], lambda: _started(stock()))
        else:
            batches = place.replay(loaders, stock, by_index=isinstance(self, DataLoaderShard))
        try:
            self.iterating = True
            place.fetching()
            for batch in batches:
                place.batches += 1
                self._finished = self.end_of_dataloader
                yield batch
                place.fetching()
            self._finished = False  # `iteration` has moved on by itself
            place.batches = 0
        finally:
            self.iterating = False
            if not self.trained_on:
                place.batches = 0

    @property
    def _has_own_state(self) -> bool:
        return position.has_own_state(self.base_dataloader)

    @property
    def batches_done(self) -> int:
        return 0 if self._finished else self.position.batches

    @property
    def to_skip(self) -> int:
        """The batches that the next iteration leaves out."""
        return self.position.batches if self._resuming else 0

    def start_anew(self) -> None:
        self.position, self._resuming = Position(), False

    def end_epoch(self, epoch: int) -> None:
        """For a loop that stops taking batches by itself."""
        self.iteration, self._finished = epoch + 1, False
        self.start_anew()

    def save_position(self) -> dict[str, Any]:
        loaders = [self.base_dataloader]
        return {
            "epoch": self.iteration + self._finished,
            "length": _length(self),
            "position": {**vars(self.position), "batches": self.batches_done},
            "generators": loader_rng.of_loaders(loaders),
            "workers": position.have_workers(loaders),
            "state": self.dl_state_dict if self._has_own_state else None,
        }

    def load_position(self, saved: dict[str, Any]) -> None:
        loaders = [self.base_dataloader]
        self.iteration, self.position, self._finished = saved["epoch"], Position(**saved["position"]), False
        self._resuming = self.position.batches > 0
        self.trained_on |= self._resuming
        if self._resuming and (saved["state"] is not None) != self._has_own_state:
            settings.warn("use_stateful_dataloader has changed since the save, so the epoch starts again.")
            return self.start_anew()
        if self._resuming and saved["length"] != _length(self):
            settings.warn(
                f"A loader had {saved['length']} batches per epoch and now has {_length(self)}. It goes on "
                f"after batch {self.position.batches}, so this epoch will repeat or miss some samples."
            )
        if self._has_own_state and saved["state"] is not None:
            self._load_state(saved["state"])
        elif not self._resuming:
            position.start_workers(loaders, saved["workers"])
        loader_rng.set_loaders(loaders, saved["generators"])

    def _load_state(self, state: dict[str, Any]) -> None:
        self.dl_state_dict = state
        if not self._resuming and state.get("_iterator_finished"):
            # Asking builds the finished iterator now, so that the next epoch draws only its own seed.
            load(self.base_dataloader, state)
            with loader_rng.kept():
                self.base_dataloader.state_dict()


class _Shard(Tracked, DataLoaderShard):  # type: ignore[misc]
    pass


class _Dispatcher(Tracked, DataLoaderDispatcher):  # type: ignore[misc]
    pass


def track(loader: Any) -> Any:
    """The same loader as a Tracked, if it is one of Accelerate's own."""
    kind = {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}.get(type(loader))
    if kind is None:
        return loader
    tracked: Any = object.__new__(kind)
    tracked.__dict__ = vars(loader)  # their `__class__` is a property, and cannot be set
    tracked.start_anew()
    if tracked.use_stateful_dataloader:
        # Accelerate has made an iterator already, from a random state that nobody has kept.
        tracked.base_dataloader.load_state_dict({})
    return tracked


def _started(batches: Iterator[Any]) -> Iterator[Any]:
    """A prepared loader does nothing until it is asked for a batch."""
    return chain(list(islice(batches, 1)), batches)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
