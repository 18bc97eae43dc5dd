"""The classes that adapters derive from, and the registry. Defining a subclass registers it."""

import importlib
import inspect
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state.checked_copies import copy_into
from flashckpt.state.sharding.shard_spec import Ranks
from flashckpt.state.values import dtype_name
from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats.tree import Branch, KeyPath, Node, dotted

# These notes are stored with a branch:
COMPOSITE = "composite"  # it is one tensor in several parts, and this names the adapter that saved it
NESTED_OBJECT = "object"  # it is the state of an object that another one's `state_dict` returned

_REGISTERED: list[type["Adapter"]] = []


@cache
def _by_priority(base: type) -> list[Any]:
    """Returns the registered adapters of one base class, after importing every module of this package."""
    for module in pkgutil.iter_modules([os.path.dirname(__file__)]):
        importlib.import_module(f"{__package__}.{module.name}")
    usable = [kind for kind in _REGISTERED if issubclass(kind, base) and not inspect.isabstract(kind)]
    return sorted(usable, key=lambda kind: -kind.priority)


class Adapter(ABC):
    """Stands for one live value during one save or one restore."""

    priority: ClassVar[int] = 0  # of the adapters that handle a value, the highest gets it

    def __init_subclass__(cls) -> None:
        _REGISTERED.append(cls)
        _by_priority.cache_clear()

    def __init__(self, value: Any) -> None:
        self.value = value

    @classmethod
    @abstractmethod
    def handles(cls, value: Any) -> bool:
        """Returns whether this adapter is for the value. It must not import a library to find out."""

    @abstractmethod
    def read(self) -> Any:
        """Returns what the value holds, as tensors, `Sharded` boxes, plain values and containers of those."""

    @cached_property
    def contents(self) -> Any:
        """What `read` returns. It is called only once, because it may be collective or costly."""
        return self.read()

    def load(self, contents: Any) -> None:  # noqa: B027
        """Takes the restored contents back. Their tensors have been filled in place already."""

    @abstractmethod
    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        """Adds the value to a save's tree."""

    @abstractmethod
    def restore(self, saved: SavedValue) -> Any:
        """Plans the restore of the value, and returns what is to stand in its place: usually itself."""


class Stepped(NamedTuple):
    """An optimizer, and the tensors that only its `step` writes. With overlap they are copied later."""

    optimizer: Optimizer
    tensors: list[torch.Tensor]


class ObjectAdapter(Adapter):
    """The base for objects that have a state, such as modules.

    They are found in containers and in each other.

    A subclass needs `handles`, `read` and `load`. The other methods are for those that do more.
    """

    keys_may_have_wrapper_prefixes: ClassVar[bool] = False  # such as `module.`, if another tool saved them
    why_no_overlap: ClassVar[str | None] = (
        None  # if it holds tensors that an optimizer steps, and cannot tell which
    )
    path: KeyPath = ()  # where the state has it first

    def capture(self, *, use_cache: bool) -> Any:
        """Asks the object for its contents, and returns the part in which to look for further objects.

        It is called in the order of the state. With `use_cache`, an adapter that has a fingerprint may put
        the asking off, since its last snapshot may still hold.
        """
        return self.contents

    def runs_user_code(self) -> bool:
        """Returns whether `capture` calls code that is not torch's or ours, and might draw random numbers."""
        return True

    def link(self, others: Sequence["ObjectAdapter"]) -> None:
        """Shows it the state's other objects, once all are captured."""

    def includes(self, value: Any) -> bool:
        """Returns whether it saves another object of the state as a part of its own."""
        return False

    def cache_context(self) -> object:
        """Returns a value that changes whenever other adapters could learn something else from this one."""
        return None

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        return tree.add(self.contents, path)

    def load(self, contents: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a `load`, or a `restore` of its own.")

    def restore(self, saved: SavedValue) -> Any:
        saved.give_back(self.contents, self.load, self.read)
        return self.value

    @property
    def template(self) -> Any:
        """The keys that it expects, by which those of another tool's checkpoint are respelled."""
        return self.contents

    def replicas(self) -> Mapping[int, Ranks]:
        """Returns, by the `id` of a parameter, the ranks that are known to hold the same values."""
        return {}

    def stepped(self) -> Stepped | None:
        """Returns the tensors that an optimizer's step hook can protect, if there are any."""
        return None

    def expected_state(self) -> list[tuple[list[torch.Tensor], int]]:
        """Returns lists of parameters, each with how many tensors of their size training will add."""
        return []


class StateAdapter(ObjectAdapter):
    """The base for values that are saved under keys of their own, and not where the state has them.

    `handles` is asked about the whole state, for which the adapter then stands.
    """


class TensorAdapter(Adapter):
    """The base for values that stand where a tensor could, also inside a module or an optimizer's state.

    A subclass needs `handles` and `read`, which returns a plain tensor, `Sharded` boxes, or a dict of those.
    They must be the value's own memory. If the value cannot be saved, `read` raises ValueError with the
    reason.
    """

    # Whether a list or tuple that holds such a value is saved item by item, and not as one plain value.
    opens_sequences: ClassVar[bool] = True
    # With a name here and a `rebuild`, its values also come back where there is no live one to fill.
    composite: ClassVar[str | None] = None

    @classmethod
    def rebuild(cls, saved: SavedValue, device: torch.device | None, like: torch.Tensor | None) -> Any:
        """Returns a new value from what `add_parts` has saved. `like` is its parameter, if it has one."""
        raise NotImplementedError

    def add_parts(
        self,
        tree: TreeWriter,
        path: KeyPath,
        entry: TensorEntry,
        parts: Mapping[str, Any],
        description: Mapping[str, Any],
    ) -> Branch:
        """Adds the value as its inner tensors, and the plain values that describe it."""
        nodes = [tree.add(part, (*path, name), entry) for name, part in parts.items()]
        nodes += map(tree.add_plain_value, description.values())
        return tree.branch("dict", [*parts, *description], nodes, {COMPOSITE: self.composite})

    def restore_by_copy(self, saved: SavedValue) -> Any:
        """Makes the saved tensor anew and copies it into the live one, as torch's own loader would."""
        live = self.value
        new = saved.take(live.device, like=live)
        if saved.loose:
            return new
        if not isinstance(new, torch.Tensor) or (new.shape, new.dtype) != (live.shape, live.dtype):
            found = f"{dtype_name(new.dtype)} {list(new.shape)}" if isinstance(new, torch.Tensor) else None
            saved.refuse(f"a {type(live).__name__} of {dtype_name(live.dtype)} {list(live.shape)}", found)
        elif new.layout is not live.layout:
            saved.reject(
                f"cannot be filled, because it is {live.layout} here and {new.layout} in the checkpoint"
            )
        else:
            saved.then(partial(copy_into, live, new))
        return live

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        try:
            contents = self.contents
        except ValueError as error:
            raise refusal(dotted(path), error) from None
        return tree.add(contents, path, entry)

    def restore(self, saved: SavedValue) -> Any:
        try:
            contents = self.contents
        except ValueError as error:
            saved.claim()
            saved.reject(f"cannot be filled, because {error}")
            return self.value
        filled = saved.fill(contents)
        if filled is not contents:  # its elements share memory, so it is replaced
            return filled
        saved.then(partial(self.load, contents))
        return self.value


_Base = TypeVar("_Base", bound=Adapter)


def object_adapter(value: Any) -> ObjectAdapter | None:
    """Returns a new adapter for an object that has a state, or None if it has none."""
    if isinstance(value, torch.Tensor | type):
        return None
    return _adapt(value, ObjectAdapter)  # type: ignore[type-abstract]


def state_adapter(state: Any) -> StateAdapter | None:
    """Returns the adapter that stands for a whole state, or None if it needs none."""
    return state if isinstance(state, StateAdapter) else _adapt(state, StateAdapter)  # type: ignore[type-abstract]


def tensor_adapter(value: Any) -> TensorAdapter | None:
    """Returns a new adapter for a value that is like a tensor, or None. A plain tensor needs none."""
    return _adapt(value, TensorAdapter)  # type: ignore[type-abstract]


def composite_adapter(name: str) -> type[TensorAdapter]:
    """Returns the adapter with this `composite`. Raises KeyError if there is none."""
    kinds: list[type[TensorAdapter]] = _by_priority(TensorAdapter)
    return {kind.composite: kind for kind in kinds if kind.composite}[name]


def refusal(name: str, reason: object) -> UnsupportedValueError:
    """Returns the error for a part of the state that could not be given back."""
    return UnsupportedValueError(f"Cannot save {name}: {reason}.")


def _adapt(value: Any, base: type[_Base]) -> _Base | None:
    kinds: list[type[_Base]] = _by_priority(base)
    for kind in kinds:
        if kind.handles(value):
            return kind(value)
    return None
