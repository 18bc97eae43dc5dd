"""A layout says where each of a state's bytes goes in a slot.

It is kept while the state's signature stays.
"""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from flashckpt import devices
from flashckpt.save.planner.ownership import Ownership, memory_of
from flashckpt.save.planner.partitioner import RankTopology, Share
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.state import tensors
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.formats import index
from flashckpt_proto.formats.frames import ALIGNMENT, tensor_frame
from flashckpt_proto.formats.schema import NO_HINT, SMALL_BYTES, Schema, TensorHint
from flashckpt_proto.formats.slot import HEADER_BYTES, PAGE


class Piece(NamedTuple):
    """A box of one of the snapshot's tensors, and its place in the slot."""

    tensor_index: int
    box: Box | None  # within that tensor; None for all of it
    dtype: torch.dtype
    shape: tuple[int, ...]
    position: int  # of the payload in the slot
    nbytes: int

    @property
    def end(self) -> int:
        return self.position + self.nbytes

    @property
    def offset(self) -> int:
        """Its first byte in a contiguous tensor. A share is cut along the first dimension that can be."""
        if self.box is None:
            return 0
        return next((at * self.nbytes // size for at, size in zip(self.box.offsets, self.shape) if at), 0)

    def of(self, snapshot_tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns its elements in the live state."""
        tensor = snapshot_tensors[self.tensor_index]
        return self.box.of(tensor) if self.box else tensor

    def within(self, memory: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Returns its elements in `memory`, a byte tensor that stands for the slot from `start` on."""
        return memory[self.position - start : self.end - start].view(self.dtype).view(self.shape)


class _Cursor(NamedTuple):
    """The end of the last payload that has been placed, and the rest of its frame."""

    position: int
    tail: bytes = b""

    @property
    def end(self) -> int:
        return self.position + len(self.tail)


class Layout:
    """The places of one rank's pieces in a slot.

    After the header come the replicated pieces that another node writes to disk. From `origin` on, the slot
    is this rank's data file: its other pieces, each in a frame, and from `values_offset` the plain values.

    With `sets_frozen_apart`, frozen weights lie together: `frozen_in_memory` bytes just before the origin,
    and `frozen_size` bytes from there on. The agent then stores and sends those only when they have changed.
    """

    def __init__(
        self, snapshot: Snapshot, topology: RankTopology, replicated: str, *, sets_frozen_apart: bool = True
    ) -> None:
        snapshot.check_tensors()
        self._signature = snapshot.signature
        self._omitted, self._attachments = snapshot.omitted, tuple(snapshot.attachments)
        self._addresses = snapshot.addresses  # at which the tensors are known to have memory
        self.contiguous = snapshot.properties.contiguous
        self.accelerators = list(map(devices.accelerator_of, snapshot.tensors))  # None for the CPU
        self.accelerator = next(filter(None, self.accelerators), None)
        owned = Ownership(snapshot, topology, replicated)
        if self.accelerator:
            owned.shares.sort(key=lambda share: self._transfer_order(share, owned))
        self.partitioners, self._ties = owned.partitioners, owned.ties
        self.pieces: list[Piece] = []
        self.frames: list[tuple[int, bytes]] = []  # all that lies between the payloads, by position
        rows: list[list[int]] = []  # of the index's piece table
        self._max_ndim = max((len(tensor.shape) for tensor in owned.types), default=0)
        frozen = _frozen_tensors(snapshot, owned) if sets_frozen_apart else set()

        def shares(*, durable: bool, is_frozen: bool) -> list[Share]:
            return [
                s for s in owned.shares if s.durable == durable and (s.tensor_index in frozen) == is_frozen
            ]

        at = self._place(shares(durable=False, is_frozen=False), owned, _Cursor(HEADER_BYTES), rows)
        frozen_start = at.position
        at = self._place(shares(durable=False, is_frozen=True), owned, at, rows)
        self.frames.append(at)
        self.origin = round_up(at.end, PAGE)
        self.frozen_in_memory = self.origin - frozen_start if at.position > frozen_start else 0
        at = self._place(shares(durable=True, is_frozen=True), owned, _Cursor(self.origin), rows)
        at = at._replace(tail=at.tail + bytes(-at.end % PAGE))  # direct I/O writes each file from a page
        self.frozen_size = at.end - self.origin
        at = self._place(shares(durable=True, is_frozen=False), owned, at, rows)
        self.frames.append(at)
        self.values_offset = at.end - self.origin
        table = np.array(rows, np.int64).reshape(-1, index.BOX + 2 * self._max_ndim)
        table[:, [index.LEAD, index.FRAME, index.PAYLOAD, index.FRAME_END]] -= self.origin
        self._strided = [number for number, contiguous in enumerate(self.contiguous) if not contiguous]
        self._strides = self._strides_of(snapshot)
        schema = Schema(
            snapshot.root,
            owned.types,
            owned.aliases,
            len(snapshot.values) + len(self._attachments),
            self._hints(snapshot),
            buffers=tuple(number for number, entry in enumerate(snapshot.entries) if entry.is_buffer),
            omitted=self._omitted,
            attachments=self._attachments,
        )
        self.packed = index.PackedLayout.pack(schema, table, sorted(owned.partners - {topology.rank}))

    def fits(self, snapshot: Snapshot) -> bool:
        """Returns whether a later snapshot can be saved with this layout."""
        if snapshot.signature != self._signature or self._strides_of(snapshot) != self._strides:
            return False
        if (snapshot.omitted, tuple(snapshot.attachments)) != (self._omitted, self._attachments):
            return False
        self._signature = snapshot.signature  # the next will share its parts, and so compare by identity
        if snapshot.addresses != self._addresses:
            moved = compress(snapshot.tensors, map(operator.ne, snapshot.addresses, self._addresses))
            if any(map(tensors.is_freed, moved)):
                return False  # a new layout refuses that by key
            self._addresses = snapshot.addresses
        return all(memory_of(snapshot, one) == memory_of(snapshot, other) for one, other in self._ties)

    def is_raw(self, piece: Piece) -> bool:
        """Returns whether the piece's bytes lie in its tensor as they will in the slot."""
        # A contiguous view can be lazily conjugated only if complex, and negated only if it is one element.
        return (
            self.contiguous[piece.tensor_index]
            and not piece.dtype.is_complex
            and piece.nbytes > piece.dtype.itemsize
        )

    def _strides_of(self, snapshot: Snapshot) -> list[tuple[int, ...]]:
        """Returns the strides of the tensors that are not contiguous, which the signature leaves out."""
        return [snapshot.tensors[number].stride() for number in self._strided]

    def _hints(self, snapshot: Snapshot) -> dict[int, TensorHint]:
        hints = {}
        for number, (entry, first) in enumerate(zip(snapshot.entries, snapshot.first_tensors())):
            if entry.spec:
                hint = TensorHint(sharded_dims=entry.spec.dims, wrapper=entry.wrapper)
            else:
                order = None if self.contiguous[first] else tensors.order_of(snapshot.tensors[first])
                learns = not entry.trained and snapshot.tensors[first].requires_grad
                hint = TensorHint(order, self.accelerators[first] is not None, None, entry.wrapper, learns)
            if hint != NO_HINT:
                hints[number] = hint
        return hints

    def _transfer_order(self, share: Share, owned: Ownership) -> tuple[str, bool]:
        """Sorts a device's small pieces together, so that few transfers take them. Trained ones go last."""
        device, (number, _, dtype) = self.accelerators[share.tensor_index], owned.boxes[share.tensor_index]
        small = device is not None and share.box.volume * dtype.itemsize < devices.GATHERED_BYTES
        return (str(device), owned.types[number].trained) if small else ("", False)

    def _place(self, shares: list[Share], owned: Ownership, at: _Cursor, rows: list[list[int]]) -> _Cursor:
        """Lays the shares out from `at` on, adds their rows of the index, and returns where they end."""
        position, tail = at
        for tensor_index, box, _ in shares:
            number, held, dtype = owned.boxes[tensor_index]
            head, next_tail = tensor_frame(owned.types[number].dtype, box.sizes)
            lead = tail + bytes(-(position + len(tail)) % ALIGNMENT) + head
            payload, nbytes = position + len(lead), box.volume * dtype.itemsize
            self.frames.append((position, lead))
            inner = None if box == held else box.within(held)
            self.pieces.append(Piece(tensor_index, inner, dtype, box.sizes, payload, nbytes))
            padding = self._max_ndim - len(box.sizes)
            row = [number, position, payload - len(head), payload, nbytes, payload + nbytes + len(next_tail)]
            rows.append([*row, *box.offsets, *[0] * padding, *box.sizes, *[1] * padding])
            position, tail = payload + nbytes, next_tail
        return _Cursor(position, tail)


def _frozen_tensors(snapshot: Snapshot, owned: Ownership) -> set[int]:
    """Returns the numbers of the frozen tensors that this rank saves, unless they are too small to matter."""
    frozen = [s for s in owned.shares if snapshot.entries[owned.boxes[s.tensor_index][0]].is_frozen]
    nbytes = sum(share.box.volume * owned.boxes[share.tensor_index][2].itemsize for share in frozen)
    return {share.tensor_index for share in frozen} if nbytes >= SMALL_BYTES else set()


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
