"""Which tensors may be copied after the call has returned, and whether they changed before that was done."""

import traceback
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter

import numpy as np
import torch
from torch.optim import Optimizer

from flashckpt import devices
from flashckpt.save.planner.layout import Layout
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.state import tensors
from flashckpt.state.optimizers import OptimizerState
from flashckpt.state.sharding.shards import sharded

_PROBE_BYTES = 8
_version = attrgetter("_version")


def stepped(snapshot: Snapshot) -> list[torch.Tensor]:
    """The parameters and state of the optimizers whose steps we can hold."""
    found: list[torch.Tensor] = []
    for content in () if _inside_a_step() else snapshot.live.contents.values():
        if isinstance(content, OptimizerState) and _runs_hooks(content.optimizer):
            found += content.parameters
            states = (state for state in content.states().values() if isinstance(state, dict))
            found += [
                value for state in states for value in state.values() if isinstance(value, torch.Tensor)
            ]
    return found


def _inside_a_step() -> bool:
    """In a closure or a hook. The step that is under way has passed the hook that would hold it."""
    step = Optimizer.profile_hook_step(_inside_a_step).__code__  # torch's wrapper around every `step`
    return any(frame.f_code is step for frame, _ in traceback.walk_stack(None))


def _runs_hooks(optimizer: Optimizer) -> bool:
    """A `capturable` one may be replayed from a CUDA graph, which runs no Python."""
    hooked = getattr(type(optimizer).step, "hooked", False)
    return hooked and not any(group.get("capturable") for group in optimizer.param_groups)


def sources_within(snapshot: Snapshot, owners: Iterable[torch.Tensor]) -> frozenset[int]:
    """The sources that lie in the memory of `owners`. Going by memory also finds them in a `state_dict`."""
    extents = sorted(_extent(part) for owner in owners for part in _parts(owner))
    return frozenset(n for n, source in enumerate(snapshot.tensors) if _inside(_extent(source), extents))


class Deferral:
    """The sources that wait, and where to probe them. It is kept while none of them moves."""

    def __init__(self, snapshot: Snapshot, layout: Layout, owners: list[torch.Tensor]) -> None:
        self.sources = sources_within(snapshot, owners) & {piece.tensor_index for piece in layout.pieces}
        self._key = self._key_of(snapshot, layout, owners)
        probed = [
            (
                piece.tensor_index,
                snapshot.addresses[piece.tensor_index] + piece.offset,
                piece.position,
                piece.nbytes,
            )
            for piece in layout.pieces
            if piece.tensor_index in self.sources
            and layout.is_raw(piece)
            and not layout.accelerators[piece.tensor_index]
        ]
        self.probed, addresses, positions, sizes = np.array(probed, np.int64).reshape(-1, 4).T
        starts = np.stack([0 * sizes, sizes // 2, np.maximum(sizes - _PROBE_BYTES, 0)], axis=1)
        offsets = np.repeat(starts, _PROBE_BYTES, axis=1) + np.tile(np.arange(_PROBE_BYTES), 3)
        offsets = np.minimum(offsets, sizes[:, None] - 1)
        self.probe_addresses, self.probe_positions = (
            addresses[:, None] + offsets,
            positions[:, None] + offsets,
        )

    def fits(self, snapshot: Snapshot, layout: Layout, owners: list[torch.Tensor]) -> bool:
        return layout is self._key[0] and self._key == self._key_of(snapshot, layout, owners)

    def _key_of(self, snapshot: Snapshot, layout: Layout, owners: list[torch.Tensor]) -> tuple[object, ...]:
        return layout, list(map(snapshot.addresses.__getitem__, self.sources)), list(map(id, owners))


class MutationDetector:
    """The deferred tensors as they were at the call. It can show a change, but not rule one out.

    Version counters miss writes through `.data` and by fused kernels, so on the host a few bytes of each
    tensor are also compared with what has reached the slot.
    """

    def __init__(self, snapshot: Snapshot, deferral: Deferral, owners: list[torch.Tensor]) -> None:
        self._snapshot, self._deferral, self._owners = snapshot, deferral, owners
        self.deferred = deferral.sources
        self._versions = _versions(owners)
        self._probes = tensors.bytes_at(deferral.probe_addresses)
        # A tensor that is given other memory would let go of this while it is being read.
        self._storages = list(map(torch.Tensor.untyped_storage, snapshot.tensors))

    def changed(self, slot: memoryview) -> str | None:
        """The name of a tensor that has changed. The host's pieces must be in the slot."""
        snapshot, deferral = self._snapshot, self._deferral
        copied = np.frombuffer(slot, np.uint8)[deferral.probe_positions]
        suspects: list[int] = deferral.probed[(copied != self._probes).any(axis=1)].tolist()
        addresses = list(map(torch.Tensor.data_ptr, snapshot.tensors))
        if addresses != snapshot.addresses:
            suspects += [n for n in deferral.sources if addresses[n] != snapshot.addresses[n]]
        versions = _versions(self._owners)
        if versions != self._versions:
            written = (
                owner for owner, *pair in zip(self._owners, versions, self._versions) if pair[0] != pair[1]
            )
            suspects += sources_within(snapshot, written) & deferral.sources
        if not suspects:
            return None
        return snapshot.path_of(bisect_right(snapshot.first_tensors(), min(suspects)) - 1)


def _versions(owners: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(_version, owners))
    except RuntimeError:  # what was made in inference mode has none
        return [0 if owner.is_inference() else _version(owner) for owner in owners]


Extent = tuple[str, int, int]  # the device, and the first and the last address


def _parts(owner: torch.Tensor) -> list[torch.Tensor]:
    """Its memory on this rank."""
    if type(owner) not in tensors.PLAIN:
        with suppress(ValueError):
            if found := sharded(owner):
                return found.parts
    return [] if tensors.obstacle(owner) else [owner]


def _extent(tensor: torch.Tensor) -> Extent:
    start, span = tensor.data_ptr(), sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    end = start + (span + 1) * tensor.element_size() if tensor.numel() else start
    return str(devices.accelerator_of(tensor)), start, end


def _inside(extent: Extent, extents: list[Extent]) -> bool:
    device, start, end = extent
    before = bisect_right(extents, (device, start, 1 << 64)) - 1
    return before >= 0 and extents[before][0] == device and end <= extents[before][2]
