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

from flashckpt import devices, user_warnings
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.state import peft, tensors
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
        self._looked_at: set[Any] = set()  # the state's top-level keys; None for a state that is one module
        self._has_saved = False
        self._is_in_doubt = False  # the first save has come with no look before it

    def look_at(self, state: Any) -> None:
        """Notes the frozen weights before a restore or the training can change them."""
        weights = None if self._has_saved else _only_weights(state, 0)
        parts = weights if isinstance(weights, dict) else {} if weights is None else {None: weights}
        if new := {key: part for key, part in parts.items() if key not in self._looked_at}:
            with suppress(CheckpointError), torch.no_grad():  # a save or a restore will say what is wrong
                snapshot = Snapshot(new.get(None, new), allow_pickle=self._allow_pickle)
                self._unchanged(snapshot, takes_new=True)
                self._looked_at.update(new)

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
        is_first_sight = not (self._has_saved or (is_a_save and self._looked_at))
        unchanged = self._unchanged(snapshot, takes_new=is_first_sight)
        if is_a_save:
            self._is_in_doubt, self._has_saved = is_first_sight, True
        else:
            self._looked_at.update(snapshot.root.children)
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

    def _unchanged(self, snapshot: Snapshot, *, takes_new: bool) -> dict[int, list[tuple[Any, ...]]]:
        """Returns the offsets, sizes and fingerprint of each box of the entries that may be left out."""
        frozen = dict(self._frozen_entries(snapshot))
        shards = {(key, shard.box): shard for (_, key), its in frozen.items() for shard in its}
        by_memory = {shard.memory: shard.tensor for shard in shards.values()}
        checksums = dict(zip(by_memory, in_parallel(_checksum, by_memory.values(), self._threads)))
        unsure = {
            name: shard
            for name, shard in shards.items()
            if (checksum := checksums[shard.memory]) is None
            or name not in self._bases
            or self._bases[name].checksum != checksum
        }
        distinct = {shard.memory: shard for shard in unsure.values()}
        taken = dict(zip(distinct, fingerprints(distinct.values())))
        for name, shard in unsure.items():
            now = _Base(shard.tensor.dtype, taken[shard.memory], checksums[shard.memory])
            if self._bases.get(name, now)[:2] != now[:2] or not (takes_new or name in self._bases):
                self._saved_keys.add(name[0])
                if self._is_in_doubt and name in self._bases:
                    self._is_in_doubt = False
                    user_warnings.warn(
                        f"{name[0]} is frozen and changes, so it is saved from now on. The first save has "
                        "left it out, and may not be restorable. Call restore or prepare before the training."
                    )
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
            if (
                not entry.is_frozen
                or peft.is_replaced_module(key)
                or any(map(tensors.why_unsupported, local))
            ):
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


def _checksum(tensor: torch.Tensor) -> int | None:
    if devices.accelerator_of(tensor) or not tensor.is_contiguous() or not tensor.numel():
        return None
    return xxh3_64_intdigest(tensors.address_space()[tensor.data_ptr() :][: tensor.nbytes])
