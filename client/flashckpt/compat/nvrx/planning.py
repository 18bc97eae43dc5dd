"""Gives a state dict the meaning that it has for PyTorch's stock planner."""

from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch.distributed.checkpoint import DefaultSavePlanner

from flashckpt.state import tensors
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, ShardSpec
from flashckpt_proto.formats.schema import SMALL_BYTES


def is_stock(planner: Any) -> bool:
    """Returns whether this is PyTorch's own planner, whose decisions are known without asking it."""
    return planner is None or (type(planner) is DefaultSavePlanner and planner.flatten_state_dict)


def digest(state_dict: dict[str, Any]) -> str:
    """Returns a hash of the large plain tensors' keys and types. A planner takes equal ones for replicas."""
    return xxhash.xxh3_64_hexdigest(ascii(sorted(_described(state_dict, ""))).encode())


def replicated(value: Any, ranks: tuple[Ranks, Ranks]) -> Any:
    """Marks the large plain tensors as replicas, so they reach the disk once.

    `ranks` are this one, and all.
    """
    if _is_large(value):
        shape, (own, everyone) = tuple(value.shape), ranks
        return Sharded(
            ShardSpec(shape, (Box.whole(shape),), own, everyone, everyone), value.dtype, [value.detach()]
        )
    if isinstance(value, dict):
        return {key: replicated(item, ranks) for key, item in value.items()}
    return [replicated(item, ranks) for item in value] if type(value) is list else value


def _described(value: Any, path: str) -> Iterator[str]:
    if _is_large(value):
        yield f"{path} {value.dtype} {value.shape}"
    elif isinstance(value, dict) or type(value) is list:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, torch.Tensor | dict | list):
                yield from _described(item, f"{path}/{key!r}")


def _is_large(value: Any) -> bool:
    return type(value) in tensors.PLAIN and not tensors.why_unsupported(value) and value.nbytes >= SMALL_BYTES
