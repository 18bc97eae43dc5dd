"""The adapters for the optimizers of a DeepSpeed engine: the torch optimizer, and ZeRO's around it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from flashckpt.adapters.base import ObjectAdapter, refusal
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.adapters.module import ModuleAdapter
from flashckpt.adapters.optimizer import OptimizerAdapter
from flashckpt.state import fingerprints
from flashckpt.state.containers import SCALARS
from flashckpt.state.sharding.zero import Master
from flashckpt.state.tensors import is_dense
from flashckpt.torch_private import deepspeed as private
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.tree import Branch, KeyPath, Node, dotted

_PARTITIONS = "partitions"  # a note: the state fits only masters that are laid out as these were


class InnerOptimizerAdapter(OptimizerAdapter):
    """Stands for an engine's torch optimizer. Only the engine's adapter, `owner`, makes one."""

    def __init__(self, engine: private.Engine, masters: list[Master], owner: ModuleAdapter) -> None:
        super().__init__(engine.optimizer)
        self._engine, self._masters = engine, masters
        self.path = owner.path
        self.link([owner])
        self._is_included = False  # this is the adapter through which the engine includes it

    @classmethod
    def handles(cls, value: Any) -> bool:
        return False

    def read(self) -> Any:
        with self._engine.masters_listed():
            return super().read()

    @cached_property
    def _fingerprint(self) -> fingerprints.Fingerprint | None:
        assert self._state
        with self._engine.masters_listed():
            found = fingerprints.of_optimizer(self.value) if self._state.packed is None else None
        if not (found and found.scalars):
            return found
        # A save repeats a master's scalars, such as its step, for each parameter in it.
        counts = {id(master.tensor): len(master.ranges) for master in self._masters}
        states, scalars = self._state.states(), []
        for key in map(id, self._state.parameters):
            scalars += [
                value for value in states.get(key, {}).values() if type(value) in SCALARS
            ] * counts.get(key, 1)
        return found._replace(scalars=scalars)

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        if not self._state:
            raise refusal(dotted(path), f"{type(self.value).__name__} has a `state_dict` of an unusual form")
        node = super().save(tree, path, entry)
        assert isinstance(node, Branch)
        if self._has_only_elementwise_state():
            return node
        return node._replace(notes={**(node.notes or {}), _PARTITIONS: self._partitions()})

    def restore(self, saved: SavedValue) -> Any:
        if saved.notes.get(_PARTITIONS, self._partitions()) != self._partitions():
            saved.reject("has state for whole partitions, which fits only the same stage and number of ranks")
        saved.then(partial(self._engine.list_masters, True))
        super().restore(saved)
        saved.then(partial(self._engine.list_masters, False))
        saved.then(self._engine.relink_optimizer_state)
        return self.value

    def _has_only_elementwise_state(self) -> bool:
        """Returns whether the state of flat masters can be cut anew, unlike an 8-bit optimizer's scales."""
        return all(
            is_dense(value) and value.shape in ((), master.tensor.shape)
            for master in self._masters
            if master.flat
            for value in self.value.state.get(master.tensor, {}).values()
            if isinstance(value, torch.Tensor)
        )

    def _partitions(self) -> list[int]:
        return [self._engine.stage == 3, *(master.tensor.numel() for master in self._masters)]


class ZeroOptimizerAdapter(ObjectAdapter):
    """Saves nothing of ZeRO's optimizer if its engine is in the state, and refuses it otherwise."""

    priority = 1

    @classmethod
    def handles(cls, value: Any) -> bool:
        classes = private.ZERO_OPTIMIZER.if_imported()
        return bool(classes) and isinstance(_unwrapped(value), classes)

    def read(self) -> dict[str, Any]:
        return {}

    def link(self, others: Sequence[ObjectAdapter]) -> None:
        engines = (getattr(other, "engine", None) for other in others)
        if not any(engine and engine.wrapper is _unwrapped(self.value) for engine in engines):
            raise refusal(
                dotted(self.path), "ZeRO's optimizer is saved with its engine. Put that in the state"
            )

    def restore(self, saved: SavedValue) -> Any:
        if saved.branch and saved.branch.children:
            saved.warn("is left out, because ZeRO cannot take one rank's `state_dict` back")
        saved.claim()
        return self.value


def _unwrapped(value: Any) -> Any:
    """Returns the optimizer inside Accelerate's wrapper, and any other value as it is."""
    return vars(value).get("optimizer", value) if isinstance(value, torch.optim.Optimizer) else value
