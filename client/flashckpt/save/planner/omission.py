"""Decides which frozen weights a save with `frozen="omit"` leaves out.

Only a weight that a restarted script would have again may be left out. So it must have been frozen when the
Checkpointer first saw it, no later than at the first save, and have had the same bytes at every save since.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from flashckpt import devices
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.state import tensors
from flashckpt.state.containers import MAPPINGS, SEQUENCES
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.weight_hashes import Shard, fingerprints
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.formats import attachments, tree
from flashckpt_proto.formats.schema import Schema
from flashckpt_proto.helper_threads import in_parallel


class _Base(NamedTuple):
    """One box of a weight, as it was first seen."""

    dtype: torch.dtype
    fingerprint: int
    checksum: int | None  # on the CPU, where that shows a change in a fraction of the time


class Omission:
    """The frozen weights of one Checkpointer, as the script had made them. Keys are dotted paths."""

    def __init__(self, threads: int, allow_pickle: bool) -> None:
        self._threads, self._allow_pickle = threads, allow_pickle
        self._bases: dict[tuple[str, Box], _Base] = {}
        self._saved_keys: set[str] = set()
        self._has_looked = self._has_saved = False

    def look_at(self, state: Any) -> None:
        """Notes the frozen weights before a restore or the training can change them."""
        if not (self._has_looked or self._has_saved) and (modules := _only_weights(state, 0)) is not None:
            with suppress(CheckpointError), torch.no_grad():  # a save or a restore will say what is wrong
                snapshot = Snapshot(modules, allow_pickle=self._allow_pickle)
                snapshot.check_tensors()
                self._unchanged(snapshot)
                self._has_looked = True

    def always_save(self, keys: Iterable[str]) -> None:
        self._saved_keys.update(keys)

    def resume_from(self, restored: Schema) -> None:
        """Goes on saving what an earlier attempt had seen change."""
        if attachments.OMITTED in restored.attachments:
            omitted = set(restored.omitted)
            leaves = tree.leaves(restored.root)
            self.always_save(tree.dotted(path) for path, number in leaves if number not in omitted)

    def apply(self, snapshot: Snapshot, *, is_a_save: bool) -> None:
        """Marks what the snapshot leaves out, and attaches the fingerprints."""
        unchanged = self._unchanged(snapshot)
        self._has_saved |= is_a_save
        extents = list(pairwise(snapshot.first_tensors()))
        saved_memory = {
            address
            for number, (first, last) in enumerate(extents)
            if number not in unchanged
            for address in snapshot.addresses[first:last]
        }
        snapshot.omitted = tuple(
            number
            for number in unchanged
            if saved_memory.isdisjoint(snapshot.addresses[slice(*extents[number])])  # else it is tied
        )
        rows = [[number, *row] for number in snapshot.omitted for row in unchanged[number]]
        snapshot.attachments[attachments.OMITTED] = attachments.pack_json(rows)

    def _unchanged(self, snapshot: Snapshot) -> dict[int, list[tuple[Any, ...]]]:
        """Returns the offsets, sizes and fingerprint of each box of the entries that may be left out."""
        frozen = dict(self._frozen_entries(snapshot))
        shards = {(key, shard.box): shard for (_, key), its in frozen.items() for shard in its}
        by_memory = {_memory_of(shard): shard.tensor for shard in shards.values()}
        checksums = dict(zip(by_memory, in_parallel(_checksum, by_memory.values(), self._threads)))
        unsure = {
            name: shard
            for name, shard in shards.items()
            if (checksum := checksums[_memory_of(shard)]) is None
            or name not in self._bases
            or self._bases[name].checksum != checksum
        }
        distinct = {_memory_of(shard): shard for shard in unsure.values()}
        taken = dict(zip(distinct, fingerprints(distinct.values())))
        for name, shard in unsure.items():
            now = _Base(shard.tensor.dtype, taken[_memory_of(shard)], checksums[_memory_of(shard)])
            if self._bases.get(name, now)[:2] != now[:2] or (self._has_saved and name not in self._bases):
                self._saved_keys.add(name[0])
            self._bases[name] = now
        return {
            number: [(*shard.box, self._bases[key, shard.box].fingerprint) for shard in its]
            for (number, key), its in frozen.items()
            if key not in self._saved_keys
        }

    def _frozen_entries(self, snapshot: Snapshot) -> Iterator[tuple[tuple[int, str], list[Shard]]]:
        """Yields each entry that may still be left out. One that is being trained never may again."""
        firsts = snapshot.first_tensors()
        for path, number in tree.leaves(snapshot.root):
            if number < 0 or (key := tree.dotted(path)) in self._saved_keys:
                continue
            entry, local = snapshot.entries[number], snapshot.tensors[firsts[number] : firsts[number + 1]]
            if not entry.is_frozen or any(map(tensors.why_unsupported, local)):
                self._saved_keys.add(key)
            elif entry.spec:
                yield (number, key), [Shard(*each, entry.spec.shape) for each in zip(local, entry.spec.boxes)]
            else:
                shape = tuple(local[0].shape)
                yield (number, key), [Shard(local[0], Box.whole(shape), shape)]


def _only_weights(value: Any, depth: int) -> Any:
    """Returns the modules and parameters of a state under their keys, or None. No other object is asked."""
    if isinstance(value, torch.nn.Module | torch.nn.Parameter):
        return value
    if depth >= tree.MAX_DEPTH or (type(value) not in MAPPINGS and type(value) not in SEQUENCES):
        return None
    items = value.items() if type(value) in MAPPINGS else enumerate(value)
    found = {key: weights for key, item in items if (weights := _only_weights(item, depth + 1)) is not None}
    return found or None


def _memory_of(shard: Shard) -> tuple[Any, ...]:
    """Returns a value that is equal for tied weights, which are then hashed once."""
    tensor = shard.tensor
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.stride(), shard.box, shard.shape


def _checksum(tensor: torch.Tensor) -> int | None:
    if devices.accelerator_of(tensor) or not tensor.is_contiguous() or not tensor.numel():
        return None
    return xxh3_64_intdigest(tensors.address_space()[tensor.data_ptr() :][: tensor.nbytes])
