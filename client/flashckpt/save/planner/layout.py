"""Where each of a state's bytes goes in a slot. Built once, and kept while the state's signature stays."""

import math
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from flashckpt import devices
from flashckpt.save.planner.partitioner import RankTopology, Replicated, ReplicatedPartitioner, Share
from flashckpt.save.planner.snapshot import Snapshot, TensorEntry, refusal
from flashckpt.state import tensors
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Ranks
from flashckpt.state.values import dtype_name
from flashckpt_proto.formats import index, tree
from flashckpt_proto.formats.frames import ALIGNMENT, tensor_frame
from flashckpt_proto.formats.schema import NOBODY, SMALL_BYTES, Group, Schema, TensorType
from flashckpt_proto.formats.slot import HEADER_BYTES, PAGE


class Piece(NamedTuple):
    tensor_index: int
    box: Box | None  # within the source; None for all of it
    dtype: torch.dtype
    shape: tuple[int, ...]
    position: int  # of the payload in the slot
    nbytes: int

    @property
    def end(self) -> int:
        return self.position + self.nbytes

    @property
    def offset(self) -> int:
        """In a contiguous source. A share is cut along one dimension, and all before it have size 1."""
        for dim, start in enumerate(self.box.offsets if self.box else ()):
            if start:
                return start * self.nbytes // self.shape[dim]
        return 0

    def of(self, sources: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.box.of(sources[self.tensor_index]) if self.box else sources[self.tensor_index]

    def within(self, memory: torch.Tensor, start: int = 0) -> torch.Tensor:
        """Its place in bytes that stand for the slot from `start` on."""
        return memory[self.position - start : self.end - start].view(self.dtype).view(self.shape)


class Layout:
    def __init__(self, snapshot: Snapshot, topology: RankTopology, replicated: str) -> None:
        snapshot.check_tensors()
        self.signature = snapshot.signature
        self._addresses = snapshot.addresses  # at which the sources are known to have memory
        self.contiguous = snapshot.contiguous
        self.accelerators = list(map(devices.accelerator_of, snapshot.tensors))
        self.accelerator = next(filter(None, self.accelerators), None)
        owners = _Owners(snapshot, topology, replicated)
        if self.accelerator:
            owners.shares.sort(key=lambda share: self._neighbourhood(share, owners))
        self.lines = owners.lines
        self._ties = owners.ties
        self.pieces: list[Piece] = []
        self.frames: list[tuple[int, bytes]] = []  # all that lies between the payloads, by position
        self._rows: list[list[int]] = []
        self._width = max((len(tensor.shape) for tensor in owners.types), default=0)
        spare = self._place([share for share in owners.shares if not share.durable], owners, HEADER_BYTES)
        self.origin = round_up(spare, PAGE)
        end = self._place([share for share in owners.shares if share.durable], owners, self.origin)
        self.values_offset = end - self.origin
        table = np.array(self._rows, np.int64).reshape(-1, index.BOX + 2 * self._width)
        table[:, [index.LEAD, index.FRAME, index.PAYLOAD, index.FRAME_END]] -= self.origin
        schema = Schema(snapshot.root, owners.types, owners.aliases, len(snapshot.values))
        partners = sorted({rank for line in self.lines for rank in line.neighbours} - {topology.rank})
        self.packed = index.PackedLayout.pack(schema, table, partners)
        del self._rows

    def fits(self, snapshot: Snapshot) -> bool:
        if snapshot.signature != self.signature:
            return False
        if snapshot.addresses != self._addresses:
            moved = compress(snapshot.tensors, map(operator.ne, snapshot.addresses, self._addresses))
            if any(map(tensors.is_freed, moved)):
                return False  # a new layout refuses that by key
            self._addresses = snapshot.addresses
        return all(_memory(snapshot, one) == _memory(snapshot, other) for one, other in self._ties)

    def is_raw(self, piece: Piece) -> bool:
        """Whether its bytes lie in the source as they will in the slot."""
        # A contiguous view can be lazily conjugated only if complex, and negated only if it is one element.
        return (
            self.contiguous[piece.tensor_index]
            and not piece.dtype.is_complex
            and piece.nbytes > piece.dtype.itemsize
        )

    def _neighbourhood(self, share: Share, owners: "_Owners") -> tuple[str, bool]:
        """A device's small pieces lie together, so that few transfers take them. Trained ones go later."""
        device, (number, _, dtype) = self.accelerators[share.source], owners.sources[share.source]
        small = device is not None and share.box.volume * dtype.itemsize < devices.GATHERED_BYTES
        return (str(device), owners.types[number].trained) if small else ("", False)

    def _place(self, shares: list[Share], owners: "_Owners", position: int) -> int:
        """Lays records from `position` on, and gives their end."""
        tail = b""
        for source, box, _ in shares:
            number, held, dtype = owners.sources[source]
            head, next_tail = tensor_frame(owners.types[number].dtype, box.sizes)
            lead = tail + bytes(-(position + len(tail)) % ALIGNMENT) + head
            payload, nbytes = position + len(lead), box.volume * dtype.itemsize
            self.frames.append((position, lead))
            self.pieces.append(
                Piece(source, None if box == held else box.within(held), dtype, box.sizes, payload, nbytes)
            )
            padding = self._width - len(box.sizes)
            row = [number, position, payload - len(head), payload, nbytes, payload + nbytes + len(next_tail)]
            self._rows.append([*row, *box.offsets, *[0] * padding, *box.sizes, *[1] * padding])
            position, tail = payload + nbytes, next_tail
        self.frames.append((position, tail))
        return position + len(tail)


class _Owners:
    """Decides which boxes of each tensor this rank saves."""

    def __init__(self, snapshot: Snapshot, topology: RankTopology, replicated: str) -> None:
        self.types: list[TensorType] = []
        self.aliases: dict[int, int] = {}
        self.ties: list[tuple[int, int]] = []  # sources that are the same memory
        self.sources: dict[int, tuple[int, Box, torch.dtype]] = {}  # its tensor, and its box of that
        self.shares: list[Share] = []
        self._snapshot, self._topology, self._replicated = snapshot, topology, replicated
        self._everyone = tuple(topology.members)
        self._rank_of = {member: rank for rank, member in enumerate(topology.members)}
        self._converted: dict[int, tuple[Ranks, Ranks]] = {}
        self._lines: dict[int, tuple[Ranks, list[Replicated]]] = {}
        self._seen: dict[Any, int] = {}
        self._firsts = snapshot.first_tensors()
        self._paths = {number: path for path, number in tree.leaves(snapshot.root)}
        for number, entry in enumerate(snapshot.entries):
            self._add(number, entry)
        merged: dict[Ranks, list[Replicated]] = {}
        # Under "all", a rank with nothing to share must say so, or its share would be lost in silence.
        promised = self._in_run(self._everyone) if replicated == "all" and len(topology.members) > 1 else None
        for ranks, items in [*self._lines.values(), *([(promised, [])] if promised else [])]:
            merged.setdefault(ranks, []).extend(items)
        self.lines = [
            ReplicatedPartitioner(ranks, items, topology)
            for ranks, items in merged.items()
            if items or ranks == promised
        ]
        self.shares += [share for line in self.lines for share in line.shares()]
        self.shares.sort(key=lambda share: share.source)

    def _add(self, number: int, entry: TensorEntry) -> None:
        snapshot, sources = self._snapshot, range(*self._firsts[number : number + 2])
        if entry.cut and entry.dtype:
            shape, dtype, boxes = entry.cut.shape, entry.dtype, entry.cut.boxes
        else:
            shape, dtype = tuple(snapshot.tensors[sources[0]].shape), snapshot.tensors[sources[0]].dtype
            boxes = (Box.whole(shape),) if math.prod(shape) else ()
        group, replicas = self._spread(number, entry, math.prod(shape) * dtype.itemsize)
        memory = (shape, dtype, boxes, *(_memory(snapshot, source) for source in sources))
        original = self._seen.setdefault(memory, number) if boxes else number
        if original != number:
            self.aliases[number], group, boxes = original, self.types[original].group, ()
            self.ties += zip(sources, range(*self._firsts[original : original + 2]))
        self.types.append(TensorType(dtype_name(dtype), shape, entry.form, group, entry.trained))
        for source, box in zip(sources, boxes):
            self.sources[source] = (number, box, dtype)
            if len(replicas) > 1:
                item = Replicated(ascii(self._paths[number]), source, box, dtype)
                self._lines.setdefault(id(replicas), (replicas, []))[1].append(item)
            else:
                self.shares.append(Share(source, box, True))

    def _spread(self, number: int, entry: TensorEntry, nbytes: int) -> tuple[Group | None, Ranks]:
        """The ranks that save one copy between them, and those among them that hold this rank's boxes."""
        share = self._replicated != "none" and nbytes >= SMALL_BYTES
        if cut := entry.cut:
            if not cut.holders:
                return NOBODY, ()
            if len(self._in_run(cut.sharers)) < len(cut.sharers):
                raise refusal(
                    tree.dotted(self._paths[number]),
                    "it is sharded over ranks that are not in this Checkpointer's process group",
                )
            holders = self._in_run(cut.holders if share else cut.sharers)
            replicas = self._in_run(cut.replicas) if share else ()
        else:
            known = entry.replicas or (self._everyone if self._replicated == "all" else ())
            holders = replicas = self._in_run(known) if share else ()
        own = not holders or holders == (self._topology.rank,)
        return None if own else (holders[0], len(holders)), replicas

    def _in_run(self, ranks: Ranks) -> Ranks:
        """By identity, because hashing a thousand ranks for each tensor would be the largest cost here."""
        if id(ranks) not in self._converted:
            found = tuple(sorted(self._rank_of[rank] for rank in ranks if rank in self._rank_of))
            self._converted[id(ranks)] = (ranks, found)
        return self._converted[id(ranks)][1]


def _memory(snapshot: Snapshot, number: int) -> tuple[Any, ...]:
    source = snapshot.tensors[number]
    return (
        snapshot.addresses[number],
        snapshot.devices[number],
        source.stride(),
        source.is_conj(),
        source.is_neg(),
    )


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
