"""Gives a foreign checkpoint the index of a save by one rank, as if its chunks lay in one data file."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from flashckpt.restore.foreign.contents import Chunk, Deferred, ReadOptions, Stored
from flashckpt.state import module_metadata, packing, tensors, values
from flashckpt.state.containers import MAPPINGS, SCALARS, SEQUENCES
from flashckpt.state.optimizers import GROUPS
from flashckpt.torch_private.modules import metadata_of
from flashckpt_proto.formats import index, tree
from flashckpt_proto.formats.schema import Schema, TensorHint, TensorType
from flashckpt_proto.formats.tree import Branch, KeyPath, Node
from flashckpt_proto.rpc import agent_pb2 as pb

MAX_NODES = 5_000_000


class ForeignIndex:
    """The index, chunks and plain values of one foreign checkpoint.

    `containers` are the keys whose `Deferred` must be opened, since the state looks inside them.
    """

    def __init__(self, name: str, contents: Any, options: ReadOptions, containers: Collection[str]) -> None:
        self.values: list[Any] = []
        self.chunks: list[Chunk] = []  # by their row in the piece table
        self._tensors: list[Stored] = []
        self._loaded: dict[int, Stored] = {}
        self._options, self._containers = options, containers
        self._left = MAX_NODES
        root = self._node(contents, ())
        self.bare = not isinstance(root, Branch)  # the checkpoint is one tensor or value
        self.index = self._index(name, root if isinstance(root, Branch) else Branch("list", {0: root}))

    def _node(self, value: Any, path: KeyPath) -> Node:
        """Returns the tree of a value, and collects its tensors and plain values."""
        self._left -= 1
        if self._left < 0 or len(path) >= tree.MAX_DEPTH:
            raise ValueError(f"it has over {MAX_NODES} entries or {tree.MAX_DEPTH} levels")
        if isinstance(value, Deferred) and (GROUPS in path[-1:] or tree.dotted(path) in self._containers):
            value = value.load()
        if tensors.is_dense(value) and not tensors.why_unsupported(value):
            value = self._loaded.setdefault(id(value), Stored.of(value))
        if isinstance(value, Stored):
            self._tensors.append(value)
            return len(self._tensors) - 1
        kind = type(value)
        if path and packing.is_large(value) and packing.pack(value):
            self.values.append(value)
            return -len(self.values)
        if kind in MAPPINGS and (kind is not defaultdict or values.factory_name(value) is not None):
            keys = [values.to_key(key, allow_pickle=self._options.allow_pickle) for key in value]
            children = {key: self._node(item, (*path, key)) for key, item in zip(keys, value.values())}
            return Branch(MAPPINGS[kind], children, _notes(value))
        if kind in SEQUENCES and (not path or self._has_branches(value)):
            return Branch(SEQUENCES[kind], {n: self._node(item, (*path, n)) for n, item in enumerate(value)})
        self.values.append(value)
        return -len(self.values)

    def _has_branches(self, items: Any) -> bool:
        self._left -= 1
        if self._left < 0:
            return True
        return not SCALARS.issuperset(map(type, items)) and any(
            isinstance(item, dict | Stored | Deferred | torch.Tensor)
            or (type(item) in SEQUENCES and self._has_branches(item))
            for item in items
        )

    def _index(self, name: str, root: Branch) -> index.Index:
        """Lays the chunks end to end, and returns the index of that imagined data file."""
        firsts: dict[Stored, int] = {}
        aliases = {n: first for n, s in enumerate(self._tensors) if (first := firsts.setdefault(s, n)) != n}
        types = [
            TensorType(values.dtype_name(s.dtype), s.shape, s.form, (0, 1), False) for s in self._tensors
        ]
        width = max((len(stored.shape) for stored in firsts), default=0)
        rows, end = [], 0
        for stored, number in firsts.items():
            padding = width - len(stored.shape)
            for chunk in stored.chunks:
                if nbytes := chunk.box.volume * stored.dtype.itemsize:
                    # One byte stands for the frame that a piece of ours has before its payload.
                    row = [number, end, end, end + 1, nbytes, end + 1 + nbytes]
                    rows.append([*row, *chunk.box.offsets, *[0] * padding, *chunk.box.sizes, *[1] * padding])
                    self.chunks.append(chunk)
                    end += 1 + nbytes
        table = np.array(rows, np.int64).reshape(len(rows), index.BOX + 2 * width)
        hints = {number: TensorHint(each.order) for number, each in enumerate(self._tensors) if each.order}
        packed = index.PackedLayout.pack(Schema(root, types, aliases, len(self.values), hints), table, [])
        seal = pb.Seal(
            rank=self._options.rank, world_size=self._options.world_size, size=end, values_offset=end
        )
        value_table = np.zeros((len(self.values), index.VALUE_COLUMNS), np.int64)
        value_table[:, index.VALUE_OFFSET] = end
        draft, size = packed.draft(seal, value_table), packed.size(seal, value_table)
        if size > index.MAX_BYTES:
            raise ValueError(f"its index would be over {index.MAX_BYTES} bytes")
        return index.Index(name, draft.ljust(size, b"\0"), draft=True)


def _notes(mapping: Any) -> dict[str, Any] | None:
    if type(mapping) is defaultdict:
        return {"factory": values.factory_name(mapping)}
    return module_metadata.to_notes(metadata_of(mapping))
