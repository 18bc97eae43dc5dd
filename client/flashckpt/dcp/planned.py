"""Turns a DCP save plan back into a state, so that it takes the one save path.

A planner deals a replicated key to one rank only. The reader wants each rank's tree whole, so the ranks tell
each other their keys. A tensor that was dealt to others then stands in the tree with no boxes, and a small
tensor or plain value is saved by every rank that has it.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from flashckpt.adapters.base import refusal
from flashckpt.restore.foreign import archive
from flashckpt.session.group import Group
from flashckpt.state import subclasses, tensors
from flashckpt.state.flat import RAW, Flattened, Whole, nest, path_for
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Sharded, ShardSpec
from flashckpt.state.values import dtype_name
from flashckpt_proto.errors import DamagedError, UnsupportedValueError, UsageError
from flashckpt_proto.formats.schema import SMALL_BYTES

_CALL = "dcp.save()"


class _Kind(NamedTuple):
    """What a planner has planned under one key. A plain value has no dtype."""

    item_type: str
    dtype: str = ""
    shape: Sequence[int] = ()


def planned_state(plan: SavePlan, planner: SavePlanner, group: Group, save_id: str) -> Flattened:
    """Returns the state that a save plan stands for. Collective: if one rank fails, all raise."""
    items: dict[str, list[WriteItem]] = {}
    for item in plan.items:
        items.setdefault(item.index.fqn, []).append(item)
    # A cached plan may carry the paths of an earlier state.
    paths = getattr(planner, "mappings", None) or plan.planner_data
    own = {key: _kind(found[0]) for key, found in items.items()}
    kinds = group.agree(_CALL, lambda: own, lambda ranks: {k: v for rank in ranks for k, v in rank.items()})
    resolver, states = _Resolver(planner, group), []

    def build() -> None:
        keys = {
            **dict.fromkeys(key for key in (paths if type(paths) is dict else ()) if key in kinds),
            **items,
        }
        leaves = [
            (path_for(key, paths), resolver.leaf(key, _Kind(*kinds[key]), items.get(key, []))) for key in keys
        ]
        try:
            states.append(Flattened(nest(leaves), save_id))
        except ValueError as error:
            raise UsageError(f"The planner's keys do not form a tree: {error}.") from None

    group.agree(_CALL, build)
    return states[0]


def _kind(item: WriteItem) -> _Kind:
    data = item.tensor_data
    if data is None:
        return _Kind(item.type.name)
    return _Kind(item.type.name, dtype_name(data.properties.dtype), list(data.size))


class _Resolver:
    """Asks a planner for its items, and turns them into the leaves of a state."""

    def __init__(self, planner: SavePlanner, group: Group) -> None:
        self._planner = planner
        self._ranks, self._me = tuple(sorted(group.members)), (group.members[group.rank],)

    def leaf(self, key: str, kind: _Kind, items: list[WriteItem]) -> Any:
        if not kind.dtype:
            item = items[0] if items else WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)
            return self._value(key, self._planner.resolve_data(item))
        dtype, shape = getattr(torch, kind.dtype), tuple(kind.shape)
        if kind.item_type == WriteItemType.TENSOR.name and math.prod(shape) * dtype.itemsize < SMALL_BYTES:
            return self._tensor(items[0] if items else _whole_item(key, dtype, torch.Size(shape)), dtype)
        held = [(box, item) for item in items if (box := _box(item)).volume]
        spec = ShardSpec(shape, tuple(box for box, _ in held), self._ranks, self._me, self._ranks)
        return Sharded(spec, dtype, [self._tensor(item, dtype) for _, item in held])

    def _tensor(self, item: WriteItem, dtype: torch.dtype) -> torch.Tensor:
        tensor, sizes = self._planner.resolve_data(item), _box(item).sizes
        if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.shape) != (dtype, sizes):
            gave = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "bytes"
            raise refusal(item.index.fqn, f"the planner planned {dtype} {list(sizes)}, and gave {gave}")
        unwrapped = (tensor, None) if type(tensor) in tensors.PLAIN else subclasses.unwrap(tensor)
        if unwrapped is None or not tensors.is_dense(unwrapped[0]):
            reason = "DCP plans one block of bytes for it, and it has several. Use `save_checkpoint` for it"
            raise refusal(item.index.fqn, reason)
        return unwrapped[0].detach()

    def _value(self, key: str, data: Any) -> Whole:
        if not isinstance(data, io.BytesIO):
            raise refusal(key, f"the planner planned bytes, and gave a {type(data).__name__}")
        source = _Bytes(key, data.getvalue())
        try:  # this process has just pickled it. The save decides whether it could be read back without that.
            return Whole(archive.read(source, 0, source.size(), allow_pickle=True, lazy=False))
        except DamagedError:
            return Whole((RAW, source.data))
        except UnsupportedValueError as error:
            raise refusal(key, "what the planner has pickled cannot be unpickled") from error


@dataclass
class _Bytes:
    """A `Source` over bytes in memory."""

    name: str
    data: bytes

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]
            offset += len(buffer)

    def size(self) -> int:
        return len(self.data)


def _box(item: WriteItem) -> Box:
    assert item.tensor_data is not None
    return Box(tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes))


def _whole_item(key: str, dtype: torch.dtype, shape: torch.Size) -> WriteItem:
    corner = torch.Size([0] * len(shape))
    data = TensorWriteData(ChunkStorageMetadata(corner, shape), TensorProperties(dtype), shape)
    return WriteItem(MetadataIndex(key, corner), WriteItemType.TENSOR, tensor_data=data)
