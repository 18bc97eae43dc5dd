"""Decides when a Hugging Face Trainer saves, what a save holds, and where a resumed run starts."""

import json
import logging
import os
from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import ExportableState, TrainerState

from flashckpt.integrations import experiments, trainer_settings
from flashckpt.integrations.accelerate import own_optimizers
from flashckpt.integrations.accelerate_loaders import TrackedLoader, track
from flashckpt.integrations.private import transformers as private
from flashckpt.integrations.private.transformers import RunningLoss, StartingPoint
from flashckpt.integrations.save_folders import AnyPath
from flashckpt.integrations.state_keys import numbered_keys
from flashckpt.integrations.trainer_files import TrainerFiles
from flashckpt.integrations.trainer_saves import TrainerSaves
from flashckpt.options import DISK, MEMORY
from flashckpt.state.rng import RngState
from flashckpt_proto.errors import MismatchError

log = logging.getLogger("flashckpt")


class TrainerLoop:
    """Saves and resumes during one call of `train`. These are the `LoopHooks` that the Trainer's loop calls.

    Args:
        resume: True for the newest save, a save's folder, or False to restore nothing.

    Attributes:
        has_save: whether this call has made a save, or restored one.
    """

    def __init__(self, trainer: Any, saves: TrainerSaves, memory_every: int, resume: AnyPath | bool) -> None:
        self._trainer, self._saves = trainer, saves
        self._memory_every, self._resume = memory_every, resume
        self.loader: Any = None
        self.has_save = False
        self._settings = ""
        self._last_saved_step = 0
        self._in_epoch = False
        self._disk_save_requested = False
        self._unfinished_restore: dict[str, Any] | None = None  # the restored state, until `finish_restore`

    @property
    def resumed_folder(self) -> str | None:
        """The folder of the save that was restored, or None if none was."""
        return self._trainer.resumed.folder if self._trainer.resumed else None

    def set_loader(self, loader: Any) -> None:
        self.loader = track(loader)

    def restore(self, max_steps: int, steps_per_epoch: int, epochs: int) -> StartingPoint | None:
        """Restores the save to resume from, and returns where in the data to start.

        Returns None without a save.

        With `auto_find_batch_size` the Trainer may start its loop several times, and calls this each time.
        """
        trainer = self._trainer
        self._in_epoch = self._disk_save_requested = False
        self._unfinished_restore, self._last_saved_step = None, trainer.state.global_step
        self._files = TrainerFiles(trainer, self._saves.internals, omits_frozen=self._saves.omits_frozen)
        self._settings = self._settings or trainer_settings.settings_of(trainer)
        self._saves.internals.note_frozen_weights(self._live_objects())
        if self._resume is False:
            return None
        # A key whose value is None is filled with whatever was saved there.
        state: dict[str, Any] = {**self._live_objects(), "rng": None, "trainer": None}
        try:
            resumed = trainer.resumed = self._saves.restore(
                state, None if self._resume is True else self._resume
            )
        except MismatchError as error:
            if self._resume is True:
                advice = f"If {self._saves.directory} holds another experiment, {trainer_settings.AFRESH}."
                error.args = (f"{error} {advice}",)
            raise
        if resumed is None:
            return None
        self._unfinished_restore, self._last_saved_step, self.has_save = state, resumed.step, True
        changed = experiments.differences(saved_settings := state["trainer"].get("settings"), self._settings)
        if self._resume is True:  # a folder that the script names starts a branch with its own settings
            self._settings = experiments.carried_on(saved_settings, self._settings)
        if trainer.args.should_save:
            experiments.warn_if_surprising(
                self._saves.directory if self._resume is True else os.fspath(self._resume),
                resumed.step,
                changed,
                is_finished=resumed.step >= max_steps,
                afresh=trainer_settings.AFRESH,
            )
        trainer.state = TrainerState(**json.loads(state["trainer"]["state"]))
        if best := trainer.state.best_model_checkpoint:
            trainer.state.best_model_checkpoint = self._saves.find_best(best)
            if trainer.state.best_model_checkpoint is None:
                trainer.state.best_metric = trainer.state.best_global_step = None
        trainer.state.compute_steps(trainer.args, max_steps)
        trainer.state.init_training_references(trainer, max_steps, epochs, None)
        private.restore_callback_states(trainer)
        log.warning("Resuming at step %d of %d, from %s.", resumed.step, max_steps, resumed.source)
        return self._restore_loader(state["trainer"]["loader"], steps_per_epoch)

    def finish_restore(self) -> None:
        """Restores the random state and the running loss, once.

        Until just before its first step, the Trainer draws random numbers and resets that loss.
        """
        state, self._unfinished_restore = self._unfinished_restore, None
        if state:
            RngState().load_state_dict(state["rng"])
            progress = state["trainer"]
            private.restore_running_loss(self._trainer, RunningLoss(progress["loss"], progress["logged"]))

    def run_epoch(self, epoch: int, stock_run_epoch: Callable[[], object]) -> None:
        """Runs one epoch, and makes the save that is due after its evaluation and callbacks."""
        trainer = self._trainer
        if trainer.resumed and trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True  # a finished run trains no more
            return
        if isinstance(self.loader, TrackedLoader):
            self.loader.trained_on = True
            self.finish_restore()  # already, because this loader skips without changing the random state
        self._in_epoch = True
        stock_run_epoch()
        self._in_epoch = False
        if isinstance(self.loader, TrackedLoader) and not trainer.control.should_training_stop:
            self.loader.end_epoch(epoch)
        self._save_if_due()

    def skips_by_itself(self, loader: Any) -> bool:
        """Returns whether the loader leaves out the used batches, so that the Trainer must not."""
        return isinstance(loader, TrackedLoader) and loader.batches_to_skip > 0

    def request_disk_save(self) -> None:
        """Takes the place of the Trainer's own save. Inside an epoch, ours waits for the end of the step."""
        trainer, step = self._trainer, self._trainer.state.global_step
        trainer.store_flos()
        folder = self._saves.make_folder(step)
        if trainer.state.best_global_step == step:
            trainer.state.best_model_checkpoint = folder
        self._files.begin(folder)
        self._disk_save_requested = True
        if not self._in_epoch:
            self._save_if_due()

    def after_step(self) -> None:
        """Makes the save that is due, unless the epoch ends here. `run_epoch` makes that one."""
        control = self._trainer.control
        if not (self._epoch_is_over() or control.should_epoch_stop or control.should_training_stop):
            self._save_if_due()

    def wait_for_saves(self) -> None:
        """Waits for the disk, because the callbacks of the training's end expect whole folders."""
        self._saves.wait()

    def load_best_model(self) -> bool:
        """Loads the best weights. Returns False if the stock Trainer wrote them, and so must load them."""
        return self._saves.load_best(self._trainer.state.best_model_checkpoint, self._trainer.model_wrapped)

    def _restore_loader(self, saved: dict[str, Any] | None, steps_per_epoch: int) -> StartingPoint:
        """Gives the loader its saved position. Without one, it follows from the step."""
        args = self._trainer.args
        if saved and isinstance(self.loader, TrackedLoader):
            self.loader.load_position(saved)
            if args.ignore_data_skip:
                self.loader.reset_position()
            return StartingPoint(self.loader.iteration, self.loader.batches_to_skip)
        epoch, steps = divmod(self._trainer.state.global_step, steps_per_epoch)
        return StartingPoint(epoch, 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps)

    def _epoch_is_over(self) -> bool:
        """Returns whether the last batch has been used. The Trainer's fraction of an epoch is second best."""
        if isinstance(self.loader, TrackedLoader) and self.loader.position.batches:
            return self.loader.batches_done == 0
        return float(self._trainer.state.epoch or 0).is_integer()

    def _save_if_due(self) -> None:
        """Saves to disk if that was requested, or else to memory at the interval and after the last step."""
        trainer, every = self._trainer, self._memory_every
        step = trainer.state.global_step
        is_ending = trainer.control.should_training_stop or step >= trainer.state.max_steps
        interval_passed = step // every > self._last_saved_step // every
        if self._disk_save_requested:
            storage = DISK
        elif interval_passed or (is_ending and step > self._last_saved_step):
            storage = MEMORY
        else:
            return
        self._disk_save_requested, self._last_saved_step = False, step
        progress = self._progress()
        state = {**self._live_objects(), "rng": RngState(), "trainer": progress}
        self._saves.save(trainer.state, state, storage, self._files.attachments(progress["state"]))
        self.has_save = True

    def _live_objects(self) -> dict[str, Any]:
        """Returns the part of the state that a restore fills in place."""
        trainer = self._trainer
        objects = {
            "model": trainer.model_wrapped,
            **numbered_keys("optimizer", own_optimizers([trainer.optimizer])),
            "scheduler": trainer.lr_scheduler,
        }
        if trainer.accelerator.scaler is not None:
            objects["scaler"] = trainer.accelerator.scaler
        return objects

    def _progress(self) -> dict[str, Any]:
        """Returns the Trainer's state with its callbacks', the running loss and the loader's position."""
        trainer = self._trainer
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        callback_states = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        loss = private.running_loss(trainer)
        return {
            # It is one string, so that a growing log does not change the state's layout.
            "state": json.dumps({**vars(trainer.state), "stateful_callbacks": callback_states}),
            "settings": self._settings,
            "loss": loss.total,
            "logged": loss.since_step,
            "loader": self.loader.save_position() if isinstance(self.loader, TrackedLoader) else None,
        }
