"""The adapter for NumPy's arrays."""

from functools import partial
from typing import Any

import numpy as np
import torch

from flashckpt.adapters.base import TensorAdapter
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state.tensors import is_saved_as_tensor
from flashckpt_proto.formats.tree import KeyPath, Node

_CPU = torch.device("cpu")


class NumpyArrayAdapter(TensorAdapter):
    """Saves a large array as a tensor and a small one as a plain value, and fills either in place."""

    opens_sequences = False  # a list of small arrays is stored as one plain value

    @classmethod
    def handles(cls, value: Any) -> bool:
        return type(value) is np.ndarray

    def read(self) -> torch.Tensor:
        return torch.from_numpy(self.value if self._torch_can_view() else self.value.copy())

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        if is_saved_as_tensor(self.value):
            return tree.add(self.contents, path, entry._replace(form="numpy"))
        return tree.add_plain_value(self.value)

    def restore(self, saved: SavedValue) -> Any:
        live, kind = self.value, saved.tensor_type
        if saved.loose:  # an array that `state_dict()` returned may grow and shrink
            return saved.take_whole(_CPU)
        if kind and (kind.dtype, kind.shape) != (live.dtype.name, live.shape):
            saved.claim()
            saved.refuse(f"{live.dtype.name} {list(live.shape)}")
            return live
        if kind and self._torch_can_view():
            return live if saved.fill(self.contents) is self.contents else saved.take_whole(_CPU)
        new = np.asarray(saved.take_whole(None)) if kind else saved.take_whole(_CPU)
        if not kind and (type(new) is not np.ndarray or (new.shape, new.dtype) != (live.shape, live.dtype)):
            found = f"{new.dtype} {list(new.shape)}" if type(new) is np.ndarray else None
            saved.refuse(f"{live.dtype} {list(live.shape)}", found)
        elif live.flags.writeable and saved.may_refill(live, new):
            saved.then(partial(np.copyto, live, new))
            return live
        return new

    def _torch_can_view(self) -> bool:
        array = self.value
        steps_forward = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
        return bool(array.dtype.isnative and array.flags.writeable and steps_forward)
