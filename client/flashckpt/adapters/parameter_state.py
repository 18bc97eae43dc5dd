"""Rebuilds one parameter's optimizer state, in tensors that are sharded as the live parameter is.

A live tensor that fits is filled and not replaced. That keeps the memory flat, and it keeps the addresses
that a captured CUDA graph works on.
"""

from collections import deque
from typing import Any

import torch

from flashckpt.adapters.interfaces import SavedValue
from flashckpt.state.optimizers import OWN_ORDER, PLACED, STEP
from flashckpt.state.sharding import dtensors
from flashckpt.state.sharding.flat_ranges import Flat
from flashckpt.state.tensors import PLAIN, dtype_of, is_dense, order_of
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.schema import TensorType
from flashckpt_proto.formats.tree import Key, dotted

_CPU = torch.device("cpu")
_ONE_STATE = "part of one flat parameter, which has one state for all. Under FSDP1, set use_orig_params=True"


class ParameterState:
    """Plans the state of one parameter.

    `settings` are its group's, and `current` is its live state, if any. A save `has_notes` if it was made
    from the optimizer itself, and not from its `state_dict()`.
    """

    def __init__(
        self, parameter: torch.Tensor, settings: dict[Any, Any], current: Any, has_notes: bool
    ) -> None:
        self._parameter, self._whole_current, self._has_notes = parameter, current, has_notes
        self._current = current if isinstance(current, dict) else {}
        self._is_fused = bool(settings.get("fused"))
        # torch's own loader treats the key `step` so, whatever the optimizer.
        self._step_device = parameter.device if settings.get("capturable") or self._is_fused else _CPU

    def rebuild(self, saved: SavedValue) -> Any:
        """Returns the state that the parameter will have."""
        if (keys := _keys(saved)) is None:
            return self._take(saved, self._whole_current)
        children, placements = saved.children(), _placements(saved)
        with parsing(dotted(saved.path)):
            own_order = set(saved.notes.get(OWN_ORDER, ()))
        if not self._has_notes and not self._is_fused:  # a fused kernel needs the parameter's strides
            own_order |= {key for key in keys if children[key].hint.order}
        return {key: self._item(children[key], placements, key in own_order) for key in keys}

    def rebuild_flat(self, flat: Flat, members: list[SavedValue]) -> Any:
        """Returns the state of an FSDP1 flat parameter, from those of the parameters that went into it."""
        first = next(member for member in members if member.exists)
        keys = _keys(first)
        for member in members:
            if not member.exists or set(_keys(member) or ()) != set(keys or ()):
                kept = "other" if member.exists else "no"
                member.refuse(_ONE_STATE, f"{kept} state, unlike {dotted(first.path)},")
                return None
        if keys is None:
            return self._shared_item(members, self._whole_current)
        children = [member.children() for member in members]
        return {key: self._flat_item(flat, [child[key] for child in children]) for key in keys}

    def _item(self, saved: SavedValue, placements: dict[Key, dtensors.Dims | None], own_order: bool) -> Any:
        """Returns one value of the state. It is sharded by what it is, and not by what it is called."""
        key, kind, parameter = saved.path[-1], _tensor_type(saved), self._parameter
        current: Any = self._current.get(key)
        sharded, dims = dtensors.is_dtensor(parameter), placements.get(key)
        if saved.composite:
            return self._composite(saved, current, is_own=key in placements)
        if kind is None or (key == STEP and not dims) or torch.nn.parameter.is_lazy(parameter):
            return self._take(saved, current)
        if saved.fits(current) and not (
            own_order and is_dense(current) and order_of(current) != saved.hint.order
        ):
            return saved.fill(current)
        if key in placements and dims is None:  # it is a plain tensor of each rank's own
            return self._take(saved)
        target = None
        if sharded and dims is not None:
            with parsing(dotted(saved.path)):
                if not all(dim is None or dim in range(len(kind.shape)) for dim in dims):
                    raise ValueError("it is sharded along a dimension that it lacks")
            target = dtensors.empty(parameter, kind.shape, dtype_of(kind), dims)
        elif kind.shape == parameter.shape and (sharded or not (own_order or _is_special(saved, parameter))):
            target = torch.empty_like(parameter.detach(), dtype=dtype_of(kind))
        elif sharded and kind.shape:
            target = dtensors.empty(parameter, kind.shape, dtype_of(kind), [])
        return self._take(saved) if target is None else saved.fill(target)

    def _composite(self, saved: SavedValue, current: Any, *, is_own: bool) -> Any:
        """Returns a value that was saved in parts, such as a quantized or a sparse moment."""
        if dtensors.is_dtensor(self._parameter) and saved.composite == "subclass" and not is_own:
            saved.claim()
            return saved.reject("was saved whole and quantized, and cannot be cut to a sharded parameter")
        is_same_kind = isinstance(current, torch.Tensor) and type(current) not in PLAIN
        return saved.match(current) if is_same_kind else self._take(saved)

    def _flat_item(self, flat: Flat, members: list[SavedValue]) -> Any:
        """Returns one value of a flat parameter's state, from that value of each of its members."""
        key, kind, parameter = members[0].path[-1], _tensor_type(members[0]), self._parameter.detach()
        shapes = [its and its.shape for its in map(_tensor_type, members)]
        if kind is None or key == STEP or shapes != [member.spec.shape for member in flat.members]:
            return self._shared_item(members, self._current.get(key))
        target = self._reusable(key, flat.shape, kind)
        if target is None and parameter.shape == flat.shape:
            target = torch.zeros_like(parameter, dtype=dtype_of(kind))  # the padding is never filled
        elif target is None:
            target = parameter.new_zeros(flat.shape, dtype=dtype_of(kind))
        for view, member in zip(flat.views(target), members):
            member.fill(view)
        return target

    def _shared_item(self, members: list[SavedValue], current: Any) -> Any:
        """Returns a value that all members of a flat parameter must agree on, such as the step."""
        first, kind = members[0], _tensor_type(members[0])
        for member in members:
            member.claim()
        has_shape = kind.shape if kind else first.branch
        if has_shape and not first.is_own():
            first.refuse("state of a flat range, which it cannot be cut to")
        elif len(members) > 1:
            digests = list(map(_digest, members))
            if odd := next((member for member, its in zip(members, digests) if its != digests[0]), None):
                odd.refuse(_ONE_STATE, f"not the same as {dotted(first.path)}")
        return self._take(first, current)

    def _take(self, saved: SavedValue, reuse: Any = None) -> Any:
        parameter = self._parameter
        value = saved.take(
            self._step_device if saved.path[-1] == STEP else parameter.device, reuse, parameter
        )
        if type(value) is deque:  # it was saved as one plain value, whose tensors come back on the CPU
            moved = (item.to(parameter.device) if is_dense(item) else item for item in value)
            return deque(moved, value.maxlen)
        return value

    def _reusable(self, key: Key, shape: tuple[int, ...], kind: TensorType) -> torch.Tensor | None:
        """Returns the live tensor under `key` if it has this shape and the saved dtype."""
        current = self._current.get(key)
        fits = isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (shape, dtype_of(kind))
        return current if fits else None


def _digest(saved: SavedValue) -> object:
    """Returns something that is equal for equal saved values, without reading a tensor."""
    if kind := _tensor_type(saved):
        return kind.dtype, kind.shape, saved.digest()
    return None if saved.branch else repr(saved.take())


def _keys(saved: SavedValue) -> list[Key] | None:
    """Returns the keys of a parameter's state, or None if it is not the usual dict of strings."""
    branch = saved.branch
    if (
        branch
        and branch.kind == "dict"
        and not saved.composite
        and all(type(key) is str for key in branch.children)
    ):
        return list(branch.children)
    return None


def _placements(saved: SavedValue) -> dict[Key, dtensors.Dims | None]:
    """Returns how the values were sharded that were not sharded like their parameter."""
    if not (notes := saved.notes):
        return {}
    with parsing(dotted(saved.path)):
        return dict(notes.get(PLACED, {}))


def _tensor_type(saved: SavedValue) -> TensorType | None:
    kind = saved.tensor_type
    return kind if kind and kind.form == "tensor" else None


def _is_special(saved: SavedValue, parameter: torch.Tensor) -> bool:
    """Returns whether a tensor made like the parameter would lack something that the saved one had."""
    return saved.is_tied or saved.hint.wrapper is not None or not is_dense(parameter)
