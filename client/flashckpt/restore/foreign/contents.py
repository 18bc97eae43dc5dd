"""Describes what a foreign checkpoint holds: containers of plain values, tensors, and the leaves here.

A `Stored` or a `Deferred` costs no read until a restore asks for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from flashckpt.state.sharding.boxes import Box
from flashckpt.state.tensors import order_of
from flashckpt_proto.storage import Source


class ReadOptions(NamedTuple):
    """Who reads, for a format that keeps a file for each rank."""

    rank: int
    world_size: int
    allow_pickle: bool


class Payload(Protocol):
    """A box of a tensor as bytes, in row-major order."""

    @property
    def name(self) -> str: ...

    @property
    def crc(self) -> int:
        """The CRC-32 that its writer gave those bytes, or 0."""

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None: ...


@dataclass(eq=False)
class Chunk:
    """One stored box of a tensor, whose file is looked at only when it is opened."""

    box: Box
    opener: Callable[[], Payload]
    check: Callable[[], None] = lambda: None  # that the bytes exist, before memory is taken for them
    _payload: Payload | None = None

    def open(self) -> Payload:
        if self._payload is None:
            self._payload = self.opener()
        return self._payload


@dataclass(eq=False)
class Stored:
    """A tensor. One object under two keys is a tied tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[Chunk]
    form: str = "tensor"
    order: tuple[int, ...] | None = None  # of its dimensions in memory, if that is not row order

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Stored":
        shape, form = tuple(tensor.shape), "parameter" if type(tensor) is torch.nn.Parameter else "tensor"
        payload = Strided("a loaded tensor", shape, tensor.itemsize, lambda box: box.of(tensor.detach()))
        return cls(tensor.dtype, shape, [Chunk(Box.whole(shape), lambda: payload)], form, order_of(tensor))


class Deferred(NamedTuple):
    """A plain value that has not been read yet."""

    load: Callable[[], Any]


@dataclass(frozen=True)
class Extent:
    """Bytes that lie in a file just as they do in a contiguous tensor."""

    source: Source
    start: int
    crc: int = 0

    @property
    def name(self) -> str:
        return self.source.name

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self.source.read_into(self.start + offset, buffers)


@dataclass(frozen=True)
class Strided:
    """Bytes that lie in another order, as a transposed tensor's do. `take` gives any box as a tensor."""

    name: str
    shape: tuple[int, ...]
    item_size: int
    take: Callable[[Box], torch.Tensor]
    crc: int = 0

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        box = Box.whole(self.shape)
        if box.volume > 1:
            dim = box.first_split()
            row = box.volume // self.shape[dim] * self.item_size
            first, offset = divmod(offset, row)
            box = box.narrow(dim, first, -(-(offset + sum(map(len, buffers))) // row))
        rows = self.take(box)
        flat = torch.empty(box.volume, dtype=rows.dtype, device="cpu")
        flat.view(box.sizes).copy_(rows)
        data = flat.view(torch.uint8).numpy().data
        for buffer in buffers:
            buffer[:] = data[offset : offset + len(buffer)]
            offset += len(buffer)
