"""The classes that adapters derive from, and the registry. Defining a subclass registers it."""

import importlib
import inspect
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer

from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state.sharding.shard_spec import Ranks
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats.tree import KeyPath, Node, dotted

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
    path: KeyPath = ()  # where the state has it first

    def capture(self, *, use_cache: bool) -> Any:
        """Asks the object for its contents, and returns the part in which to look for further objects.

        It is called in the order of the state. With `use_cache`, an adapter that has a fingerprint may put
        the asking off, since its last snapshot may still hold.
        """
        return self.contents

    def link(self, others: Sequence["ObjectAdapter"]) -> None:
        """Shows it the state's other objects, once all are captured."""

    def cache_context(self) -> object:
        """Returns a value that changes whenever other adapters could learn something else from this one."""
        return None

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        return tree.add(self.contents, path)

    def load(self, contents: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a `load`, or a `restore` of its own.")

    def restore(self, saved: SavedValue) -> Any:
        saved.then(partial(self.load, saved.match(self.contents)))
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


class TensorAdapter(Adapter):
    """The base for values that stand where a tensor could, also inside a module or an optimizer's state.

    A subclass needs `handles` and `read`, which returns a plain tensor, `Sharded` boxes, or a dict of those.
    They must be the value's own memory. If the value cannot be saved, `read` raises ValueError with the
    reason.
    """

    # Whether a list or tuple that holds such a value is saved item by item, and not as one plain value.
    opens_sequences: ClassVar[bool] = True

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


def tensor_adapter(value: Any) -> TensorAdapter | None:
    """Returns a new adapter for a value that is like a tensor, or None. A plain tensor needs none."""
    return _adapt(value, TensorAdapter)  # type: ignore[type-abstract]


def refusal(name: str, reason: object) -> UnsupportedValueError:
    """Returns the error for a part of the state that could not be given back."""
    return UnsupportedValueError(f"Cannot save {name}: {reason}.")


def _adapt(value: Any, base: type[_Base]) -> _Base | None:
    kinds: list[type[_Base]] = _by_priority(base)
    for kind in kinds:
        if kind.handles(value):
            return kind(value)
    return None
