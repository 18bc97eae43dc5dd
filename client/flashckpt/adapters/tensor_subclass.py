"""The adapters for the subclasses of `torch.Tensor` that have none of their own."""

from typing import Any

import torch

from flashckpt.adapters.base import TensorAdapter, refusal
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state import subclasses, tensors
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.tree import KeyPath, Node, dotted

DESCRIPTION = "~description"  # no attribute can have this name


class TensorSubclassAdapter(TensorAdapter):
    """Saves a subclass as its inner tensors, with no pickle and no detour through full precision."""

    priority = -1
    composite = "subclass"

    @classmethod
    def handles(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and type(value) not in tensors.PLAIN

    @cached_property
    def _unwrapped(self) -> tuple[torch.Tensor, list[Any] | None] | None:
        return None if self.value.is_nested else subclasses.unwrap(self.value)

    def read(self) -> Any:
        if self._unwrapped:
            return self._unwrapped[0]
        if self.value.is_nested:
            raise ValueError("it is nested. Put `list(it.unbind())` in its place")
        if not subclasses.can_flatten(self.value):
            raise ValueError(
                f"it is a {type(self.value).__name__}, which keeps its data in its own way. Give it "
                "`__tensor_flatten__` and `__tensor_unflatten__`, or pass allow_pickle=True"
            )
        return subclasses.flatten(self.value).inner

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        if self._unwrapped:
            plain, description = self._unwrapped
            wrapper = None if description is None else tree.encode(description, path)
            return tree.add(plain, path, entry._replace(wrapper=wrapper))
        try:
            inner = self.contents
        except ValueError as error:
            if tree.allow_pickle and not self.value.is_nested:
                return tree.add_plain_value(self.value)
            raise refusal(dotted(path), error) from None
        description = subclasses.flatten(self.value).description
        return self.add_parts(tree, path, entry, inner, {DESCRIPTION: description})

    def restore(self, saved: SavedValue) -> Any:
        if self._unwrapped and saved.tensor_type:
            plain, description = self._unwrapped
            # The context of a wrapper with memory of its own is its attributes, which stay as they are.
            if description is None or description[1] is None or saved.fits_wrapper(description):
                saved.fill(plain)
                return self.value
        elif saved.composite == self.composite and not self._unwrapped and subclasses.can_flatten(self.value):
            inner, description = subclasses.flatten(self.value)
            parts = saved.children()
            alike = parts.keys() == {*inner, DESCRIPTION} and parts[DESCRIPTION].equals(description)
            if alike and all(parts[name].fits(part) for name, part in inner.items()):
                parts[DESCRIPTION].claim()
                for name, part in inner.items():
                    parts[name].fill(part)
                return self.value
        return self.restore_by_copy(saved)

    @classmethod
    def rebuild(cls, saved: SavedValue, device: torch.device | None, like: torch.Tensor | None) -> Any:
        parts = {key: part.read_now(device) for key, part in saved.children().items()}
        inner = {str(key): part for key, part in parts.items() if key != DESCRIPTION}
        made = subclasses.unflatten(inner, parts[DESCRIPTION], saved.classes)
        return parts if made is None else made


class LazyTensorAdapter(TensorAdapter):
    """Saves that a lazy parameter or buffer has no shape yet. Its module's hook gives it the saved one."""

    composite = "lazy"

    @classmethod
    def handles(cls, value: Any) -> bool:
        return torch.nn.parameter.is_lazy(value)

    def read(self) -> dict[str, Any]:
        return {}

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        return self.add_parts(tree, path, entry, {}, {})

    def restore(self, saved: SavedValue) -> Any:
        if saved.composite == self.composite:
            saved.claim()
        elif saved.tensor_type:
            new = saved.take_whole(self.value.device)
            saved.then(lambda: self.value.materialize(new.shape, dtype=new.dtype))
            saved.then(lambda: self.value.copy_(new))
        else:
            saved.refuse("a lazy tensor")
        return self.value

    @classmethod
    def rebuild(cls, saved: SavedValue, device: torch.device | None, like: torch.Tensor | None) -> Any:
        return torch.nn.UninitializedParameter()
