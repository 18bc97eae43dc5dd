"""Finds the objects in a state, and gives each its adapter."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from flashckpt.adapters.base import Adapter, ObjectAdapter, object_adapter, state_adapter, tensor_adapter
from flashckpt.state import packing, remedies, rng
from flashckpt.state.containers import MAPPINGS, SCALARS, SEQUENCES
from flashckpt.state.sharding.dtensors import is_dtensor
from flashckpt.state.sharding.shard_spec import Ranks, Sharded
from flashckpt.state.tensors import PLAIN, is_dense
from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import UnsupportedValueError, UsageError
from flashckpt_proto.formats.tree import MAX_DEPTH, dotted

_NEVER_STATEFUL = SCALARS | PLAIN | {np.ndarray, Sharded}
_NEEDS_NO_ADAPTER = SCALARS | {Sharded, *MAPPINGS, *SEQUENCES}


class LiveState:
    """A state with the adapters of its objects, for one save or one restore.

    Each object is asked for its contents once, however often the state holds it, and the random numbers that
    it draws for that are put back. With `use_cache`, one whose last snapshot may still hold is asked only if
    that turns out not to.
    """

    def __init__(self, state: Any, *, use_cache: bool = False) -> None:
        whole = state_adapter(state)
        self.state = whole or state
        self.adapters: dict[int, ObjectAdapter] = {}  # by the `id` of the object, which they keep alive
        self.packed: dict[int, packing.Packed] = {}  # the large containers of built-in values, by `id`
        self._loose_dtensors: list[torch.Tensor] = []  # those in containers, also inside other objects
        self._use_cache = use_cache
        self._guards_rng = False
        with ExitStack() as self._guards:
            if whole:
                self.adapters[id(whole)] = whole
            self._scan(self._capture(whole) if whole else state, ())
        everyone = list(self.adapters.values())
        for adapter in everyone:
            adapter.link(everyone)

    def adapter_of(self, value: Any) -> Adapter | None:
        """Returns the value's adapter, or None for a container, a plain tensor or a plain value."""
        if type(value) in _NEEDS_NO_ADAPTER or is_dense(value):
            return None
        return self.adapters.get(id(value)) or tensor_adapter(value)

    @cached_property
    def replicas(self) -> dict[int, Ranks]:
        """The ranks that are known to hold the same values of a parameter, by its `id`."""
        return {key: ranks for adapter in self.adapters.values() for key, ranks in adapter.replicas().items()}

    @cached_property
    def dtensors(self) -> list[torch.Tensor]:
        """The DTensors of the state, one of each layout."""
        found: list[Any] = list(self._loose_dtensors)
        for value in (adapter.value for adapter in self.adapters.values()):
            if isinstance(value, torch.nn.Module):
                found += value.parameters()
            elif isinstance(value, torch.optim.Optimizer):
                found += [parameter for group in value.param_groups for parameter in group["params"]]
        return list({(t.shape, t.placements, id(t.device_mesh)): t for t in found if is_dtensor(t)}.values())

    def holds_live_parts(self, value: Any, also: tuple[type, ...] = ()) -> bool:
        """Returns whether `value` is or holds a tensor, an object with a state, or a type in `also`."""
        if isinstance(value, (torch.Tensor, Sharded, *also)) or id(value) in self.adapters:
            return True
        if type(value) not in MAPPINGS and type(value) not in SEQUENCES:
            adapter = None if type(value) in SCALARS else tensor_adapter(value)
            return adapter is not None and adapter.opens_sequences
        items = value.values() if type(value) in MAPPINGS else value
        if id(value) in self.packed or SCALARS.issuperset(map(type, items)):
            return False
        return any(self.holds_live_parts(item, also) for item in items)

    def _scan(self, value: Any, path: tuple[Any, ...]) -> None:
        if len(path) >= MAX_DEPTH:
            raise UnsupportedValueError(
                f"{dotted(path[:5])} contains itself, or is over {MAX_DEPTH} levels deep."
            )
        kind = type(value)
        if kind in MAPPINGS or kind in SEQUENCES:
            if path and packing.is_large(value) and (data := packing.pack(value)):
                self.packed[id(value)] = packing.Packed(value, data)
            elif not _NEVER_STATEFUL.issuperset(map(type, value.values() if kind in MAPPINGS else value)):
                for key, child in value.items() if kind in MAPPINGS else enumerate(value):
                    if type(child) not in _NEVER_STATEFUL:
                        self._scan(child, (*path, key))
        elif is_dtensor(value):
            self._loose_dtensors.append(value)
        elif (
            kind not in _NEVER_STATEFUL
            and id(value) not in self.adapters
            and (adapter := object_adapter(value))
        ):
            self.adapters[id(value)], adapter.path = adapter, path
            self._scan(self._capture(adapter), path)

    def _capture(self, adapter: ObjectAdapter) -> Any:
        if not self._guards_rng and adapter.runs_user_code():
            self._guards_rng = True
            self._guards.enter_context(rng.unchanged())
        try:
            return adapter.capture(use_cache=self._use_cache)
        except RuntimeError as error:
            if type(error) not in (RuntimeError, NotImplementedError):
                raise
            raise UnsupportedValueError(
                f"The `state_dict` of {dotted(adapter.path)} raised: {error}"
            ) from error


def not_a_state(state: Any) -> UsageError:
    """Returns the error for a state whose root is neither a container nor an object with a state."""
    advice = remedies.plain_form(state) or "Put it in a dict"
    return UsageError(
        f"A state must be a plain dict, a list or a module, not {type(state).__name__}. {advice}."
    )
