"""The adapter for sparse tensors, in the COO layout and the four compressed ones."""

from typing import Any

import torch

from flashckpt.adapters.base import TensorAdapter
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.state import tensors
from flashckpt.torch_private.tensors import coo_parts
from flashckpt_proto.formats.tree import KeyPath, Node

_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_COMPRESSED = {
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, *_COMPRESSED)}


class SparseTensorAdapter(TensorAdapter):
    """Saves the indices and the values as they are. Coalescing them would change the order of later sums."""

    composite = "sparse"

    @classmethod
    def handles(cls, value: Any) -> bool:
        return type(value) in tensors.PLAIN and str(value.layout) in _LAYOUTS

    def read(self) -> dict[str, torch.Tensor]:
        tensor = self.value.detach()
        if tensor.layout is torch.sparse_coo:
            return dict(zip(("indices", "values"), coo_parts(tensor)))
        return {name: getattr(tensor, name)() for name in (*_COMPRESSED[tensor.layout], "values")}

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        tensor = self.value
        is_coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
        description = {"layout": str(tensor.layout), "shape": tuple(tensor.shape), "coalesced": is_coalesced}
        # Replicas of one sparse tensor may list their elements in different orders, so each saves its own.
        return self.add_parts(tree, path, entry._replace(replicas=None), self.contents, description)

    def restore(self, saved: SavedValue) -> Any:
        return self.restore_by_copy(saved)

    @classmethod
    def rebuild(cls, saved: SavedValue, device: torch.device | None, like: torch.Tensor | None) -> Any:
        parts = {key: part.read_now(device) for key, part in saved.children().items()}
        layout, values, shape = _LAYOUTS[parts["layout"]], parts["values"], parts["shape"]
        # An index that is out of range would otherwise corrupt memory.
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(
                parts["indices"], values, shape, check_invariants=True, is_coalesced=parts["coalesced"]
            )
        compressed, plain = (parts[name] for name in _COMPRESSED[layout])
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=layout, check_invariants=True
        )
