"""One parameter's optimizer state: new tensors that are spread as the live parameter is, and their reads."""

from typing import TYPE_CHECKING, Any

import torch

from flashckpt.restore.find.rank_groups import SavedSubtrees, branch_at, describe, notes_at, tensor_at
from flashckpt.restore.match.targets import dtype_of
from flashckpt.state.optimizers import PLACED, STEP
from flashckpt.state.sharding import dtensors
from flashckpt.state.sharding.fsdp1 import Flat
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.schema import TensorType
from flashckpt_proto.formats.tree import Key, KeyPath, dotted

if TYPE_CHECKING:
    from flashckpt.restore.match.plan import Plan

# State that always has its parameter's shape. Other state, such as Adafactor's factors, need not.
_ELEMENTWISE = {"exp_avg", "max_exp_avg_sq", "momentum_buffer", "square_avg", "acc_delta", "exp_inf", "sum"}
_ONE_STATE = "part of one flat parameter, which has one state for all. Wrap it with use_orig_params=True"


class ParameterState:
    def __init__(self, plan: "Plan", parameter: torch.Tensor, settings: dict[Any, Any], current: Any) -> None:
        self._plan, self._parameter = plan, parameter
        self._current = current if isinstance(current, dict) else {}
        self._step_device = parameter.device if settings.get("capturable") or settings.get("fused") else None

    def rebuilt(self, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        if (keys := _keys(subtrees)) is None:
            return self._plan.take(subtrees, path, self._parameter.device)
        children, placed = self._plan.saved.children(subtrees), _placed(subtrees, path)
        return {key: self._item(children[key], (*path, key), placed) for key in keys}

    def flattened(self, flat: Flat, found: list[SavedSubtrees], paths: list[KeyPath]) -> Any:
        """From the states of the parameters that FSDP1 has joined, one item of `found` for each."""
        first, keys = next((path, _keys(subtrees)) for subtrees, path in zip(found, paths) if subtrees)
        for subtrees, path in zip(found, paths):
            if not subtrees or set(_keys(subtrees) or ()) != set(keys or ()):
                kept = "other" if subtrees else "no"
                self._plan.targets.refuse(path, f"{kept} state, unlike {dotted(first)},", _ONE_STATE)
                return None
        if keys is None:
            return self._common(found, paths)
        children = list(map(self._plan.saved.children, found))
        return {
            key: self._flat_item(flat, [child[key] for child in children], [(*path, key) for path in paths])
            for key in keys
        }

    def _item(self, subtrees: SavedSubtrees, path: KeyPath, placed: dict[Key, dtensors.Dims | None]) -> Any:
        key, kind, parameter = path[-1], _tensor_type(subtrees), self._parameter
        if kind is None or (key == STEP and not placed.get(key)):
            return self._take(subtrees, path)
        target = self._reusable(key, kind.shape, kind)
        if target is not None:
            return self._plan.match(target, subtrees, path)
        sharded, dims = dtensors.is_dtensor(parameter), placed.get(key)
        if key in placed and dims is None:  # each rank's own
            return self._take(subtrees, path)
        if sharded and dims is not None:
            with parsing(dotted(path)):
                if not all(dim is None or dim in range(len(kind.shape)) for dim in dims):
                    raise ValueError("it is sharded along a dimension that it lacks")
            target = dtensors.empty(parameter, kind.shape, dtype_of(kind), dims)
        elif kind.shape == parameter.shape or (dims is None and _is_elementwise(key, kind)):
            target = torch.empty_like(parameter.detach(), dtype=dtype_of(kind))
        elif sharded and kind.shape:
            target = dtensors.empty(parameter, kind.shape, dtype_of(kind), [])
        return self._take(subtrees, path) if target is None else self._plan.match(target, subtrees, path)

    def _flat_item(self, flat: Flat, found: list[SavedSubtrees], paths: list[KeyPath]) -> Any:
        key, kind, parameter = paths[0][-1], _tensor_type(found[0]), self._parameter.detach()
        if (
            not kind
            or key == STEP
            or not (kind.shape == flat.members[0].cut.shape or _is_elementwise(key, kind))
        ):
            return self._common(found, paths)
        target = self._reusable(key, flat.shape, kind)
        if target is None and parameter.shape == flat.shape:
            target = torch.zeros_like(parameter, dtype=dtype_of(kind))  # the padding is never filled
        elif target is None:
            target = parameter.new_zeros(flat.shape, dtype=dtype_of(kind))
        for view, subtrees, path in zip(flat.views(target), found, paths):
            self._plan.match(view, subtrees, path)
        return target

    def _common(self, found: list[SavedSubtrees], paths: list[KeyPath]) -> Any:
        """What all the members of a flat parameter must agree on, such as the step."""
        plan, kind = self._plan, _tensor_type(found[0])
        plan.claimed.update(paths)
        shaped = kind.shape if kind else branch_at(found[0])
        if shaped and not plan.saved.is_own(found[0]):
            plan.targets.refuse(
                paths[0], describe(found[0]), "state of a flat range, which it cannot be cut to"
            )
        elif len(found) > 1:
            marks = list(map(self._mark, found, paths))
            if odd := next((path for path, mark in zip(paths, marks) if mark != marks[0]), None):
                plan.targets.refuse(odd, f"not the same as {dotted(paths[0])}", _ONE_STATE)
        return self._take(found[0], paths[0])

    def _mark(self, subtrees: SavedSubtrees, path: KeyPath) -> object:
        """Equal for equal values, with no tensor read."""
        if kind := _tensor_type(subtrees):
            return kind[:2], self._plan.saved.tensor(subtrees, path).fingerprint()
        return None if branch_at(subtrees) else repr(self._plan.take(subtrees, path))

    def _take(self, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        return self._plan.take(
            subtrees, path, self._step_device if path[-1] == STEP else self._parameter.device
        )

    def _reusable(self, key: Key, shape: tuple[int, ...], kind: TensorType) -> torch.Tensor | None:
        """Filling the state that is there keeps the memory flat, and a captured graph's addresses."""
        current = self._current.get(key)
        fits = isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (shape, dtype_of(kind))
        return current if fits else None


def _keys(subtrees: SavedSubtrees) -> list[Key] | None:
    """None for a state that is not the usual dict."""
    branch = branch_at(subtrees)
    if branch and branch.kind == "dict" and all(type(key) is str for key in branch.children):
        return list(branch.children)
    return None


def _placed(subtrees: SavedSubtrees, path: KeyPath) -> dict[Key, dtensors.Dims | None]:
    if not (notes := notes_at(subtrees)):
        return {}
    with parsing(dotted(path)):
        return dict(notes.get(PLACED, {}))


def _tensor_type(subtrees: SavedSubtrees) -> TensorType | None:
    kind = tensor_at(subtrees)
    return kind if kind and kind.form == "tensor" else None


def _is_elementwise(key: Key, kind: TensorType) -> bool:
    return key in _ELEMENTWISE and kind.dtype.startswith(("f", "bf"))
