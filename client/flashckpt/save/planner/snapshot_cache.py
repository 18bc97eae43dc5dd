"""Lets a save reuse the last one's walk of each module and optimizer that has not changed.

No change may hide behind this cache. So a walk is reused only if all of these are as they were:

- the object's fingerprint, which is read from the live object at every save (`state/fingerprints.py`);
- the class, shape, strides, dtype and device of each of its tensors, and the address of any that has views;
- the `cache_context` of every object in the state, since modules name the parameters of optimizers;
- the numbers of its first leaves in the tree.

The tensors themselves always come from the new fingerprint. The cache holds none of them between saves, so it
keeps no memory alive that the script has let go of.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from flashckpt.adapters.interfaces import TensorEntry
from flashckpt.adapters.live_state import LiveState
from flashckpt.save.planner.leaves import Leaves, TensorProperties
from flashckpt.state.fingerprints import Fingerprint
from flashckpt.torch_private.tensor_guards import TensorGuard
from flashckpt.torch_private.tensors import borrowed_view, foreach_copy
from flashckpt_proto.formats.tree import KeyPath

Result = TypeVar("Result")
_Copies = list[tuple[torch.Tensor, torch.Tensor]]  # each copy with its original

# A state that is new at every save would pay for recording and gain nothing, so that becomes rare.
_MISSES_BEFORE_BACKOFF = 4
_BACKOFF_INTERVAL = 16


@dataclass
class _Walk:
    """What one object has added to the leaves in this save."""

    result: Any
    fingerprint: Fingerprint
    first_leaves: tuple[int, int]  # the numbers of its first entry and its first plain value
    first_tensor: int
    added: Leaves
    copies: _Copies


class _Recording:
    """One walk, in a form that can be repeated on the tensors of a later fingerprint.

    Raises LookupError if the walk has added a tensor or a value that the fingerprint does not account for.
    """

    def __init__(self, walk: _Walk, properties: TensorProperties) -> None:
        live, added = walk.fingerprint.tensors, walk.added
        scalars = walk.fingerprint.scalars
        if len(added.values) != len(scalars) or not all(map(operator.is_, added.values, scalars)):
            raise LookupError
        self.result, self._properties, self._first_leaves = walk.result, properties, walk.first_leaves
        self._entries: list[TensorEntry] = added.entries
        self._keys = added.keys
        self._structure = walk.fingerprint.structure
        index_of = {id(tensor): index for index, tensor in enumerate(live)}
        self._copies = tuple(copy for copy, _ in walk.copies)
        self._originals = [index_of[id(original)] for _, original in walk.copies]
        # FSDP1's boxes are views, which would take longer to make again than all the rest.
        views = [tensor for tensor in added.tensors if id(tensor) not in index_of]
        self._views, self._bases = self._borrow(views, live)
        index_of.update((id(view), len(live) + number) for number, view in enumerate(views))
        self._indexes = [index_of[id(tensor)] for tensor in added.tensors]
        self._guard = TensorGuard(live)
        self._live_addresses = list(map(torch.Tensor.data_ptr, live))

    def repeat(self, fingerprint: Fingerprint, leaves: Leaves) -> TensorProperties | None:
        """Adds to `leaves` what a new walk would, and returns the properties of the added tensors.

        Returns None, and adds nothing, if a new walk might add something else.
        """
        live = fingerprint.tensors
        if self._first_leaves != (len(leaves.entries), len(leaves.values)):
            return None
        if self._structure != fingerprint.structure:
            return None
        if (addresses := self._guard.addresses_if_alike(live)) is None:
            return None
        has_moved = addresses != self._live_addresses
        if has_moved and any(addresses[base] != self._live_addresses[base] for base in self._bases):
            return None
        if self._copies:
            foreach_copy(self._copies, tuple(map(live.__getitem__, self._originals)), non_blocking=False)
        tensors = list(map((live + self._views).__getitem__, self._indexes))
        leaves.entries += self._entries
        leaves.tensors += tensors
        leaves.values += fingerprint.scalars
        leaves.keys += self._keys
        leaves.borrowed += map(torch.Tensor.untyped_storage, map(live.__getitem__, self._bases))
        if has_moved:
            return self._properties._replace(addresses=list(map(torch.Tensor.data_ptr, tensors)))
        return self._properties

    def _borrow(
        self, views: list[torch.Tensor], live: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[int]]:
        """Returns stand-ins for the views, and the indexes of all live tensors that share their memory."""
        if not views:
            return [], []
        own, borrowed = set(map(_memory_of, self._copies)), set(map(_memory_of, views))
        memory = list(map(_memory_of, live))
        if not borrowed <= own.union(memory) or any(view.is_conj() or view.is_neg() for view in views):
            raise LookupError
        return list(map(borrowed_view, views)), [n for n, its in enumerate(memory) if its in borrowed]


def _memory_of(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


class SnapshotCache:
    """The recorded walks of one Checkpointer's last save, by their path in the state."""

    def __init__(self) -> None:
        self.recordings: dict[KeyPath, _Recording] = {}
        self.context: list[Any] = []
        self.misses_in_a_row = 0


class CachedWalks:
    """One save's use of the cache.

    It changes the cache only in `finish`, so a failed walk leaves no trace.
    """

    def __init__(self, cache: SnapshotCache, live: LiveState, leaves: Leaves) -> None:
        self._cache, self._live, self._leaves = cache, live, leaves
        self._usable = cache.recordings if cache.context == _context_of(live) else {}
        self._repeated: dict[KeyPath, _Recording] = {}
        self._known: list[tuple[int, TensorProperties]] = []  # of each repeated walk, with its first tensor
        self._walked: dict[KeyPath, _Walk] = {}
        self._copies: _Copies = []

    def cached(
        self, path: KeyPath, fingerprint: Callable[[], Fingerprint | None], build: Callable[[], Result]
    ) -> Result:
        """Repeats the recorded walk at `path` if it still holds, and otherwise calls `build`."""
        leaves, recording = self._leaves, self._usable.get(path)
        tensor = len(leaves.tensors)
        if recording and (now := fingerprint()) and (properties := recording.repeat(now, leaves)):
            self._repeated[path] = recording
            self._known.append((tensor, properties))
            result: Result = recording.result
            return result
        entry, value, key = len(leaves.entries), len(leaves.values), len(leaves.keys)
        self._copies = []
        result = build()
        if now := fingerprint():  # it is taken after the walk, whose hooks may have changed the object
            added = Leaves(
                leaves.entries[entry:], leaves.tensors[tensor:], leaves.values[value:], leaves.keys[key:]
            )
            self._walked[path] = _Walk(result, now, (entry, value), tensor, added, self._copies)
        return result

    def note_copies(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._copies += copies

    def properties(self) -> TensorProperties:
        """Returns the properties of all the leaves' tensors. Those of a repeated walk are known already."""
        tensors, found = self._leaves.tensors, TensorProperties.of([])
        for start, known in self._known:
            found.extend(TensorProperties.of(tensors[len(found.shapes) : start]))
            found.extend(known)
        found.extend(TensorProperties.of(tensors[len(found.shapes) :]))
        return found

    def finish(self, properties: TensorProperties) -> None:
        """Keeps this save's walks for the next, and forgets all others."""
        cache, recordings = self._cache, dict(self._repeated)
        misses = cache.misses_in_a_row = cache.misses_in_a_row + 1 if self._walked and not recordings else 0
        if misses <= _MISSES_BEFORE_BACKOFF or misses % _BACKOFF_INTERVAL == 0:
            for path, walk in self._walked.items():
                end = walk.first_tensor + len(walk.added.tensors)
                try:
                    recordings[path] = _Recording(walk, properties.between(walk.first_tensor, end))
                except (LookupError, RuntimeError):
                    continue
        context = cache.context if self._usable and not self._walked else _context_of(self._live)
        cache.recordings = {}  # an interrupt must not leave the old recordings with the new context
        cache.context = context
        cache.recordings = recordings


def _context_of(live: LiveState) -> list[Any]:
    contexts = ((adapter.path, adapter.cache_context()) for adapter in live.adapters.values())
    return [(repr(path), context) for path, context in contexts if context is not None]
