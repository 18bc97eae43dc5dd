"""The adapter for a state that holds the values of Megatron-Core's `sharded_state_dict()`.

Each such value has a key of its own, which stays the same under any parallel layout while its place in the
dict does not. So the save is flat, and has the keys that Megatron's own would have:

    <key>                            a tensor, from the boxes of all its shards
    <key>/shard_<offset>_<shape>     a sharded object, in a list
    common_state/shard_0_1           all plain values, nested as in the state, in a list
    <dotted path>                    any other live part of the state, such as a module
"""

import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from flashckpt.adapters.base import StateAdapter, object_adapter, refusal
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state import tensors
from flashckpt.state.checked_copies import copy_into
from flashckpt.state.containers import SCALARS
from flashckpt.state.sharding import megatron as shards
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.torch_private import megatron as private
from flashckpt_proto.formats.names import MEGATRON_COMMON_KEY
from flashckpt_proto.formats.schema import SMALL_BYTES
from flashckpt_proto.formats.tree import Key, KeyPath, Node, dotted

_NOTHING: Any = (
    object()
)  # the plain part of a value that has none, and the result for a key that is not saved
_SHARD = TensorEntry(trained=True)


class MegatronState(StateAdapter):
    """Saves a state by Megatron's keys.

    A restore leaves in it what `dist_checkpointing.load` would return.
    """

    why_no_overlap = "a sharded state dict of Megatron does not tell which optimizer steps its tensors"
    casts = False  # a saved tensor of another dtype

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._topology = private.Topology.current()
        self._classes = private.sharded_classes()
        self._tensors: dict[str, list[Any]] = {}  # the ShardedTensors, by key
        self._objects: dict[str, list[Any]] = {}  # the ShardedObjects, by their unique key
        self._others: dict[str, Any] = {}  # by their dotted path
        self._built: dict[int, Any] = {}  # what each factory has built, by its `id`
        self._plain_positions: dict[int, list[int]] = {}  # of the items with a plain part, by the list's `id`
        self._common: Any = {}

    @classmethod
    def handles(cls, value: Any) -> bool:
        return (
            isinstance(value, dict) and bool(classes := private.sharded_classes()) and _holds(value, classes)
        )

    def read(self) -> dict[str, Any]:
        common = self._sort(self.value, ())
        self._common = {} if common is _NOTHING else common
        if both := self._others.keys() & self._tensors.keys():
            raise refusal(both.pop(), "that is also the key of a ShardedTensor")
        return self._others

    def keys(self) -> set[str]:
        """Returns the keys that this rank saves or asks for."""
        return {*self.contents, *self._tensors, *self._objects}

    def is_saved_apart(self, value: Any) -> bool:
        """Returns whether a value that is not Megatron's gets a key of its own, and is restored as usual."""
        if isinstance(value, torch.Tensor):
            return not tensors.is_dense(value) or value.nbytes >= SMALL_BYTES
        return object_adapter(value) is not None

    def _sort(self, value: Any, path: KeyPath) -> Any:
        """Files the sharded values below `value`, and returns its plain part as Megatron would."""
        if type(value) in SCALARS:
            return value
        if isinstance(value, dict):
            found = ((key, self._sort(item, (*path, key))) for key, item in value.items())
            plain = {key: item for key, item in found if item is not _NOTHING}
            return plain if plain or not value else _NOTHING
        if isinstance(value, list):
            items = [self._sort(item, (*path, position)) for position, item in enumerate(value)]
            positions = [position for position, item in enumerate(items) if item is not _NOTHING]
            self._plain_positions[id(value)] = positions
            return [items[position] for position in positions] if positions or not value else _NOTHING
        tensor, sharded_object, factory, nonpersistent = self._classes
        if isinstance(value, tensor):
            self._tensors.setdefault(value.key, []).append(value)  # type: ignore[attr-defined]
        elif isinstance(value, sharded_object):
            self._objects.setdefault(value.unique_key, []).append(value)  # type: ignore[attr-defined]
        elif isinstance(value, factory):
            self._sort(self._built.setdefault(id(value), value.build()), path)  # type: ignore[attr-defined]
        elif not isinstance(value, nonpersistent):
            if not self.is_saved_apart(value):
                return value
            self._others[dotted(path)] = value
        return _NOTHING

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        nodes: dict[Key, Node] = {key: tree.add(value, (key,)) for key, value in self.contents.items()}
        for key, found in self._tensors.items():
            try:
                nodes[key] = tree.add(shards.for_save(found, self._topology), (key,), _SHARD)
            except ValueError as error:
                raise refusal(key, error) from None
        for key, found in self._objects.items():
            main = list(filter(private.is_main_replica, found)) or found
            nodes[key] = tree.add_plain_value([each.data for each in main])
        nodes[MEGATRON_COMMON_KEY] = tree.add_plain_value([self._common])
        return tree.branch("dict", nodes, nodes.values())

    def restore(self, saved: SavedValue) -> Any:
        children, wanted = saved.children(), self.keys()
        loaded: dict[int, Any] = {}  # by the `id` of the live value
        for absent in sorted(wanted - children.keys()):
            saved.absent_child(absent).report_missing()
        for key, child in children.items():
            if key in self._tensors:
                self._fill_tensor(self._tensors[key], child, loaded)
            elif key in self._objects:
                values = child.take()
                loaded.update(
                    (id(each), values[min(n, len(values) - 1)]) for n, each in enumerate(self._objects[key])
                )
            elif key in self._others:
                loaded[id(self._others[key])] = child.fill(self._others[key])
        for key in self.ignored_keys([str(key) for key in children if key not in wanted]):
            children[key].claim()
        self._plan_container(self.value, self.saved_common(saved), loaded, saved, ())
        return self

    def ignored_keys(self, unwanted: Collection[str]) -> list[str]:
        """Returns the saved keys that this rank need not ask for: those of a part that it has nothing of."""
        parts = set(map(_first_name, self.keys()))
        return [key for key in unwanted if _first_name(key) not in parts]

    def saved_common(self, saved: SavedValue) -> Any:
        """Returns the saved plain values."""
        child = saved.children().get(MEGATRON_COMMON_KEY)
        return child.take()[0] if child else {}

    def _fill_tensor(self, found: list[Any], saved: SavedValue, loaded: dict[int, Any]) -> None:
        try:
            boxes, padding = shards.for_restore(
                found, self._topology, saved.tensor_type.shape if saved.tensor_type else ()
            )
        except ValueError as error:
            saved.claim()
            return saved.reject(f"cannot be filled, because {error}")
        if saved.tensor_type and self.casts and (dtype := tensors.dtype_of(saved.tensor_type)) != boxes.dtype:
            parts = [torch.empty_like(part, dtype=dtype) for part in boxes.parts]
            for part, as_saved in zip(boxes.parts, parts):
                saved.then(partial(part.detach().copy_, as_saved))
            boxes = Sharded(boxes.spec, dtype, parts)
        saved.fill(boxes)
        for part in padding:
            saved.then(part.zero_)
        loaded.update((id(shard), shard.data.detach()) for shard in found)

    def _plan_container(
        self, live: Any, common: Any, loaded: dict[int, Any], saved: SavedValue, path: KeyPath
    ) -> None:
        """Has each item of a dict or a list replaced by its loaded value.

        `common` is its saved plain part.
        """
        if isinstance(live, dict):
            plain, items = common if isinstance(common, dict) else {}, list(live.items())
            for key in (key for key in plain if key not in live):
                saved.then(partial(operator.setitem, live, key, plain[key]))
        else:
            positions, items = self._plain_positions[id(live)], list(enumerate(live))
            common = common if isinstance(common, list) else []
            if common and len(common) not in (len(positions), len(live)):
                return saved.absent_child(dotted(path)).refuse(
                    f"a list of {len(live)}", f"a list of {len(common)}"
                )
            plain = dict(zip(positions, common)) if len(common) == len(positions) else dict(enumerate(common))
        for key, item in items:
            its, below = plain.get(key, _NOTHING), (*path, key)
            if isinstance(item, self._classes) or id(item) in loaded:
                saved.then(partial(_put, live, key, self._result(item, loaded, saved, below)))
            elif self._is_opened(item, its):
                self._plan_container(item, its, loaded, saved, below)
            elif its is not _NOTHING:
                saved.then(
                    partial(copy_into, item, its)
                    if _fits(item, its)
                    else partial(operator.setitem, live, key, its)
                )
            elif dotted(below) not in self._others and not isinstance(item, dict | list):
                self.report_unsaved(saved.absent_child(dotted(below)))

    def report_unsaved(self, absent: SavedValue) -> None:
        """Reports a plain value that only the state has."""
        absent.report_missing()

    def _is_opened(self, item: Any, common: Any) -> bool:
        """Returns whether a live container is restored item by item, and not replaced by the saved one."""
        if isinstance(item, dict):
            return common is _NOTHING or isinstance(common, dict)
        if not isinstance(item, list):
            return False
        has_live_parts = len(self._plain_positions[id(item)]) < len(item) or _holds(item, self._classes)
        return has_live_parts or (isinstance(common, list) and len(common) == len(item))

    def _result(
        self, item: Any, loaded: dict[int, Any], saved: SavedValue, path: KeyPath
    ) -> Callable[[], Any]:
        """Returns the function that gives a sharded value's replacement, once the tensors are filled."""
        _, _, factory, nonpersistent = self._classes
        if isinstance(item, nonpersistent):
            return item.unwrap  # type: ignore[attr-defined,no-any-return]
        if not isinstance(item, factory):
            return lambda: loaded.get(id(item), _NOTHING)
        return partial(self._merged, item, loaded)

    def _merged(self, factory: Any, loaded: dict[int, Any]) -> Any:
        """Returns a factory's tensor.

        If its shards are no views of that, they are merged and copied into it.
        """
        parts: list[Any] = []

        def value_of(built: Any) -> Any:
            if isinstance(built, dict):
                return {key: value_of(item) for key, item in built.items()}
            if isinstance(built, list):
                return list(map(value_of, built))
            is_factory = id(built) in self._built
            parts.append(self._merged(built, loaded) if is_factory else loaded.get(id(built), _NOTHING))
            return parts[-1]

        values, data = value_of(self._built[id(factory)]), factory.data
        if any(part is _NOTHING for part in parts):
            return _NOTHING
        if _are_views_of(parts, data):
            return data.detach()
        merged = factory.merge_fn(values)
        if _fits(data, merged):
            copy_into(data, merged)
        return merged


def _holds(container: Any, classes: tuple[type, ...]) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return any(
        isinstance(item, classes) or (isinstance(item, dict | list) and _holds(item, classes))
        for item in items
    )


def _first_name(key: str) -> str:
    return key.partition("/")[0].partition(".")[0]


def _put(container: Any, key: Any, result: Callable[[], Any]) -> None:
    """Sets an item. One that was not saved goes from a dict, and is None in a list."""
    value = result()
    if value is _NOTHING and isinstance(container, dict):
        del container[key]
    else:
        container[key] = None if value is _NOTHING else value


def _fits(live: Any, value: Any) -> bool:
    return (
        tensors.is_dense(live)
        and tensors.is_dense(value)
        and (live.shape, live.dtype) == (value.shape, value.dtype)
    )


def _are_views_of(parts: list[Any], data: Any) -> bool:
    """Returns whether the parts lie in the tensor's storage, and have as many elements as it has."""
    if not all(map(tensors.is_dense, (data, *parts))):
        return False
    storages = {tensor.untyped_storage().data_ptr() for tensor in (data, *parts)}
    return len(storages) == 1 and bool(sum(part.numel() for part in parts) == data.numel())
