"""Decides which tensors may be copied after the call has returned, and detects changes to them.

Only an optimizer's parameters and state are deferred, because only their writer can be held back.
"""

import operator
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from flashckpt import devices
from flashckpt.adapters.base import tensor_adapter
from flashckpt.save.planner.layout import Layout
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.state import tensors
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.torch_private.tensors import version_of

_PROBE_BYTES = 8


def tensors_within(snapshot: Snapshot, containers: Iterable[torch.Tensor]) -> frozenset[int]:
    """Returns the numbers of the snapshot's tensors that lie in the memory of `containers`.

    Going by memory also finds the views that a `state_dict` holds.
    """
    extents = sorted(_extent(part) for container in containers for part in _local_parts(container))
    return frozenset(n for n, tensor in enumerate(snapshot.tensors) if _is_inside(_extent(tensor), extents))


class Deferral:
    """The tensors of one layout that are copied after the call. It is kept while none of them moves.

    Attributes:
        deferred: their numbers in the snapshot.
        found_any: whether the snapshot has any stepped tensor, even if other ranks save all of those.
        covers_samples: whether every replicated tensor is a stepped one, so that sampling them can wait too.
        probed: the tensor's number for each row of the next two, which have one row for each CPU piece.
        probe_addresses: the addresses of the piece's first, middle and last eight bytes.
        probe_positions: where those bytes go in the slot.
    """

    def __init__(self, snapshot: Snapshot, layout: Layout, stepped: list[torch.Tensor]) -> None:
        found = tensors_within(snapshot, stepped)
        self.found_any = bool(found)
        self.deferred = found & {piece.tensor_index for piece in layout.pieces}
        replicated = (box for partitioner in layout.partitioners for box in partitioner.boxes)
        self.covers_samples = found.issuperset(box.tensor_index for box in replicated)
        self._watched = sorted(found)
        self._layout, self._identity = layout, self._identify(snapshot, stepped)
        rows = [
            (index, snapshot.addresses[index] + piece.offset, piece.position, piece.nbytes)
            for piece in layout.pieces
            if (index := piece.tensor_index) in found and not layout.accelerators[index]
            if layout.is_raw(piece) and piece.nbytes >= _PROBE_BYTES
        ]
        self.probed, addresses, positions, sizes = np.array(rows, np.int64).reshape(-1, 4).T
        last = sizes - _PROBE_BYTES
        offsets = np.stack([np.zeros_like(sizes), np.minimum(sizes // 2, last), last], axis=1)
        self.probe_addresses = addresses[:, None] + offsets
        self.probe_positions = positions[:, None] + offsets

    def fits(self, snapshot: Snapshot, layout: Layout, stepped: list[torch.Tensor]) -> bool:
        """Returns whether it still holds for this save."""
        return layout is self._layout and self._identity == self._identify(snapshot, stepped)

    def _identify(self, snapshot: Snapshot, stepped: list[torch.Tensor]) -> tuple[list[int], list[int]]:
        """Returns the addresses of the snapshot's stepped tensors, and the ids of the optimizers' own."""
        return list(map(snapshot.addresses.__getitem__, self._watched)), list(map(id, stepped))


class MutationDetector:
    """Remembers the deferred tensors as they were at the call. It can show a change, but not rule one out.

    Version counters miss writes through `.data` and by fused kernels, so on the CPU a few bytes of each
    tensor are also compared with what has reached the slot.
    """

    def __init__(self, snapshot: Snapshot, deferral: Deferral, stepped: list[torch.Tensor]) -> None:
        self._snapshot, self._deferral, self._stepped = snapshot, deferral, stepped
        self.deferred, self.covers_samples = deferral.deferred, deferral.covers_samples
        self._versions = _versions(stepped)
        self._probes = tensors.words_at(tensors.address_space(), deferral.probe_addresses)
        # A tensor that is given other memory would free the old memory while that is being read.
        self._storages = list(map(torch.Tensor.untyped_storage, snapshot.tensors))
        # FSDP1's cached views do not own their memory, so a move shows only in the storages behind them.
        self._borrowed_addresses = list(map(torch.UntypedStorage.data_ptr, snapshot.borrowed))

    def find_change(self, slot: memoryview) -> str | None:
        """Returns the key of a tensor that has changed, if any. The CPU's pieces must be in the slot."""
        snapshot, deferral = self._snapshot, self._deferral
        copied = tensors.words_at(slot, deferral.probe_positions)
        changed: list[int] = deferral.probed[(copied != self._probes).any(axis=1)].tolist()
        addresses = list(map(torch.Tensor.data_ptr, snapshot.tensors))
        if addresses != snapshot.addresses:
            changed += [n for n in self.deferred if addresses[n] != snapshot.addresses[n]]
        borrowed_now = map(torch.UntypedStorage.data_ptr, snapshot.borrowed)
        if moved := set(
            compress(self._borrowed_addresses, map(operator.ne, borrowed_now, self._borrowed_addresses))
        ):
            changed += [n for n in self.deferred if self._storages[n].data_ptr() in moved]
        versions = _versions(self._stepped)
        if versions != self._versions:
            written = [t for t, now, then in zip(self._stepped, versions, self._versions) if now != then]
            changed += tensors_within(snapshot, written) & self.deferred
        if not changed:
            return None
        return snapshot.path_of(bisect_right(snapshot.first_tensors(), min(changed)) - 1)


def _versions(stepped: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(version_of, stepped))
    except RuntimeError:  # a tensor that was made in inference mode has no version
        return [0 if tensor.is_inference() else version_of(tensor) for tensor in stepped]


class _Extent(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    device: str
    start: int
    end: int


def _local_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the plain tensors that hold this one's memory on this rank."""
    if tensors.is_dense(tensor):
        return [] if tensors.why_unsupported(tensor) else [tensor]
    with suppress(ValueError):
        contents = adapter.contents if (adapter := tensor_adapter(tensor)) else None
        if isinstance(contents, Sharded):
            return contents.parts
        if isinstance(contents, torch.Tensor):
            return [contents]
        if isinstance(contents, dict) and type(tensor) not in tensors.PLAIN:  # a subclass's inner tensors
            inner = [part for part in contents.values() if isinstance(part, torch.Tensor)]
            return [local for part in inner for local in _local_parts(part)]
    return []


def _extent(tensor: torch.Tensor) -> _Extent:
    start = tensor.data_ptr()
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    end = start + (last_element + 1) * tensor.element_size() if tensor.numel() else start
    return _Extent(str(devices.accelerator_of(tensor)), start, end)


def _is_inside(extent: _Extent, sorted_extents: list[_Extent]) -> bool:
    """Returns whether the extent lies within the last of the others that starts at or before it."""
    position = bisect_right(sorted_extents, _Extent(extent.device, extent.start, 1 << 64))
    if position == 0:
        return False
    before = sorted_extents[position - 1]
    return before.device == extent.device and extent.end <= before.end
