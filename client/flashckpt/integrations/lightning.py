"""Provides a Lightning callback that saves to memory often and to disk now and then, and resumes `fit`."""

from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import BaseFinetuning, Checkpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, SingleDeviceXLAStrategy, XLAStrategy
from lightning.pytorch.utilities import rank_zero_info

from flashckpt import options
from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations import experiments, lightning_state
from flashckpt.integrations.lightning_best import follow_replaced_files
from flashckpt.integrations.lightning_loops import LoopTracker
from flashckpt.integrations.save_folders import AnyPath
from flashckpt.integrations.user_errors import checked_options, warn
from flashckpt.options import DISK, MEMORY
from flashckpt.restore.records import Restored
from flashckpt.state.rng import RngState
from flashckpt_proto.errors import UsageError

_SETTINGS = "flashckpt_settings"  # beside the keys of Lightning's checkpoint


class FlashCheckpoint(Checkpoint):  # type: ignore[misc]
    """A callback that saves and resumes `fit`. It takes the place of the default `ModelCheckpoint`.

    Args:
        dirpath: the run's folder. `fit` resumes from its newest save, if it has one.
        memory_every: the number of optimizer steps between saves to memory.
        disk_every: the number of optimizer steps between saves to disk. The end of `fit` is saved there too.
        checkpointer_options: keywords for `flashckpt.Checkpointer`, such as `keep_last`.
    """

    def __init__(
        self,
        dirpath: AnyPath,
        *,
        memory_every: int = 10,
        disk_every: int = 500,
        **checkpointer_options: Any,
    ) -> None:
        self.dirpath = dirpath
        self.resumed: Restored | None = None  # what the last `fit` started from
        self._memory_every = options.whole_number("memory_every", memory_every, 1)
        self._disk_every = options.whole_number("disk_every", disk_every, 1)
        self._options = checked_options(checkpointer_options)
        # These two exist only during `fit`.
        self._checkpointer: Checkpointer | None = None
        self._tracker: LoopTracker | None = None
        self._last_saved_step = self._last_disk_step = 0
        self._settings = "{}"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | XLAStrategy | SingleDeviceXLAStrategy):
            raise UsageError(f"FlashCheckpoint does not support {type(trainer.strategy).__name__}.")
        callbacks = trainer.callbacks
        if sum(isinstance(callback, FlashCheckpoint) for callback in callbacks) > 1:
            raise UsageError("A Trainer takes only one FlashCheckpoint.")
        if any(isinstance(callback, BaseFinetuning) for callback in callbacks):
            raise UsageError(
                "FlashCheckpoint cannot resume a run whose optimizer gains groups by finetuning."
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.fast_dev_run:
            self._checkpointer = Checkpointer(self.dirpath, **self._options)
            self._tracker = LoopTracker(
                trainer, partial(self._restore, trainer), partial(self._save_if_due, trainer)
            )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._last_saved_step = self._last_disk_step = trainer.global_step

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._checkpointer:
            self._checkpointer.wait()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if checkpointer := self._detach():
            checkpointer.close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        # As after a crash, nothing waits for the other ranks, and the memory stays for the restart.
        if checkpointer := self._detach():
            checkpointer.abort()

    def _detach(self) -> Checkpointer | None:
        """Stops following the loops, and returns the Checkpointer for the caller to end."""
        if self._tracker:
            self._tracker.detach()
        checkpointer, self._checkpointer, self._tracker = self._checkpointer, None, None
        return checkpointer

    def _restore(self, trainer: pl.Trainer) -> bool:
        """Restores the newest save, and returns whether there was one."""
        assert self._checkpointer and self._tracker
        self.resumed, self._settings = None, lightning_state.settings_of(trainer)
        if trainer.global_step:  # a second `fit` goes on from what the process has
            return False
        # A key whose value is None is filled with whatever was saved there.
        state: dict[str, Any] = {
            **lightning_state.model_and_optimizers(trainer),
            "rng": None,
            "lightning": None,
            "data": None,
        }
        self.resumed = self._checkpointer.restore(state, strict=trainer.lightning_module.strict_loading)
        if self.resumed is None:
            return False
        if trainer.ckpt_path:
            warn(
                f"Resuming from step {self.resumed.step} in {self._checkpointer.directory}, and not from "
                "ckpt_path. To start from that, give FlashCheckpoint a new folder."
            )
        rank_zero_info(f"Resuming at step {self.resumed.step}, from {self.resumed.source}.")
        saved_settings = state["lightning"].pop(_SETTINGS, None)
        changed = experiments.differences(saved_settings, self._settings)
        self._settings = experiments.carried_on(saved_settings, self._settings)
        lightning_state.load_rest(trainer, state["lightning"])
        follow_replaced_files(trainer)
        if trainer.is_global_zero:
            is_finished = (
                0 <= trainer.max_steps <= self.resumed.step
                or 0 < (trainer.max_epochs or 0) <= trainer.current_epoch
            )
            afresh = "give FlashCheckpoint another folder"
            directory = self._checkpointer.directory
            experiments.warn_if_surprising(
                directory, self.resumed.step, changed, is_finished=is_finished, afresh=afresh
            )
        self._tracker.resume_at(state["data"], state["rng"])
        return True

    def _save_if_due(self, trainer: pl.Trainer, *, is_last: bool) -> None:
        """Saves if a multiple of an interval has been reached.

        With several optimizers, steps jump past it.
        """
        assert self._checkpointer and self._tracker
        step = trainer.global_step
        if is_last or step // self._disk_every > self._last_disk_step // self._disk_every:
            storage, self._last_disk_step = DISK, step
        elif step // self._memory_every > self._last_saved_step // self._memory_every:
            storage = MEMORY
        else:
            return
        self._last_saved_step = step
        state = {
            **lightning_state.model_and_optimizers(trainer),
            "rng": RngState(),
            "lightning": {**lightning_state.dump_rest(trainer), _SETTINGS: self._settings},
            "data": self._tracker.data_state(),
        }
        self._checkpointer.save_checkpoint(step, state, storage)
