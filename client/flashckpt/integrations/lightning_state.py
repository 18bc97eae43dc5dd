"""Splits a Lightning checkpoint into two parts: the live model and optimizers, and all the rest.

Asking a strategy for the first part would gather tensors, copy them or step the optimizer. So the
Checkpointer gets those objects themselves, and only the rest comes from Lightning, which calls every hook of
the module and the callbacks for it.
"""

from typing import Any

from lightning.pytorch.strategies import FSDPStrategy

from flashckpt.integrations import experiments
from flashckpt.integrations.private.lightning import dump_checkpoint, restore_checkpoint
from flashckpt.integrations.state_keys import numbered_keys

_WEIGHTS = "state_dict"


def model_and_optimizers(trainer: Any) -> dict[str, Any]:
    return {"model": trainer.strategy.model, **numbered_keys("optimizer", trainer.optimizers)}


def settings_of(trainer: Any) -> str:
    """Returns what tells this experiment from another. Nothing must have been restored yet."""
    settings = {
        name: value for name, value in trainer.lightning_module.hparams.items() if not _is_a_path(value)
    }
    rates = [
        group.get("initial_lr", group.get("lr")) for each in trainer.optimizers for group in each.param_groups
    ]
    is_sharded = isinstance(trainer.strategy, FSDPStrategy)
    frozen = None if is_sharded else experiments.hash_frozen(trainer.lightning_module)
    return experiments.encode({**settings, "the learning rate": rates, experiments.FROZEN: frozen})


def _is_a_path(value: Any) -> bool:
    """A folder for logs or scratch files often differs from start to start."""
    return isinstance(value, str) and value.startswith("/")


def dump_rest(trainer: Any) -> dict[str, Any]:
    """Returns Lightning's checkpoint without the model, the optimizers and the hyperparameters."""
    weights = _weights_for_hooks(trainer)
    checkpoint = dump_checkpoint(trainer, weights)
    for key in _hyperparameters(trainer):
        checkpoint.pop(key, None)
    # Of the weights, only those stay that a hook has put there, such as averaged ones.
    after_hooks = checkpoint.pop(_WEIGHTS, {})
    checkpoint[_WEIGHTS] = {key: value for key, value in after_hooks.items() if value is not weights.get(key)}
    return checkpoint


def load_rest(trainer: Any, saved: dict[str, Any]) -> None:
    """Restores what `dump_rest` returned. The model and the optimizers must have been restored already."""
    weights = {**_weights_for_hooks(trainer), **saved[_WEIGHTS]}
    restore_checkpoint(trainer, {**_hyperparameters(trainer), **saved, _WEIGHTS: weights})


def _weights_for_hooks(trainer: Any) -> dict[str, Any]:
    """Returns the weights that checkpoint hooks see. Under FSDP1 they see none, as asking would gather."""
    return {} if isinstance(trainer.strategy, FSDPStrategy) else trainer.lightning_module.state_dict()


def _hyperparameters(trainer: Any) -> dict[str, Any]:
    """Returns a checkpoint's entries for the live hyperparameters.

    They may be any objects, and the script makes them again, so a save leaves them out.
    """
    entries: dict[str, Any] = {}
    for owner in (trainer.lightning_module, trainer.datamodule):
        if owner is not None and owner.hparams:
            entries[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
            entries[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
    return entries
