"""Finds the moments to save between two iterations of Lightning's loops, and resumes the data there.

Every public hook of Lightning is in the middle of an iteration. A run that resumes from there skips that
iteration's validation or plateau scheduler, and starts its loader again. So this wraps private steps of the
loops for the length of one `fit`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from flashckpt.integrations import loader_rng
from flashckpt.integrations.epoch_position import EpochPosition
from flashckpt.integrations.loaders import has_own_state, start_workers, workers_running
from flashckpt.integrations.private.lightning import FitLoops, set_batches_fetched, takes_batches_itself
from flashckpt.integrations.user_errors import warn
from flashckpt.state.loaders import load
from flashckpt.state.rng import RngState


class SaveIfDue(Protocol):
    """Is called wherever a save could be made. `is_last` is true if `fit` ends there."""

    def __call__(self, *, is_last: bool) -> None: ...


class LoopTracker:
    """Follows the loops of one `fit`. It knows the position in the data, and can go back to a saved one.

    Args:
        restore: is called where Lightning would restore its own checkpoint. If it returns False, Lightning
            does. Otherwise it has called `resume_at`.
        save_if_due: is called after each optimizer step, once its validation and schedulers are done.
    """

    def __init__(self, trainer: Any, restore: Callable[[], bool], save_if_due: SaveIfDue) -> None:
        self._trainer, self._loops = trainer, FitLoops(trainer)
        self._restore, self._save_if_due = restore, save_if_due
        self._position = EpochPosition()
        self._states_before_read_ahead: list[Any] | None = None
        # These come from a restore, and wait for the loops to reach the place where they apply.
        self._saved_data: dict[str, Any] | None = None
        self._saved_rng: dict[str, Any] = {}
        self._loops.wrap_steps(
            restore_training_state=self._restore_training_state,
            load_loader_states=self._before_first_iterator,
            start_epoch=self._start_epoch,
            start_batches=self._start_batches,
            end_batch=self._end_batch,
            end_epoch=self._end_epoch,
        )

    def detach(self) -> None:
        """Gives Lightning its own steps back."""
        self._loops.unwrap_steps()

    def data_state(self) -> dict[str, Any]:
        """Returns what a save holds of the training and validation loaders."""
        train, validation = self._loops.train_loaders, self._loops.validation_loaders
        has_read_ahead = self._position.batches > 0 and self._loops.reads_ahead
        return {
            "position": vars(self._position),
            "length": self._loops.batches_per_epoch,
            "states": self._states_before_read_ahead if has_read_ahead else self._loader_states(),
            "generators": [loader_rng.get_loader_state(train), loader_rng.get_loader_state(validation)],
            "workers": workers_running(validation),
            "reloaded": self._loops.last_reload_epoch,
        }

    def resume_at(self, data_state: dict[str, Any], rng_state: dict[str, Any]) -> None:
        """Has the loops go on from a saved `data_state()` and the state of a `RngState`.

        Both are applied only when the epoch starts, because Lightning draws random numbers until then.
        """
        self._saved_data, self._saved_rng = data_state, rng_state
        if _is_between_epochs(data_state):
            self._loops.clear_restarting()

    def _restore_training_state(self, stock_step: Callable[[], None]) -> None:
        if not self._restore():
            stock_step()

    def _before_first_iterator(self, stock_step: Callable[[], None]) -> None:
        """Records the first epoch's start. Lightning makes that iterator early, right after this step."""
        stock_step()
        self._position.record_epoch_start(self._loops.train_loaders)

    def _start_epoch(self, stock_step: Callable[[], None]) -> None:
        """Applies a save that was made between two epochs."""
        if saved := self._saved_data:
            self._loops.last_reload_epoch = saved["reloaded"]
            if _is_between_epochs(saved):
                self._saved_data = None
                self._load_finished_loaders(saved["states"] or [])
                self._restore_generators(saved)
        stock_step()

    def _start_batches(self, stock_step: Callable[[Any], None], fetcher: Any) -> None:
        """Records the epoch's start, or applies a save that was made in the middle of the epoch."""
        if self._trainer.current_epoch > 0 and not self._loops.restarting:
            self._position.record_epoch_start(self._loops.train_loaders)  # the step makes the iterator
        stock_step(fetcher)
        if saved := self._saved_data:
            self._saved_data = None
            self._loops.clear_restarting()
            self._restore_generators(saved)
            self._skip_used_batches(saved, fetcher)
        self._before_fetch()

    def _end_batch(self, stock_step: Callable[[Any], None], fetcher: Any) -> None:
        """Offers a save, unless gradients are accumulating or `_end_epoch` is about to."""
        stock_step(fetcher)
        self._position.batches = self._loops.batches_completed
        if not (self._loops.at_last_batch or self._loops.accumulating_gradients):
            self._save_if_due(is_last=self._is_stopping())
        self._before_fetch()

    def _end_epoch(self, stock_step: Callable[[], None]) -> None:
        """Offers a save. Lightning also ends an epoch that was cut short, which `_end_batch` has saved."""
        stock_step()
        if self._loops.at_last_batch or not self._is_stopping():
            self._position.batches = 0
            was_last_epoch = 0 <= self._trainer.max_epochs <= self._trainer.current_epoch
            self._save_if_due(is_last=was_last_epoch or self._is_stopping())

    def _is_stopping(self) -> bool:
        """Returns whether `fit` ends now, by early stopping or at `max_steps`. That is -1 for no limit."""
        stops_early = self._trainer.should_stop and self._loops.can_stop_early
        return bool(stops_early or 0 <= self._trainer.max_steps <= self._trainer.global_step)

    def _before_fetch(self) -> None:
        """Records what the next fetch will change.

        If Lightning reads ahead, that fetch leaves the loaders one batch past the next save. So that save
        needs their states of now.
        """
        self._position.record_fetch()
        if self._loops.reads_ahead:
            self._states_before_read_ahead = self._loader_states()

    def _loader_states(self) -> list[Any] | None:
        """Returns the training loaders' own states, or None unless all have one."""
        loaders = self._loops.train_loaders
        return [loader.state_dict() for loader in loaders] if all(map(has_own_state, loaders)) else None

    def _restore_generators(self, saved: dict[str, Any]) -> None:
        """Sets the loaders' generators and the global ones to what they were at the save."""
        train_state, validation_state = saved["generators"]
        start_workers(self._loops.validation_loaders, saved["workers"])
        loader_rng.set_loader_state(self._loops.train_loaders, train_state)
        loader_rng.set_loader_state(self._loops.validation_loaders, validation_state)
        RngState().load_state_dict(self._saved_rng)

    def _load_finished_loaders(self, states: list[Any]) -> None:
        """Loads states from the end of an epoch, and leaves the loaders there, as in an unbroken run."""
        for loader, state in zip(self._loops.train_loaders, states):
            load(loader, state)
            iter(loader)

    def _skip_used_batches(self, saved: dict[str, Any], fetcher: Any) -> None:
        """Makes the fetcher's next batch the one that follows the save."""
        position = self._position = EpochPosition(**saved["position"])
        loaders, length = self._loops.train_loaders, self._loops.batches_per_epoch
        if not takes_batches_itself(fetcher):
            warn("A training_step that takes dataloader_iter starts its loader again.")
            return
        if saved["length"] != length:
            warn(
                f"An epoch had {saved['length']} batches and now has {length}. It goes on "
                f"after batch {position.batches}, so this epoch will repeat or miss some samples."
            )
        if saved["states"] and self._loader_states():
            position.resume_from_states(loaders, saved["states"], partial(iter, fetcher))
        else:
            position.resume_by_replay(loaders, partial(iter, fetcher), by_index=True)
        set_batches_fetched(fetcher, position.batches)


def _is_between_epochs(data_state: dict[str, Any]) -> bool:
    return not data_state["position"]["batches"]
