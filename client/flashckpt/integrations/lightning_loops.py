"""Saves between two turns of Lightning's loops, and resumes there.

Every public hook is in the middle of a turn, and a run resumed from one skips that turn's validation or
plateau scheduler and starts its loader again. So this wraps private steps of the loops, during one `fit`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher

from flashckpt.integrations import loader_rng, position, settings
from flashckpt.integrations.position import Position
from flashckpt.state.loaders import load


class Loops:
    def __init__(self, trainer: Any, restore: Callable[[], bool], between_turns: Callable[[], None]) -> None:
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._restore, self._between_turns = restore, between_turns
        self._position = Position()
        self._states: list[Any] | None = None  # of loaders that have been read one batch ahead
        self._saved: dict[str, Any] | None = None
        self._set_rng: Callable[[], None] = lambda: None
        self.ending = False  # whether this turn was the last
        self._wrappers: list[tuple[Any, str, Callable[..., None]]] = [
            (trainer._checkpoint_connector, "restore_training_state", self._restore_training_state),
            (self._fit, "_load_combined_loader_states", self._before_first_iterator),
            (self._fit, "on_advance_start", self._begin_epoch),
            (self._epoch, "on_run_start", self._begin_batches),
            (self._epoch, "on_advance_end", self._end_batch),
            (self._fit, "on_advance_end", self._end_epoch),
        ]
        for owner, name, wrapper in self._wrappers:
            setattr(owner, name, partial(wrapper, getattr(owner, name)))

    def release(self) -> None:
        for owner, name, _ in self._wrappers:
            delattr(owner, name)

    def data(self) -> dict[str, Any]:
        loaders, others = self._loaders, self._validation_loaders
        return {
            "position": vars(self._position),
            "length": self._fit.max_batches,
            "states": self._states if self._position.batches and self._reads_ahead else self._loader_states(),
            "generators": [loader_rng.of_loaders(loaders), loader_rng.of_loaders(others)],
            "workers": position.have_workers(others),
            "reloaded": self._fit._last_train_dl_reload_epoch,
        }

    def resume(self, data: dict[str, Any], set_rng: Callable[[], None]) -> None:
        self._saved, self._set_rng = data, set_rng
        if not data["position"]["batches"]:
            self._forget_restart()

    @property
    def _loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    @property
    def _validation_loaders(self) -> list[Any]:
        combined = self._epoch.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def _reads_ahead(self) -> bool:
        return self._fit._data_fetcher.length is None

    def _loader_states(self) -> list[Any] | None:
        stateful = all(map(position.has_own_state, self._loaders))
        return [loader.state_dict() for loader in self._loaders] if stateful else None

    def _restore_training_state(self, stock: Callable[[], None]) -> None:
        if not self._restore():
            stock()

    def _before_first_iterator(self, stock: Callable[[], None]) -> None:
        stock()
        self._position.start(self._loaders)

    def _begin_epoch(self, stock: Callable[[], None]) -> None:
        if saved := self._saved:
            self._fit._last_train_dl_reload_epoch = saved["reloaded"]
            if not saved["position"]["batches"]:
                self._saved = None
                self._use_up(saved["states"])
                self._set_draws(saved)
        stock()

    def _begin_batches(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        if self._trainer.current_epoch and not (self._fit.is_resuming or self._epoch.restarting):
            self._position.start(self._loaders)  # Lightning is about to make the iterator
        stock(fetcher)
        if saved := self._saved:
            self._saved = None
            self._forget_restart()
            self._set_draws(saved)
            self._go_back(saved, fetcher)
        self._fetching()

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        stock(fetcher)
        self._position.batches = self._epoch.batch_progress.current.completed
        if not (self._epoch._num_ready_batches_reached() or self._epoch._should_accumulate()):
            self.ending = self._stops
            self._between_turns()
        self._fetching()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        # Lightning also ends an epoch that was cut short. That was saved where it stood.
        if self._epoch._num_ready_batches_reached() or not self._stops:
            self._position.batches = 0
            self.ending = self._stops or 0 <= self._fit.max_epochs <= self._trainer.current_epoch
            self._between_turns()

    @property
    def _stops(self) -> bool:
        early = self._trainer.should_stop and self._fit._can_stop_early
        return bool(early or 0 <= self._fit.max_steps <= self._trainer.global_step)

    def _fetching(self) -> None:
        self._position.fetching()
        if self._reads_ahead:
            self._states = self._loader_states()

    def _forget_restart(self) -> None:
        """Lightning's own resuming makes up for saves in the middle of a turn."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _set_draws(self, saved: dict[str, Any]) -> None:
        position.start_workers(self._validation_loaders, saved["workers"])
        for loaders, generators in zip((self._loaders, self._validation_loaders), saved["generators"]):
            loader_rng.set_loaders(loaders, generators)
        self._set_rng()

    def _use_up(self, states: list[Any] | None) -> None:
        """Between epochs, loaders get their state and are left at its end, as the unbroken run left them."""
        for loader, state in zip(self._loaders, states or ()):
            load(loader, state)
            iter(loader)

    def _go_back(self, saved: dict[str, Any], fetcher: Any) -> None:
        place = self._position = Position(**saved["position"])
        if not isinstance(fetcher, _PrefetchDataFetcher):
            return settings.warn("A training_step that takes dataloader_iter starts its loader again.")
        if saved["length"] != self._fit.max_batches:
            settings.warn(
                f"An epoch had {saved['length']} batches and now has {self._fit.max_batches}. It goes on "
                f"after batch {place.batches}, so this epoch will repeat or miss some samples."
            )
        if saved["states"] and self._loader_states():
            place.resume(self._loaders, saved["states"], partial(iter, fetcher))
        else:
            place.replay(self._loaders, partial(iter, fetcher), by_index=True)
        fetcher.fetched = place.batches
        return None
