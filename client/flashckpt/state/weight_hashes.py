"""The fingerprint of a frozen weight: a hash of all its bytes that any device computes where they lie.

It is the sum of each 32-bit word (or smaller element) times `_BASE` to the power of its position in the whole
tensor, modulo 2**64. So it is the same on every device and for any strides, and the fingerprints of a
tensor's shards add up to the whole's. It tells mistakes, and does not resist forgery.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from flashckpt.state.sharding.boxes import Box

MODULUS = 1 << 64
_BASE = 0x9E37_79B9_7F4A_7C15
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 1 << 17, 1 << 22  # elements, each of which takes 16 bytes on the way


class Shard(NamedTuple):
    """A local tensor, and its place in a whole one."""

    tensor: torch.Tensor
    box: Box
    shape: tuple[int, ...]  # of the whole

    @property
    def memory(self) -> tuple[object, ...]:
        """A value that is equal for tied weights, which need be hashed only once."""
        tensor = self.tensor
        return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.stride(), self.box, self.shape


@torch.no_grad()
def fingerprints(shards: Iterable[Shard]) -> list[int]:
    """Returns each shard's fingerprint. It waits for each device only once."""
    sums: dict[torch.device, list[torch.Tensor]] = {}
    owners: dict[torch.device, list[tuple[int, int]]] = {}  # each sum's shard, and its first word's position
    found = []
    for number, (tensor, box, shape) in enumerate(shards):
        found.append(0)
        words = max(1, tensor.element_size() // 4)
        strides = [words * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        for chunk in _chunks(box, _CHUNK_ON_CPU if tensor.is_cpu else _CHUNK_ON_DEVICE):
            sums.setdefault(tensor.device, []).append(_weighted_sum(chunk.within(box).of(tensor), strides))
            position = sum(map(int.__mul__, chunk.offsets, strides))
            owners.setdefault(tensor.device, []).append((number, position))
    for device, its_sums in sums.items():
        for (number, position), total in zip(owners[device], torch.stack(its_sums).tolist()):
            found[number] = (found[number] + total * pow(_BASE, position, MODULUS)) % MODULUS
    _powers.cache_clear()  # they may take a device's memory
    return found


def _chunks(box: Box, limit: int) -> Iterator[Box]:
    if box.volume <= limit:
        if box.volume:
            yield box
        return
    dim = box.first_split()
    rows = box.sizes[dim]
    step = max(1, limit // (box.volume // rows))
    for row in range(0, rows, step):
        yield from _chunks(box.narrow(dim, row, min(step, rows - row)), limit)


def _weighted_sum(chunk: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns the fingerprint that the chunk would have at position 0. `strides` count words of the whole."""
    flat = chunk.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,)).view(_WORDS[min(chunk.element_size(), 4)])
    total = flat.view(*chunk.shape, -1).long()
    for stride in reversed([*strides, 1]):
        if (size := total.shape[-1]) == 1:
            total = total.squeeze(-1)
        else:
            total = total.mul_(_powers(stride, (size - 1).bit_length(), total.device)[:size]).sum(-1)
    return total


@lru_cache(maxsize=16)
def _powers(stride: int, bits: int, device: torch.device) -> torch.Tensor:
    """Returns the first 2**bits powers of `_BASE` ** stride."""
    factors = np.full(1 << bits, pow(_BASE, stride, MODULUS), np.uint64)
    factors[0] = 1
    return torch.from_numpy(np.cumprod(factors).view(np.int64)).to(device)
