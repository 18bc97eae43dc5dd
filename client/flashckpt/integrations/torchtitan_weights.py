"""Lists a torchtitan model's weights under the keys of its `state_dict`, with no gather and no copy.

The model's own `state_dict` gathers each fused `wqkv`, and copies it into `wq`, `wk` and `wv`. Here those
three are boxes of this rank's part of the fused weight.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from flashckpt.adapters.base import refusal
from flashckpt.integrations.private.torchtitan import FusedHeads, fused_state_dict
from flashckpt.state.sharding import dtensors
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Sharded, ShardSpec

_Source = tuple[int, int, int]  # the number of one of the fused weight's boxes, a row of it, and how many


def weights_of(model_parts: Sequence[nn.Module]) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for model in model_parts:
        state, fused = fused_state_dict(model)
        for key, value in state.items():
            if heads := fused.get(id(value)):
                weights.update(_split(key, value, heads))
            else:
                weights[key] = value
    return weights


def load_weights(model_parts: Sequence[nn.Module], weights: dict[str, Any]) -> None:
    """Runs the models' loaders on the filled weights, for those that another hook had copied."""
    others = {key: value for key, value in weights.items() if not isinstance(value, Sharded)}
    for model in model_parts:
        model.load_state_dict(others, strict=False)


def _split(key: str, weight: torch.Tensor, heads: FusedHeads) -> dict[str, Sharded]:
    if dtensors.is_dtensor(weight):
        fused = dtensors.local_boxes(weight)
    else:
        own, shape = (torch.distributed.get_rank(),), tuple(weight.shape)
        fused = Sharded(ShardSpec(shape, (Box.whole(shape),), own, own, own), weight.dtype, [weight])
    prefix, _, suffix = key.rpartition("wqkv")
    return {
        f"{prefix}{name}{suffix}": Sharded(
            spec, fused.dtype, [fused.parts[box].narrow(0, row, rows) for box, row, rows in sources]
        )
        for name, (spec, sources) in zip(("wq", "wk", "wv"), _split_spec(fused.spec, heads))
    }


@lru_cache(maxsize=256)
def _split_spec(fused: ShardSpec, heads: FusedHeads) -> list[tuple[ShardSpec, list[_Source]]]:
    """Returns the sharding of `wq`, `wk` and `wv`, each with where its boxes lie in the fused weight's."""
    size, queries = heads.head_size, heads.head_size * heads.queries_per_key
    period, found = queries + 2 * size, []
    groups, rest = divmod(fused.shape[0], period)
    if rest:
        raise refusal("wqkv", f"its {fused.shape[0]} rows are no whole number of groups of {period}")
    for start, length in ((0, queries), (queries, size), (queries + size, size)):
        boxes, sources = [], []
        for number, box in enumerate(fused.boxes):
            for group in range(groups):
                origin = group * period + start
                first, last = max(origin, box.offsets[0]), min(origin + length, box.offsets[0] + box.sizes[0])
                if first < last:
                    offset = group * length + first - origin
                    boxes.append(Box((offset, *box.offsets[1:]), (last - first, *box.sizes[1:])))
                    sources.append((number, first - box.offsets[0], last - first))
        found.append((replace(fused, shape=(groups * length, *fused.shape[1:]), boxes=tuple(boxes)), sources))
    return found
