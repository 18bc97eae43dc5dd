"""The adapter for torch's own quantized tensors, which a converted model has."""

from typing import Any

import torch

from flashckpt.adapters.base import TensorAdapter, refusal
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state import tensors
from flashckpt.torch_private.tensors import quantized_from_codes
from flashckpt_proto.formats.tree import KeyPath, Node, dotted

_DTYPES = (torch.qint8, torch.quint8, torch.qint32)


class QuantizedTensorAdapter(TensorAdapter):
    """Saves the integer codes, with their scales and zero points."""

    composite = "quantized"

    @classmethod
    def handles(cls, value: Any) -> bool:
        return type(value) in tensors.PLAIN and value.is_quantized

    def read(self) -> dict[str, Any]:
        tensor = self.value
        if tensor.qscheme() is torch.per_tensor_affine:
            return {
                "codes": tensor.int_repr(),
                "scale": tensor.q_scale(),
                "zero_point": tensor.q_zero_point(),
            }
        return {
            "codes": tensor.int_repr(),
            "scale": tensor.q_per_channel_scales(),
            "zero_point": tensor.q_per_channel_zero_points(),
            "axis": tensor.q_per_channel_axis(),
        }

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        if self.value.dtype not in _DTYPES:
            raise refusal(dotted(path), f"its dtype {self.value.dtype} is not supported")
        return self.add_parts(tree, path, entry, self.contents, {})

    def restore(self, saved: SavedValue) -> Any:
        """Returns a new tensor. A module unpacks its weights for each state dict, so none is its own."""
        return saved.take(self.value.device)

    @classmethod
    def rebuild(cls, saved: SavedValue, device: torch.device | None, like: torch.Tensor | None) -> Any:
        parts = {key: part.read_now(device) for key, part in saved.children().items()}
        return quantized_from_codes(parts["codes"], parts["scale"], parts["zero_point"], parts.get("axis"))
