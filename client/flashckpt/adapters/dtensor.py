"""The adapter for `DTensor`, which FSDP2 and tensor parallelism use."""

from typing import Any

import torch

from flashckpt.adapters.base import TensorAdapter, refusal
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state import subclasses, tensors
from flashckpt.state.sharding import dtensors
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.tree import KeyPath, Node, dotted

_LOCAL, _LAYOUT = "local", "layout"
_SAME_RANKS_ONLY = (
    "was saved as each rank's own shard, because a quantized tensor cannot be cut anew. Restore it on the "
    "same ranks with the same sharding, or leave it out of the state"
)


class DTensorAdapter(TensorAdapter):
    """Describes a DTensor as the boxes that this rank holds. It does not communicate.

    If its local part is a composite, such as torchao's 8-bit state, each rank saves that for itself.
    """

    composite = "local shard"

    @classmethod
    def handles(cls, value: Any) -> bool:
        return dtensors.is_dtensor(value)

    @cached_property
    def _unwrapped(self) -> tuple[torch.Tensor, list[Any] | None] | None:
        local = dtensors.local_of(self.value)
        return (local, None) if type(local) in tensors.PLAIN else subclasses.unwrap(local)

    def read(self) -> Any:
        if self._unwrapped:
            return dtensors.local_boxes(self.value, self._unwrapped[0])
        return {_LOCAL: dtensors.local_of(self.value)}

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        if self._unwrapped and not (entry.uneven_stays_local and dtensors.is_uneven(self.value)):
            description = self._unwrapped[1]
            wrapper = None if description is None else tree.encode(description, path)
            return super().save(tree, path, entry._replace(wrapper=wrapper) if wrapper else entry)
        try:
            layout = _layout(self.value)
        except ValueError as error:
            raise refusal(dotted(path), error) from None
        local = {_LOCAL: dtensors.local_of(self.value)}
        return self.add_parts(
            tree, path, TensorEntry(trained=True, is_frozen=entry.is_frozen), local, {_LAYOUT: layout}
        )

    def restore(self, saved: SavedValue) -> Any:
        if saved.composite != self.composite and self._unwrapped:
            return super().restore(saved)
        if saved.composite != self.composite:
            saved.claim()
            saved.refuse(f"a sharded {type(dtensors.local_of(self.value)).__name__}, which cannot be cut out")
        elif saved.is_own() and (parts := saved.children())[_LAYOUT].equals(_layout(self.value)):
            parts[_LAYOUT].claim()
            parts[_LOCAL].fill(dtensors.local_of(self.value))
        else:
            saved.claim()
            saved.reject(_SAME_RANKS_ONLY)
        return self.value

    @classmethod
    def rebuild(cls, saved: SavedValue, device: torch.device | None, like: torch.Tensor | None) -> Any:
        if not saved.is_own() or (like is not None and not dtensors.is_dtensor(like)):
            return saved.reject(_SAME_RANKS_ONLY)
        parts = {key: part.read_now(device) for key, part in saved.children().items()}
        if like is None:
            return parts
        shape, dims, _ = parts[_LAYOUT]
        try:
            made = dtensors.from_local(like, parts[_LOCAL], shape, list(dims))
            if _layout(made) == parts[_LAYOUT]:
                return made
        except ValueError:  # the live mesh gives this rank a shard of another shape
            pass
        return saved.reject(_SAME_RANKS_ONLY)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns the whole shape, the sharded dimensions and this rank's boxes, as plain values."""
    spec = dtensors.spec_of(tensor)
    return spec.shape, spec.dims, tuple((box.offsets, box.sizes) for box in spec.boxes)
