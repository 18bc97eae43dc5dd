"""A Lightning callback that saves to memory often, to disk now and then, and resumes `fit` by itself."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import BaseFinetuning, Checkpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, SingleDeviceXLAStrategy, XLAStrategy
from lightning.pytorch.utilities import rank_zero_info

from flashckpt import options
from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations import lightning_state, settings
from flashckpt.integrations.lightning_loops import Loops
from flashckpt.options import DISK, MEMORY
from flashckpt.restore.restorer import Restored
from flashckpt.state.rng import RngState
from flashckpt_proto.errors import UsageError


class FlashCheckpoint(Checkpoint):  # type: ignore[misc]
    """Give it to the `Trainer` as a callback. It takes the place of the default `ModelCheckpoint`.

    Args:
        dirpath: the run's folder. `fit` resumes from its newest save, if it has one.
        memory_every: the optimizer steps between saves to memory.
        disk_every: those between saves to disk. The end of `fit` is saved to disk too.
        checkpointer_options: keywords for `flashckpt.Checkpointer`, such as `keep_last`.
    """

    def __init__(
        self,
        dirpath: settings.Path,
        *,
        memory_every: int = 10,
        disk_every: int = 500,
        **checkpointer_options: Any,
    ) -> None:
        self.dirpath = dirpath
        self.resumed: Restored | None = None  # what the last `fit` started from
        self._memory_every = options.whole_number("memory_every", memory_every, 1)
        self._disk_every = options.whole_number("disk_every", disk_every, 1)
        self._options = settings.checked_options(checkpointer_options)
        self._run: Checkpointer | None = None
        self._loops: Loops | None = None
        self._saved_step = self._disk_step = 0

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
            self._run = Checkpointer(self.dirpath, **self._options)
            self._loops = Loops(trainer, lambda: self._restore(trainer), lambda: self._save_if_due(trainer))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._saved_step = self._disk_step = trainer.global_step

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run:
            self._run.wait()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if run := self._detach():
            run.close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if run := self._detach():
            settings.leave(run)

    def _detach(self) -> Checkpointer | None:
        if self._loops:
            self._loops.release()
        run, self._run, self._loops = self._run, None, None
        return run

    def _restore(self, trainer: pl.Trainer) -> bool:
        assert self._run and self._loops
        self.resumed = None
        if trainer.global_step:  # a second `fit` goes on from what the process has
            return False
        state: dict[str, Any] = {
            **lightning_state.live(trainer),
            "rng": None,
            "lightning": None,
            "data": None,
        }
        self.resumed = self._run.restore(state)
        if self.resumed is None:
            return False
        if trainer.ckpt_path:
            settings.warn(
                f"Resuming from step {self.resumed.step} in {self._run.directory}, and not from ckpt_path. "
                "To start from that, give FlashCheckpoint a new folder."
            )
        rank_zero_info(f"Resuming at step {self.resumed.step}, from {self.resumed.source}.")
        lightning_state.load(trainer, state["lightning"])
        self._loops.resume(state["data"], lambda: RngState().load_state_dict(state["rng"]))
        return True

    def _save_if_due(self, trainer: pl.Trainer) -> None:
        assert self._run and self._loops
        step = trainer.global_step
        to_disk = step // self._disk_every > self._disk_step // self._disk_every or self._loops.ending
        if not (to_disk or step // self._memory_every > self._saved_step // self._memory_every):
            return
        self._saved_step, self._disk_step = step, step if to_disk else self._disk_step
        rest = {"rng": RngState(), "lightning": lightning_state.dump(trainer), "data": self._loops.data()}
        self._run.save_checkpoint(
            step, {**lightning_state.live(trainer), **rest}, DISK if to_disk else MEMORY
        )
