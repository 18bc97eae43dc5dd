"""Overrides the private steps of the Hugging Face Trainer's loop, and turns them into calls of `LoopHooks`.

The Trainer has no public way to save or resume in another format.
"""

from abc import ABCMeta
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import transformers

from flashckpt.integrations.private.checks import ClassNames, check_names

SUPPORTED = "Transformers 5.27"
NAMES = (
    ClassNames(
        "transformers:Trainer",
        methods=(
            "_finalize_training",
            "_init_training_state",
            "_load_best_model",
            "_load_callback_state",
            "_load_rng_state",
            "_maybe_log_save_evaluate",
            "_prepare_for_training",
            "_run_epoch",
            "_save",
            "_save_checkpoint",
            "_validate_args",
            "get_resumed_dataloader",
            "set_initial_training_values",
        ),
        fields=(
            "_globalstep_last_logged",
            "_total_loss_scalar",
            "_tr_loss",
            "is_distributed_loading_by_transformers",
        ),
    ),
)
check_names(NAMES, SUPPORTED, transformers.__version__)


class StartingPoint(NamedTuple):
    """The place in the data where training starts."""

    epoch: int
    batches_to_skip: int


class LoopHooks(Protocol):
    """What `HookedTrainer` calls during `train`, roughly in this order. `trainer_loop` explains each."""

    loader: Any

    @property
    def resumed_folder(self) -> str | None: ...
    def set_loader(self, loader: Any) -> None: ...
    def restore(self, max_steps: int, steps_per_epoch: int, epochs: int) -> StartingPoint | None: ...
    def run_epoch(self, epoch: int, stock_run_epoch: Callable[[], object]) -> None: ...
    def skips_by_itself(self, loader: Any) -> bool: ...
    def finish_restore(self) -> None: ...
    def request_disk_save(self) -> None: ...
    def after_step(self) -> None: ...
    def wait_for_saves(self) -> None: ...
    def load_best_model(self) -> bool: ...


class _HookedSave(transformers.Trainer):  # type: ignore[misc]
    """Takes the place of the Trainer's own save, after all that its subclasses do around that."""

    _flashckpt_hooks: LoopHooks | None = None

    def _save_checkpoint(self, model: Any, trial: Any) -> Any:
        if hooks := self._flashckpt_hooks:
            return hooks.request_disk_save()
        return super()._save_checkpoint(model, trial)


class _HookedSaveComesLast(ABCMeta):
    """Orders a class's bases so that those of `class Mine(Trainer, SFTTrainer)` come before `_HookedSave`."""

    def mro(cls) -> list[type]:
        order = [base for base in super().mro() if base is not _HookedSave]
        order.insert(order.index(transformers.Trainer), _HookedSave)
        return order


class HookedTrainer(_HookedSave, metaclass=_HookedSaveComesLast):
    """A Trainer that calls `_flashckpt_hooks`, and is the stock Trainer while that is None.

    The names that it adds have a prefix or two underscores, so that they cannot collide with those of the
    Trainer's many subclasses.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as self.__after_construction:
            super().__init__(*args, **kwargs)

    def _flashckpt_validate(self) -> None:
        """Refuses unsupported arguments. The constructor calls this before it acts on them."""

    def _validate_args(self) -> None:
        super()._validate_args()
        self._flashckpt_validate()
        if self.is_distributed_loading_by_transformers:
            # The constructor goes on to refuse full checkpoints of a model that was sharded as it loaded,
            # because the stock Trainer cannot make them. We can, so it is told that none will be made.
            self.args.save_only_model = True
            self.__after_construction.callback(setattr, self.args, "save_only_model", False)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if hooks := self._flashckpt_hooks:
            hooks.set_loader(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, stock_folder: str | None, trial: Any
    ) -> tuple[int, int]:
        stock_start: tuple[int, int] = super()._init_training_state(
            max_steps, steps_per_epoch, epochs, stock_folder, trial
        )
        if not (hooks := self._flashckpt_hooks):
            return stock_start
        # The Trainer would wrap the model and make the optimizer only after this step. But this step must say
        # where to start, and only a restore into the model and the optimizer tells that.
        self.__prepared = super()._prepare_for_training(max_steps, hooks.loader, stock_folder)
        start = hooks.restore(max_steps, steps_per_epoch, epochs)
        return stock_start if start is None else start

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, stock_folder: str | None) -> Any:
        if not self._flashckpt_hooks:
            return super()._prepare_for_training(max_steps, train_dataloader, stock_folder)
        prepared, self.__prepared = self.__prepared, None
        return prepared

    def _run_epoch(self, **kwargs: Any) -> Any:
        if not (hooks := self._flashckpt_hooks):
            return super()._run_epoch(**kwargs)
        if hooks.resumed_folder is not None:  # or the Trainer would not skip the batches that were used
            kwargs["resume_from_checkpoint"] = hooks.resumed_folder
        return hooks.run_epoch(kwargs["epoch"], partial(super()._run_epoch, **kwargs))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if (hooks := self._flashckpt_hooks) and hooks.skips_by_itself(dataloader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> Any:
        """The Trainer calls this just before the first step of a resumed run."""
        if (hooks := self._flashckpt_hooks) and hooks.resumed_folder is not None:
            return hooks.finish_restore()
        return super()._load_rng_state(checkpoint)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if hooks := self._flashckpt_hooks:
            hooks.after_step()

    def _load_best_model(self) -> None:
        if not (self._flashckpt_hooks and self._flashckpt_hooks.load_best_model()):
            super()._load_best_model()

    def _finalize_training(self, *args: Any) -> Any:
        if not (hooks := self._flashckpt_hooks):
            return super()._finalize_training(*args)
        hooks.wait_for_saves()
        # With a limit of one, the Trainer would delete every folder but the best, and with them the run's
        # end.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(*args)
        finally:
            self.args.save_total_limit = limit


def overrides_saving(trainer: Any) -> bool:
    """Returns whether a subclass has its own way to write a model."""
    return any(
        getattr(getattr(trainer, name), "__func__", None) is not getattr(transformers.Trainer, name)
        for name in ("save_model", "_save")
    )


def save_model_for_checkpoint(trainer: Any, folder: str) -> None:
    trainer.save_model(folder, _internal_call=True)


class RunningLoss(NamedTuple):
    """The losses that have not been logged yet."""

    total: torch.Tensor
    since_step: int


def running_loss(trainer: Any) -> RunningLoss:
    return RunningLoss(trainer._tr_loss, trainer._globalstep_last_logged)


def restore_running_loss(trainer: Any, saved: RunningLoss) -> None:
    """Makes the next logged loss the mean since the last one, as in an unbroken run."""
    trainer._tr_loss += saved.total.to(trainer._tr_loss.device)
    trainer._globalstep_last_logged = saved.since_step
    # The `train_loss` that `train` returns is a mean over this call alone, and must not include them.
    trainer._total_loss_scalar -= trainer.accelerator.reduce(trainer._tr_loss, "mean").item()


def restore_callback_states(trainer: Any) -> None:
    """Gives the callbacks their state from `trainer.state`, if the training arguments ask for that."""
    trainer._load_callback_state()
