"""A Lightning checkpoint in two parts: the live model and optimizers, and all the rest.

The strategies' own ways to the first part gather, copy or step, so only the rest comes from Lightning's
private checkpoint connector, with every hook that a module or a callback has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.strategies import FSDPStrategy

_WEIGHTS = "state_dict"


def live(trainer: Any) -> dict[str, Any]:
    optimizers = {f"optimizer_{n}" if n else "optimizer": one for n, one in enumerate(trainer.optimizers)}
    return {"model": trainer.strategy.model, **optimizers}


def dump(trainer: Any) -> dict[str, Any]:
    weights = _weights(trainer)
    with _overridden(
        trainer.strategy, lightning_module_state_dict=weights.copy, optimizer_state=lambda _: {}
    ):
        checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    for key in ("optimizer_states", *_arguments(trainer)):
        checkpoint.pop(key, None)
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # the data's part has it
    # Only what a hook has put there, such as averaged weights.
    found = checkpoint.pop(_WEIGHTS, {})
    checkpoint[_WEIGHTS] = {key: value for key, value in found.items() if value is not weights.get(key)}
    return checkpoint


def load(trainer: Any, saved: dict[str, Any]) -> None:
    """The model and the optimizers have been filled already."""
    connector = trainer._checkpoint_connector
    weights = {**_weights(trainer), **saved[_WEIGHTS]}
    checkpoint = {**_arguments(trainer), **saved, _WEIGHTS: weights, "optimizer_states": []}
    connector._loaded_checkpoint = checkpoint
    with _overridden(trainer.strategy, load_model_state_dict=lambda *_, **__: None):
        connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_precision_plugin_state()
    connector.restore_loops()
    connector.restore_lr_schedulers()


@contextmanager
def _overridden(strategy: Any, **methods: Any) -> Iterator[None]:
    vars(strategy).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(strategy, name)


def _weights(trainer: Any) -> dict[str, Any]:
    """For the hooks. Under FSDP1, asking would gather them."""
    return {} if isinstance(trainer.strategy, FSDPStrategy) else trainer.lightning_module.state_dict()


def _arguments(trainer: Any) -> dict[str, Any]:
    """Hyperparameters may be any objects, and the script makes them again, so a save leaves them out."""
    found: dict[str, Any] = {}
    for owner in (trainer.lightning_module, trainer.datamodule):
        if owner is not None and owner.hparams:
            found[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
            found[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
    return found
