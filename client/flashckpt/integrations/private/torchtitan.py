"""Overrides the private steps of torchtitan's checkpoint manager, and reads its fused attention weights."""

from importlib.metadata import version
from typing import Any, NamedTuple

from torch import nn
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.models.common.attention import FusedQKVLinear

from flashckpt.integrations.private.checks import ClassNames, check_names
from flashckpt.torch_private.modules import without_save_hook

SUPPORTED = "torchtitan 0.3"
NAMES = (
    ClassNames(
        "torchtitan.components.checkpointer:CheckpointManager",
        methods=("_close", "_find_load_step", "_load", "_save", "_save_last_step", "_should_save"),
    ),
    ClassNames(
        "torchtitan.models.common.attention:FusedQKVLinear",
        methods=("_split_qkv_on_save",),
        fields=("heads_per_kv", "head_dim", "wqkv"),
    ),
)
check_names(NAMES, SUPPORTED, version("torchtitan"))


class HookedManager(CheckpointManager):  # type: ignore[misc]
    """torchtitan's manager, with its private steps under public names."""

    def save_step(self, step: int, is_due: bool, is_last: bool) -> bool:
        """Saves after a step. `is_due` says that the stock manager would have."""
        raise NotImplementedError

    def resume(self, step: int | None) -> bool:
        """Restores the run's newest save or that of `step`, and returns False if the run has none."""
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def save_last_step_as_stock(self, step: int) -> None:
        self._save_last_step(step)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        return not self.load_only and self.save_step(
            curr_step, self._should_save(curr_step, last_step), last_step
        )

    def _load(self, step: int = -1) -> bool:
        return self.resume(None if step == -1 else step) or bool(super()._load(-1))

    def _close(self) -> None:
        super()._close()
        self.finish()


class FusedHeads(NamedTuple):
    """The rows of a fused `wqkv` come in groups: some query heads, their key head, and their value head."""

    head_size: int
    queries_per_key: int


def fused_state_dict(model: nn.Module) -> tuple[dict[str, Any], dict[int, FusedHeads]]:
    """Returns a `state_dict` that has not gathered and split the fused weights, and those by their `id`."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, FusedQKVLinear)]
    with without_save_hook(layers, FusedQKVLinear._split_qkv_on_save):
        state = model.state_dict(keep_vars=True)
    # Only now has FSDP put its sharded parameters back. Others in `wqkv`, such as LoRA's, are not split.
    return state, {
        id(parameter): FusedHeads(layer.head_dim, layer.heads_per_kv)
        for layer in layers
        for parameter in (layer.wqkv.weight, layer.wqkv.bias)
        if parameter is not None
    }
