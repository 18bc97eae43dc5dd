"""Reads the private lists in which an Accelerator keeps what it has prepared."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import accelerate

from flashckpt.integrations.private.checks import ClassNames, check_names

SUPPORTED = "Accelerate 1.16"
# `accelerate_loaders.TrackedLoader` is mixed into the two loader classes, and uses these as its own.
_LOADER_FIELDS = ("base_dataloader", "dl_state_dict", "end_of_dataloader", "iteration")
NAMES = (
    ClassNames(
        "accelerate:Accelerator",
        fields=(
            "_custom_objects",
            "_dataloaders",
            "_load_model_state_pre_hook",
            "_models",
            "_optimizers",
            "_save_model_state_pre_hook",
            "_schedulers",
        ),
    ),
    ClassNames("accelerate.data_loader:DataLoaderShard", fields=_LOADER_FIELDS),
    ClassNames("accelerate.data_loader:DataLoaderDispatcher", fields=_LOADER_FIELDS),
)
check_names(NAMES, SUPPORTED, accelerate.__version__)


class Prepared(NamedTuple):
    """What an Accelerator has prepared, or has had registered. The lists are its own, and not copies."""

    models: list[Any]  # without their DDP wrappers
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    registered: list[Any]  # by `register_for_checkpointing`
    save_hooks: Mapping[int, Callable[..., object]]
    load_hooks: Mapping[int, Callable[..., object]]


def prepared_by(accelerator: Any) -> Prepared:
    return Prepared(
        models=accelerator._models,
        optimizers=accelerator._optimizers,
        schedulers=accelerator._schedulers,
        loaders=accelerator._dataloaders,
        registered=accelerator._custom_objects,
        save_hooks=accelerator._save_model_state_pre_hook,
        load_hooks=accelerator._load_model_state_pre_hook,
    )
