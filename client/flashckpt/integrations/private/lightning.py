"""Reaches into Lightning's private classes: the loops of `fit`, and the checkpoint connector."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning
from lightning.pytorch.loops import fetchers

from flashckpt.integrations.private.checks import ClassNames, check_names

SUPPORTED = "Lightning 2.6"
NAMES = (
    ClassNames("lightning.pytorch:Trainer", fields=("fit_loop", "_checkpoint_connector")),
    ClassNames(
        "lightning.pytorch.loops.fit_loop:_FitLoop",
        methods=(
            "_can_stop_early",
            "_load_combined_loader_states",
            "is_resuming",
            "on_advance_end",
            "on_advance_start",
            "on_iteration_done",
        ),
        fields=(
            "_combined_loader",
            "_data_fetcher",
            "_last_train_dl_reload_epoch",
            "epoch_loop",
            "max_batches",
        ),
    ),
    ClassNames(
        "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop",
        methods=(
            "_num_ready_batches_reached",
            "_should_accumulate",
            "on_advance_end",
            "on_iteration_done",
            "on_run_start",
            "restarting",
        ),
        fields=("batch_progress", "val_loop"),
    ),
    ClassNames(
        "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop",
        methods=("on_iteration_done",),
        fields=("_combined_loader",),
    ),
    ClassNames("lightning.pytorch.loops.fetchers:_PrefetchDataFetcher", fields=("fetched", "length")),
    ClassNames(
        "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector",
        methods=(
            "dump_checkpoint",
            "restore_callbacks",
            "restore_datamodule",
            "restore_loops",
            "restore_lr_schedulers",
            "restore_model",
            "restore_precision_plugin_state",
            "restore_training_state",
        ),
        fields=("_loaded_checkpoint",),
    ),
    ClassNames(
        "lightning.pytorch.strategies:Strategy",
        methods=("lightning_module_state_dict", "load_model_state_dict", "optimizer_state"),
    ),
    # Under DDP a script's own sampler lies in here, and `loader_rng` follows this field to its generator.
    ClassNames("lightning.fabric.utilities.distributed:_DatasetSamplerWrapper", fields=("_sampler",)),
)
check_names(NAMES, SUPPORTED, lightning.__version__)


class FitLoops:
    """A view of one Trainer's three loops: over the epochs, over an epoch's batches, and for validation."""

    def __init__(self, trainer: Any) -> None:
        self._connector = trainer._checkpoint_connector
        self._epochs = trainer.fit_loop
        self._batches = trainer.fit_loop.epoch_loop
        self._validation = trainer.fit_loop.epoch_loop.val_loop
        self._wrapped: list[tuple[Any, str]] = []

    def wrap_steps(
        self,
        *,
        restore_training_state: Callable[..., None],
        load_loader_states: Callable[..., None],
        start_epoch: Callable[..., None],
        start_batches: Callable[..., None],
        end_batch: Callable[..., None],
        end_epoch: Callable[..., None],
    ) -> None:
        """Has Lightning call these in place of its own steps, until `unwrap_steps`.

        They are listed in the order of their calls. Each gets Lightning's own step as its first argument, and
        `start_batches` and `end_batch` also get the fetcher, which is the iterator over the batches.
        """
        for owner, name, wrapper in (
            (self._connector, "restore_training_state", restore_training_state),
            (self._epochs, "_load_combined_loader_states", load_loader_states),
            (self._epochs, "on_advance_start", start_epoch),
            (self._batches, "on_run_start", start_batches),
            (self._batches, "on_advance_end", end_batch),
            (self._epochs, "on_advance_end", end_epoch),
        ):
            setattr(owner, name, partial(wrapper, getattr(owner, name)))
            self._wrapped.append((owner, name))

    def unwrap_steps(self) -> None:
        while self._wrapped:
            delattr(*self._wrapped.pop())

    @property
    def train_loaders(self) -> list[Any]:
        return list(self._epochs._combined_loader.flattened)

    @property
    def validation_loaders(self) -> list[Any]:
        combined = self._validation._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def batches_per_epoch(self) -> float:
        """The length of an epoch, which is infinite for a stream."""
        length: float = self._epochs.max_batches
        return length

    @property
    def batches_completed(self) -> int:
        """The number of batches of this epoch that have been trained on."""
        return int(self._batches.batch_progress.current.completed)

    @property
    def reads_ahead(self) -> bool:
        """Whether Lightning takes each batch early. It does for a loader with no length, to see the end."""
        return self._epochs._data_fetcher.length is None

    @property
    def at_last_batch(self) -> bool:
        return bool(self._batches._num_ready_batches_reached())

    @property
    def accumulating_gradients(self) -> bool:
        return bool(self._batches._should_accumulate())

    @property
    def can_stop_early(self) -> bool:
        """Whether `min_epochs` and `min_steps` have been reached."""
        return bool(self._epochs._can_stop_early)

    @property
    def restarting(self) -> bool:
        """Whether Lightning has loaded the loops' state, and has not finished a batch since."""
        return bool(self._epochs.is_resuming or self._batches.restarting)

    def clear_restarting(self) -> None:
        """Makes the loops go on as if they had never stopped.

        After a load, Lightning corrects its counters for a save in the middle of an iteration. A flash save
        is made between two iterations, so those corrections would be wrong.
        """
        for loop in (self._epochs, self._batches, self._validation):
            loop.on_iteration_done()

    @property
    def last_reload_epoch(self) -> float:
        """The epoch in which the loaders were last made, for `reload_dataloaders_every_n_epochs`."""
        epoch: float = self._epochs._last_train_dl_reload_epoch
        return epoch

    @last_reload_epoch.setter
    def last_reload_epoch(self, epoch: float) -> None:
        self._epochs._last_train_dl_reload_epoch = epoch


def takes_batches_itself(fetcher: Any) -> bool:
    """Returns whether Lightning takes the batches. If not, it hands `dataloader_iter` to `training_step`."""
    return isinstance(fetcher, fetchers._PrefetchDataFetcher)


def set_batches_fetched(fetcher: Any, count: int) -> None:
    """Tells the fetcher how far the epoch has come. It finds the last batch by this count."""
    fetcher.fetched = count


def dump_checkpoint(trainer: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Returns Lightning's checkpoint after all hooks, with `weights` as the model's state.

    It has no state of the optimizers or the loaders, and the strategy is asked for nothing.
    """
    with _methods_replaced(
        trainer.strategy, lightning_module_state_dict=weights.copy, optimizer_state=lambda _: {}
    ):
        checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    checkpoint.pop("optimizer_states", None)  # a hook may have removed it
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # only if loaders have a state
    return checkpoint


def restore_checkpoint(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Restores all but the model's weights and the optimizers from a checkpoint, and calls the load hooks."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = {**checkpoint, "optimizer_states": []}
    with _methods_replaced(trainer.strategy, load_model_state_dict=lambda *_, **__: None):
        connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_precision_plugin_state()
    connector.restore_loops()
    connector.restore_lr_schedulers()


@contextmanager
def _methods_replaced(strategy: Any, **methods: Any) -> Iterator[None]:
    vars(strategy).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(strategy, name)
