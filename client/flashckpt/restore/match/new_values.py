"""Makes what was saved at a path as new objects, where there is no live one to fill."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from flashckpt.adapters.base import COMPOSITE, NESTED_OBJECT, composite_adapter
from flashckpt.restore.find.rank_groups import SavedSubtrees, hint_at, is_omitted, notes_at, tensor_at
from flashckpt.restore.match.saved_node import Matcher, SavedNode
from flashckpt.restore.match.targets import device_for
from flashckpt.state import module_metadata, subclasses, tensors, values
from flashckpt.state.classes import ClassFinder
from flashckpt.state.containers import MAPPINGS, SEQUENCES
from flashckpt.state.optimizers import GROUPS, PARTIAL, STATE
from flashckpt.state.sharding import dtensors
from flashckpt.torch_private.modules import set_metadata
from flashckpt_proto.errors import CheckpointError, DamagedError
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.parsing import MALFORMED, parsing
from flashckpt_proto.formats.tree import Branch, KeyPath

_CONTAINERS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class Destination(NamedTuple):
    """Where new tensors go, and how much of their saved form they get back. By default, none."""

    device: torch.device | None = None
    like: torch.Tensor | None = None  # a DTensor on whose mesh the sharded ones are made
    keeps_strides: bool = False  # a matrix product rounds differently in another layout
    for_owner: bool = False  # they are on an accelerator, sharded and of a subclass if they were when saved


class NewValues:
    """Plans the new values of one restore. With `union`, containers have the keys of all ranks."""

    def __init__(self, plan: Matcher, union: bool) -> None:
        self._plan, self._saved, self._union = plan, plan.saved, union
        # A wrapper's values are all there without its class, so one that is not found is no error.
        self.wrapper_classes = ClassFinder(may_import=plan.saved.allow_pickle)
        self.wrapper_classes.live = plan.saved.classes.live

    def take(self, subtrees: SavedSubtrees, path: KeyPath, to: Destination, reuse: Any = None) -> Any:
        """Returns what was saved. A tensor of `reuse` that fits at the same path is filled instead."""
        self._plan.claimed.add(path)
        subtrees = self._saved.resolve_conflict(subtrees, path, union=self._union)
        node = subtrees[0][1]
        if isinstance(node, int):
            return self._saved.value(subtrees, path) if node < 0 else self._tensor(subtrees, path, to, reuse)
        notes = notes_at(subtrees)
        if COMPOSITE in notes:
            return self._composite(subtrees, path, to)
        children = self._saved.children(subtrees)
        of_all_ranks = self._union or notes.get(PARTIAL)
        if not self._saved.is_own(subtrees) and not of_all_ranks and len(children) > len(node.children):
            self._saved.differing.append(tree.dotted(path))
        if STATE in children and GROUPS in children:  # it is on its way to an optimizer's `load_state_dict`
            to = to._replace(keeps_strides=True)
        for key, child in children.items() if to.for_owner else ():
            self.reject_if_object(child, (*path, key))
        reusable = _items_of(reuse)
        items = {}
        for key in children if of_all_ranks else node.children:
            if is_omitted(children[key]) and node.kind in tree.MAPPINGS and not to.for_owner:
                self._plan.omitted.append(tree.dotted((*path, key)))
            else:
                items[key] = self.take(children[key], (*path, key), to, reusable.get(key))
        return self.container(node, items, subtrees, path)

    def reject_if_object(self, subtrees: SavedSubtrees, path: KeyPath) -> None:
        """Refuses to give an owner a plain state where it had an object."""
        if NESTED_OBJECT in notes_at(subtrees):
            advice = "Make it before the restore, or have its owner return its `state_dict()`"
            self._plan.targets.reject(path, f"was saved from an object that is not there yet. {advice}")

    def container(self, node: Branch, items: dict[Any, Any], subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Returns a container of the saved kind, with these items under their stored keys."""
        if node.kind in tree.SEQUENCES:
            return list(items.values()) if node.kind == "list" else tuple(items.values())
        with parsing(tree.dotted(path)):
            items = {self._saved.live_key(key): item for key, item in items.items()}
            if node.kind == "defaultdict":
                return defaultdict(values.FACTORIES.get((node.notes or {}).get("factory", "")), items)
            mapping = _CONTAINERS[node.kind](items)
            metadata = module_metadata.from_notes(notes_at([subtree]) for subtree in subtrees)
            if metadata and node.kind == "OrderedDict":
                set_metadata(mapping, metadata)
            return mapping

    def _tensor(self, subtrees: SavedSubtrees, path: KeyPath, to: Destination, reuse: Any) -> Any:
        plan, kind, hint = self._plan, tensor_at(subtrees), hint_at(subtrees)
        assert kind
        if to.for_owner and hint.sharded_dims is not None and (like := self._mesh_source(subtrees, path, to)):
            made = dtensors.empty(like[0], kind.shape, tensors.dtype_of(kind), list(hint.sharded_dims))
            return plan.fill(made, subtrees, path)
        device = to.device or (device_for(hint) if to.for_owner else None)
        order = hint.order if to.keeps_strides else None
        if not (to.for_owner and hint.wrapper):
            made = plan.targets.new(subtrees, path, device, reuse, order)
            return (
                made.requires_grad_()
                if to.for_owner and hint.requires_grad and made.dtype.is_floating_point
                else made
            )
        with parsing(tree.dotted(path)):
            data = bytes.fromhex(hint.wrapper)
        with plan.reading_now():  # its class may look at the values as it is made
            plain = plan.targets.new(subtrees, path, device, None, order)
        classes = self.wrapper_classes
        description = values.decode(
            tree.dotted(path), data, allow_pickle=self._saved.allow_pickle, classes=classes
        )
        with _rebuilding(path):
            return plain if classes.unknown else subclasses.wrap(plain, description, classes)

    def _mesh_source(self, subtrees: SavedSubtrees, path: KeyPath, to: Destination) -> list[torch.Tensor]:
        """Returns, in a list, the live DTensor on whose mesh a saved one is made.

        It is empty if there is none.
        """
        if to.like is not None:
            return [to.like] if dtensors.is_dtensor(to.like) else []
        kind, dims = tensor_at(subtrees), hint_at(subtrees).sharded_dims
        candidates = self._plan.live.dtensors
        if not candidates and self._saved.world_size > 1:
            self._plan.unsharded.append(tree.dotted(path))

        def likeness(tensor: torch.Tensor) -> tuple[bool, bool]:
            return tuple(
                dtensors.sharded_dims(tensor)
            ) == dims, kind is not None and tensor.shape == kind.shape

        return [max(candidates, key=likeness)] if candidates else []

    def _composite(self, subtrees: SavedSubtrees, path: KeyPath, to: Destination) -> Any:
        """Has the adapter that saved a tensor in parts put it together again."""
        like = to.like
        if like is None and to.for_owner:
            like = next(iter(self._plan.live.dtensors), None)
        with _rebuilding(path):
            adapter = composite_adapter(notes_at(subtrees)[COMPOSITE])
            return adapter.rebuild(SavedNode(self._plan, subtrees, path), to.device, like)


@contextmanager
def _rebuilding(path: KeyPath) -> Iterator[None]:
    """Turns what a tensor's class raises over its saved parts into a DamagedError."""
    try:
        yield
    except CheckpointError:
        raise
    except (*MALFORMED, RuntimeError, AssertionError) as error:
        raise DamagedError(f"{tree.dotted(path)} cannot be made from its parts: {error!r:.200}") from error


def _items_of(container: Any) -> dict[Any, Any]:
    """Returns the items of a container by key or position, and none for anything else."""
    if type(container) in SEQUENCES:
        return dict(enumerate(container))
    return container if type(container) in MAPPINGS else {}
