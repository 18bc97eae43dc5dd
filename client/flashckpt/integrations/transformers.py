"""A Hugging Face `Trainer` whose checkpoints are flash checkpoints. `save_model` stays as it is.

The Trainer has no public way to save or resume otherwise, so this overrides private steps of its loop.
Names of our own have two underscores, so that they cannot meet those of the Trainer's many subclasses.
"""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState, TrainerState

from flashckpt import options
from flashckpt.integrations import settings
from flashckpt.integrations.accelerate import bare_optimizer, check_supported
from flashckpt.integrations.accelerate_loaders import Tracked, track
from flashckpt.integrations.trainer_saves import TrainerSaves, check_arguments
from flashckpt.options import DISK, MEMORY
from flashckpt.restore.restorer import Restored
from flashckpt.state.rng import RngState

log = logging.getLogger("flashckpt")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes all of `transformers.Trainer`'s arguments, and those below. For another Trainer class, inherit
    from both: `class Mine(Trainer, SFTTrainer)`.

    Args:
        memory_every: the optimizer steps between saves to memory. `save_strategy` says when to save to disk.
        checkpointer_options: keywords for `flashckpt.Checkpointer`.
    """

    state: Any
    resumed: Restored | None = None  # what the last `train` started from

    def __init__(
        self,
        *args: Any,
        memory_every: int = 10,
        checkpointer_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.__memory_every = options.whole_number("memory_every", memory_every, 1)
        self.__options = settings.checked_options(checkpointer_options)
        self.__saves: TrainerSaves | None = None
        self.__has_trained = False
        with ExitStack() as self.__construction:
            super().__init__(*args, **kwargs)

    def _validate_args(self) -> None:
        super()._validate_args()
        check_supported(self.accelerator)
        check_arguments(self.args)
        if self.is_distributed_loading_by_transformers:
            # The constructor goes on to refuse full checkpoints of such a model, which only it cannot make.
            self.args.save_only_model = True
            self.__construction.callback(setattr, self.args, "save_only_model", False)

    def train(
        self,
        resume_from_checkpoint: settings.Path | bool | None = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Resumes from the newest save in `output_dir`, if there is one, unless given False or a folder."""
        if trial is not None:
            settings.warn("The trials of a hyperparameter search get the Trainer's own checkpoints.")
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)
        wanted = resume_from_checkpoint
        self.__wanted = not self.__has_trained if wanted is None else wanted
        self.__has_trained, self.resumed = True, None
        with TrainerSaves(self.args, self.__options) as self.__saves:
            try:
                return super().train(self.__stock_folder(wanted), None, *args, **kwargs)
            finally:
                self.__saves = None

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self.__loader = dataloader if self.__saves is None else track(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Tracked) and dataloader.to_skip:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def __stock_folder(self, wanted: settings.Path | bool | None) -> str | None:
        assert self.__saves
        if (folder := self.__saves.stock_folder(wanted)) is None:
            return None
        if self.is_fsdp_enabled:
            settings.check_pickle_allowed("The Trainer", folder, self.__options)
        self.__wanted = False
        return folder

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, stock: str | None, trial: Any
    ) -> tuple[int, int]:
        start: tuple[int, int] = super()._init_training_state(
            max_steps, steps_per_epoch, epochs, stock, trial
        )
        self.__in_loop = self.__to_disk = False
        self.__pending: dict[str, Any] | None = None
        self.__saved_step = self.state.global_step
        if self.__saves is None:
            return start
        # Earlier than the Trainer would: where to start is known only from a restore of everything.
        self.__prepared = super()._prepare_for_training(max_steps, self.__loader, stock)
        state: dict[str, Any] = {**self.__state(), "rng": None, "trainer": None}
        if self.__wanted is not False:
            self.resumed = self.__saves.restore(state, None if self.__wanted is True else self.__wanted)
        if self.resumed is None:
            return start
        self.__pending, self.__saved_step = state, self.resumed.step
        self.state = TrainerState(**json.loads(state["trainer"]["state"]))
        self.state.compute_steps(self.args, max_steps)
        self.state.init_training_references(self, max_steps, epochs, trial)
        self._load_callback_state()
        log.warning("Resuming at step %d of %d, from %s.", self.resumed.step, max_steps, self.resumed.source)
        return self.__find_place(state["trainer"]["loader"], steps_per_epoch)

    def __find_place(self, saved: dict[str, Any] | None, steps_per_epoch: int) -> tuple[int, int]:
        epoch, steps = divmod(self.state.global_step, steps_per_epoch)
        if not (saved and isinstance(self.__loader, Tracked)):
            return epoch, 0 if self.args.ignore_data_skip else steps * self.args.gradient_accumulation_steps
        self.__loader.load_position(saved)
        if self.args.ignore_data_skip:
            self.__loader.start_anew()
        return self.__loader.iteration, self.__loader.to_skip

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, stock: str | None) -> Any:
        if self.__saves is None:
            return super()._prepare_for_training(max_steps, train_dataloader, stock)
        prepared, self.__prepared = self.__prepared, None
        return prepared

    def _run_epoch(self, **kwargs: Any) -> Any:
        if self.__saves is None:
            return super()._run_epoch(**kwargs)
        if self.resumed:
            kwargs["resume_from_checkpoint"] = self.resumed.folder
            if self.state.global_step >= self.state.max_steps:
                self.control.should_training_stop = True
                return None
        if isinstance(self.__loader, Tracked):
            self.__loader.trained_on = True
            self._load_rng_state(None)  # the loader's replay leaves it as it is
        self.__in_loop = True
        super()._run_epoch(**kwargs)
        self.__in_loop = False
        if isinstance(self.__loader, Tracked) and not self.control.should_training_stop:
            self.__loader.end_epoch(kwargs["epoch"])
        return self.__save_if_due()

    def _load_rng_state(self, checkpoint: str | None) -> Any:
        """The last thing before a resumed run's first step."""
        if not self.resumed:
            return super()._load_rng_state(checkpoint)
        if self.__pending:
            state, self.__pending = self.__pending, None
            RngState().load_state_dict(state["rng"])
            # The next logged loss is the mean since the last one. `train_loss` is of this call alone.
            self._tr_loss += state["trainer"]["loss"].to(self._tr_loss.device)
            self._total_loss_scalar -= self.accelerator.reduce(self._tr_loss, "mean").item()
            self._globalstep_last_logged = state["trainer"]["logged"]
        return None

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self.__saves is None:
            return
        # After an epoch's last step, the save waits for the evaluation and callbacks of the epoch's end.
        tracked = isinstance(self.__loader, Tracked) and self.__loader.position.batches
        over = not self.__loader.batches_done if tracked else float(self.state.epoch or 0).is_integer()
        if not (over or self.control.should_epoch_stop or self.control.should_training_stop):
            self.__save_if_due()

    def _save_checkpoint(self, model: Any, trial: Any) -> Any:
        if self.__saves is None:
            return super()._save_checkpoint(model, trial)
        self.store_flos()
        self.__saves.make_folder(self.state.global_step)
        if self.state.best_global_step == self.state.global_step:
            self.state.best_model_checkpoint = self.__saves.keep_best(
                self.state.global_step, self.model_wrapped
            )
        self.__to_disk = True
        return None if self.__in_loop else self.__save_if_due()

    def __save_if_due(self) -> None:
        assert self.__saves
        step, every = self.state.global_step, self.__memory_every
        last = step > self.__saved_step and (
            self.control.should_training_stop or step >= self.state.max_steps
        )
        if self.__to_disk or last or step // every > self.__saved_step // every:
            storage, self.__to_disk, self.__saved_step = DISK if self.__to_disk else MEMORY, False, step
            self.__saves.save(
                step, {**self.__state(), "rng": RngState(), "trainer": self.__progress()}, storage
            )

    def _load_best_model(self) -> None:
        if not (self.__saves and self.__saves.load_best(self.state, self.model_wrapped)):
            super()._load_best_model()

    def _finalize_training(self, *args: Any) -> Any:
        if self.__saves is None:
            return super()._finalize_training(*args)
        self.__saves.wait()  # callbacks of the training's end expect whole folders
        # With a limit of one, the Trainer would delete every folder but the best, which has only weights.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(*args)
        finally:
            self.args.save_total_limit = limit

    def __state(self) -> dict[str, Any]:
        state = {"optimizer": bare_optimizer(self.optimizer), "scheduler": self.lr_scheduler}
        scaler = {} if self.accelerator.scaler is None else {"scaler": self.accelerator.scaler}
        return {"model": self.model_wrapped, **state, **scaler}

    def __progress(self) -> dict[str, Any]:
        stateful = [
            c for c in (*self.callback_handler.callbacks, self.control) if isinstance(c, ExportableState)
        ]
        callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        return {
            # As one string, so that a growing log does not change the state's layout.
            "state": json.dumps({**vars(self.state), "stateful_callbacks": callbacks}),
            "loss": self._tr_loss,
            "logged": self._globalstep_last_logged,
            "loader": self.__loader.save_position() if isinstance(self.__loader, Tracked) else None,
        }


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer` with flash checkpoints."""
