"""Gives an object back what its `state_dict()` gave, however little the fresh object resembles that.

The save is the schema here. A tensor that the fresh object has in the saved shape is filled in place, and all
else is made anew. Afterwards a check finds the tensors that the object's loader has ignored.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from flashckpt.adapters.base import COMPOSITE
from flashckpt.restore.find.rank_groups import SavedSubtrees, branch_at, describe, notes_at, tensor_at
from flashckpt.restore.match.new_values import Destination, NewValues
from flashckpt.restore.match.saved_node import Matcher, SavedNode
from flashckpt.state import configs, module_metadata, rng, tensors
from flashckpt.state.checked_copies import CheckedCopies, resists_copy
from flashckpt.state.containers import MAPPINGS, SEQUENCES
from flashckpt.state.sharding import dtensors
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.state.values import dtype_name
from flashckpt.torch_private.modules import metadata_of, set_metadata
from flashckpt_proto.errors import MismatchError, some_of
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.tree import Branch, Key, KeyPath

_SAMPLED_ELEMENTS = 256


class _Unfilled(NamedTuple):
    """A live tensor that the save lacks, or has in another shape or dtype."""

    path: KeyPath
    tensor: torch.Tensor
    saved: str | None  # describes what the save has in its place


class ObjectState:
    """Matches what one object's `state_dict()` returned. If it `is_loaded`, `load` must get the result."""

    def __init__(self, plan: Matcher, new_values: NewValues, path: KeyPath, *, is_loaded: bool) -> None:
        self._is_loaded = is_loaded
        self._plan, self._new_values, self._path = plan, new_values, path
        self._copies = CheckedCopies()
        self._unfilled: list[_Unfilled] = []
        self._tied: dict[object, Any] = {}  # what was returned for each saved tensor with several keys
        self._any_resists_copy = False

    def match(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Returns what was saved, with the tensors of `live` in it where they fit.

        No container is changed.
        """
        plan, kind = self._plan, type(live)
        if isinstance(live, torch.Tensor) and not torch.nn.parameter.is_lazy(live):
            return self._tensor(live, subtrees, path)
        if adapter := plan.live.adapter_of(live):
            return adapter.restore(SavedNode(plan, subtrees, path, loose=True))
        if kind is Sharded:
            return plan.fill(live, subtrees, path)
        node = None if COMPOSITE in notes_at(subtrees) else branch_at(subtrees)
        is_alike = node and kind in (MAPPINGS if node.kind in tree.MAPPINGS else SEQUENCES)
        if node and is_alike and plan.live.holds_live_parts(live):
            return self._container(live, node, subtrees, path)
        configs.collect_classes(live, plan.saved.classes.live)
        return self._take(subtrees, path)

    def _take(self, subtrees: SavedSubtrees, path: KeyPath, live: torch.Tensor | None = None) -> Any:
        device = None if live is None or live.is_cpu or live.is_meta else live.device
        like = live if dtensors.is_dtensor(live) else None
        if path != self._path:
            self._new_values.reject_if_object(subtrees, path)
        return self._new_values.take(subtrees, path, Destination(device, like, True, True))

    def _tensor(self, live: torch.Tensor, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        saved = SavedNode(self._plan, subtrees, path, loose=True)
        is_dense = tensors.is_dense(live)
        if saved.fits(live) or (saved.composite and not is_dense):
            self._any_resists_copy |= resists_copy(live)
            result = self._plan.match(live, subtrees, path, loose=True)
            # A tensor that is trained stays itself, because an optimizer may have it too.
            if is_dense and self._is_loaded and not live.requires_grad:
                result = self._copies.lend(live, is_filled=False)
        else:
            result, kind = self._take(subtrees, path, live), saved.tensor_type
            if kind and live.numel():  # an empty tensor stands for "none yet"
                self._copies.handed[id(result)] = tree.dotted(path)
                if (kind.shape, kind.dtype) != (live.shape, dtype_name(live.dtype)):
                    self._note_unfilled(path, live, describe(subtrees))
        if is_dense and saved.is_tied:
            return self._tied.setdefault(self._plan.saved.tensor(subtrees, path).identity, result)
        return result

    def _container(self, live: Any, node: Branch, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        plan, is_mapping = self._plan, type(live) in MAPPINGS
        saved, children = SavedNode(plan, subtrees, path), plan.saved.children(subtrees)
        pairs = live.items() if is_mapping else enumerate(live)
        stored = {plan.saved.stored_key(key, children): item for key, item in pairs}
        live_metadata = metadata_of(live)
        metadata = saved.module_metadata(live_metadata, dict(live_metadata)) if live_metadata else {}
        converts = any(
            module_metadata.differs(its, metadata.get(name, {})) for name, its in live_metadata.items()
        )
        items: dict[Key, Any] = {}
        for key in (*node.children, *(key for key in stored if key in children and key not in node.children)):
            item, below = stored.get(key), (*path, key)
            if key not in stored:
                if not self._holds_back(SavedNode(plan, children[key], below), live_metadata):
                    items[key] = self._take(children[key], below)
            elif converts and tensors.is_dense(item):
                items[key] = self._take(children[key], below, item)
            else:
                if live_metadata:
                    self._refuse_other_dtype(item, children[key], below)
                items[key] = self.match(item, children[key], below)
        for key, item in stored.items():
            if key not in children and plan.live.holds_live_parts(item):
                if not plan.strict and is_mapping:  # it keeps its value, as in the state itself
                    plan.report_missing((*path, key))
                    items[key] = item
                elif isinstance(item, torch.Tensor) or id(item) in plan.live.adapters or is_mapping:
                    self._note_absent((*path, key), item)
        if not is_mapping or (MAPPINGS[type(live)] != node.kind and plan.saved.origin != "dcp"):
            kind = SEQUENCES[type(live)] if plan.saved.origin == "dcp" and not is_mapping else node.kind
            return self._new_values.container(node._replace(kind=kind), items, subtrees, path)
        result = copy.copy(live)  # the original may be the object's own, which its loader empties
        result.clear()
        for key, item in items.items():
            result[plan.saved.live_key(key)] = item
        if live_metadata:
            set_metadata(result, metadata)
        return result

    def _holds_back(self, saved: SavedNode, live_metadata: Any) -> bool:
        """Returns whether a key that only the save has is left unclaimed, and so to the check of all ranks.

        That is for a parameter's name, which may be another pipeline stage's or, without `strict`, unwanted.
        """
        key = saved.path[-1]
        is_parameter = (live_metadata or (type(key) is str and "." in key)) and saved.has_tensors
        return bool(is_parameter) and not (self._plan.strict and saved.is_for_this_rank())

    def _refuse_other_dtype(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> None:
        """Refuses what a module's loader would cast, while nothing has changed yet."""
        kind = tensor_at(subtrees)
        if kind and tensors.is_dense(live) and live.numel() and live.shape == kind.shape:
            self._plan.targets.fitting(subtrees, path, dtype_name(live.dtype), kind.shape)

    def _note_absent(self, path: KeyPath, live: Any) -> None:
        if isinstance(live, torch.Tensor):
            self._plan.report_left_alone(path)
            self._note_unfilled(path, live, None)
        elif type(live) in MAPPINGS or type(live) in SEQUENCES:
            for key, item in live.items() if type(live) in MAPPINGS else enumerate(live):
                self._note_absent((*path, key), item)
        elif id(live) in self._plan.live.adapters:
            self._plan.report_missing(path)

    def _note_unfilled(self, path: KeyPath, live: torch.Tensor, saved: str | None) -> None:
        if (local := _dense_part(live)) is not None and local.numel():
            self._unfilled.append(_Unfilled(path, local, saved))
            self._plan.objects_to_ask_again.add(tree.dotted(self._path))

    def load(self, contents: Any, load: Callable[[Any], object], read: Callable[[], Any]) -> None:
        """Calls `load` with the result of `match`. `read` asks the object for its state anew."""
        samples = [_sample(each.tensor) for each in self._unfilled]
        with self._copies if self._copies.is_needed or self._any_resists_copy else nullcontext():
            load(contents)
        # `state_dict` may be collective, so it is called on all ranks if any has a tensor to look for.
        if tree.dotted(self._path) in self._plan.objects_to_ask_again:
            with rng.unchanged():
                now = read()
            self._report(
                [each for each, its in zip(self._unfilled, samples) if self._is_left(each, its, now)]
            )

    def _is_left(self, unfilled: _Unfilled, sample: torch.Tensor, now: Any) -> bool:
        """Returns whether the object still has this tensor, as it was before the load."""
        try:
            for key in unfilled.path[len(self._path) :]:
                now = now[key]
        except (LookupError, TypeError):
            return False
        local, old = _dense_part(now), unfilled.tensor
        if local is None or (local.data_ptr(), local.shape) != (old.data_ptr(), old.shape):
            return False
        return tensors.same_bytes(_sample(local), sample)

    def _report(self, left: list[_Unfilled]) -> None:
        ignored = [f"{tree.dotted(each.path)}, which is {each.saved} there" for each in left if each.saved]
        if ignored:
            raise MismatchError(
                f"`load_state_dict` has not taken from the checkpoint: {some_of(ignored, '; ')}."
            )
        self._plan.kept += [tree.dotted(each.path) for each in left]


def _dense_part(value: Any) -> torch.Tensor | None:
    local = dtensors.local_of(value) if dtensors.is_dtensor(value) else value
    return local if tensors.is_dense(local) and not tensors.why_unsupported(local) else None


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy of some evenly spaced elements."""
    positions = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLED_ELEMENTS + 1, device=tensor.device)
    return (
        tensor.detach()[torch.unravel_index(positions, tensor.shape)].clone()
        if tensor.ndim
        else tensor.clone()
    )
