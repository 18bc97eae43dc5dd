"""Reads what `torch.save` writes: a zip of one pickle and the storages that it names."""

import io
import math
import pickle
import struct
import threading
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from flashckpt.restore.foreign import records
from flashckpt.restore.foreign.contents import Chunk, Extent, Payload, Stored, Strided
from flashckpt.restore.foreign.rebuilding import NotPlainError, Rebuilder, constant
from flashckpt.restore.foreign.records import Record, reading
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.tensors import order_of_strides
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.storage import Source

_EDGE_BYTES = 2048
_WINDOW_BYTES = 16 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP, _LEGACY = b"PK\x03\x04", b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_STORAGES = {
    f"torch.{name}Storage": getattr(torch, dtype)
    for name, dtype in zip(
        "Double Float Half BFloat16 Long Int Short Char Byte Bool ComplexDouble ComplexFloat".split(),  # noqa: SIM905
        "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex128 complex64".split(),  # noqa: SIM905
    )
}


def read(source: Source, start: int, length: int, *, allow_pickle: bool, lazy: bool = True) -> Any:
    """Returns the object in a range of a file. With `lazy`, its tensors are `Stored` and not yet read."""
    with reading(source.name):
        window = _Window(source, start, length)
        try:
            return _Archive(window).contents(lazy)
        except NotPlainError as needed:
            return _load(window, str(needed), allow_pickle)


def _load(window: "_Window", needed: str, allow_pickle: bool) -> Any:
    """Leaves a file to `torch.load`, which knows more types, and those that the user declared safe."""
    window.seek(0)
    name = window.source.name
    try:
        return torch.load(io.BufferedReader(window), "cpu", weights_only=not allow_pickle)
    except (pickle.UnpicklingError, ImportError, AttributeError) as error:
        if allow_pickle:
            raise UnsupportedValueError(f"{name} cannot be unpickled: {error!r}") from error
        raise UnsupportedValueError(
            f"{name} holds a pickle that needs {needed[:200]!r}, and reading that runs code. "
            "If you trust this checkpoint, pass allow_pickle=True."
        ) from None


class _Window(io.RawIOBase):
    """A range of a source as a file. A small zip's headers all lie at its ends, so those are cached."""

    def __init__(self, source: Source, start: int, length: int) -> None:
        self.source, self.start, self.length = source, start, length
        self._position = 0
        self._kept: list[tuple[int, bytes]] = []
        for at in (0, length - _EDGE_BYTES) if length > 4 * _EDGE_BYTES else (0,):
            self._kept.append((at, self.at(at, _EDGE_BYTES if length > 4 * _EDGE_BYTES else length)))

    def at(self, position: int, count: int) -> bytes:
        self.seek(position)
        return self.read(count) or b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.length - self._position)]
        for at, kept in self._kept:
            if at <= self._position <= at + len(kept) - len(view):
                view[:] = kept[self._position - at :][: len(view)]
                break
        else:
            self.source.read_into(self.start + self._position, [view] if view else [])
        self._position += len(view)
        return len(view)


@dataclass(frozen=True)
class _View:
    """How a tensor lies in its storage."""

    entry: zipfile.ZipInfo
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def reach(self, sizes: tuple[int, ...]) -> int:
        """Returns the number of elements from a box's first to its last in the storage."""
        return 1 + sum((size - 1) * stride for size, stride in zip(sizes, self.strides))

    @property
    def contiguous(self) -> bool:
        steps = (math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, steps))


class _Archive:
    """One open zip. It raises NotPlainError for anything that only `torch.load` can read."""

    def __init__(self, window: _Window) -> None:
        self._window, self._source = window, window.source
        self._tensors: dict[tuple[_View, str], Stored] = {}
        self._lock = threading.Lock()  # for the window's position
        head = window.at(0, 32)
        if not head.startswith(_ZIP):
            if _LEGACY in head:
                raise NotPlainError("more than tensors and plain data")
            raise ValueError("torch.save did not write it")
        listed = zipfile.ZipFile(window).infolist()
        self._entries = {entry.filename.partition("/")[2]: entry for entry in listed}
        if any(entry.compress_type for entry in listed):
            raise NotPlainError("more than tensors and plain data")
        if "byteorder" in self._entries and self._bytes("byteorder") != b"little":
            raise NotPlainError("more than tensors and plain data")

    def contents(self, lazy: bool) -> Any:
        return Rebuilder(self._tensor).value(records.parse(self._bytes("data.pkl")), lazy)

    def _bytes(self, name: str) -> bytes:
        entry = self._entries[name]
        if entry.file_size > records.MAX_PICKLE_BYTES:
            raise ValueError(f"its {name} is over {records.MAX_PICKLE_BYTES} bytes")
        data = self._window.at(self._start(entry), entry.file_size)
        if entry.CRC not in (0, zlib.crc32(data)):  # torch can be told to write zeros
            raise ValueError(f"its {name} fails its checksum")
        return data

    def _start(self, entry: zipfile.ZipInfo) -> int:
        """Returns where a member's bytes start."""
        magic, *lengths = _LOCAL_HEADER.unpack(self._window.at(entry.header_offset, _LOCAL_HEADER.size))
        start: int = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if magic != _ZIP or start + entry.file_size > self._window.length:
            raise ValueError(f"its {entry.filename} is out of place")
        return start

    def _tensor(self, record: Record, lazy: bool) -> Any:
        form = "parameter" if record.name.endswith("._rebuild_parameter") else "tensor"
        view = self._view(record.arguments[0] if form == "parameter" else record)
        if (view, form) not in self._tensors:
            chunks = [Chunk(Box.whole(view.shape), partial(self._payload, view))]
            order = order_of_strides(view.shape, view.strides)
            self._tensors[view, form] = Stored(view.dtype, view.shape, chunks, form, order)
        if lazy:
            return self._tensors[view, form]
        tensor = self._take(view, self._start(view.entry), Box.whole(view.shape))
        return torch.nn.Parameter(tensor, record.arguments[1]) if form == "parameter" else tensor

    def _view(self, record: Record) -> _View:
        """Returns how the tensor that a pickle's record describes lies in its storage, once checked."""
        if record.name not in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            raise NotPlainError(record.name)
        storage, offset, shape, strides, _, _, *rest = record.arguments
        _, kind, key, *_ = storage.arguments[0]
        dtype = constant(rest.pop(0)) if record.name.endswith("3") else _STORAGES.get(kind.name)
        if not isinstance(dtype, torch.dtype) or any(rest):  # quantized, or conjugated lazily
            raise NotPlainError(kind.name)
        view = _View(self._entries[f"data/{key}"], dtype, offset, tuple(shape), tuple(strides))
        if len(shape) != len(strides) or not all(
            type(n) is int and n >= 0 for n in (offset, *shape, *strides)
        ):
            raise ValueError("a tensor's shape is malformed")
        if math.prod(shape) and (offset + view.reach(view.shape)) * dtype.itemsize > view.entry.file_size:
            raise ValueError("a tensor reaches past its storage")
        return view

    def _payload(self, view: _View) -> Payload:
        with self._lock, reading(self._source.name):
            start = self._start(view.entry)
        if not view.contiguous:
            return Strided(
                self._source.name, view.shape, view.dtype.itemsize, partial(self._take, view, start)
            )
        whole = math.prod(view.shape) * view.dtype.itemsize == view.entry.file_size
        start += self._window.start + view.offset * view.dtype.itemsize
        return Extent(self._source, start, view.entry.CRC if whole else 0)

    def _take(self, view: _View, start: int, box: Box) -> torch.Tensor:
        """Reads a box of a tensor.

        One whose elements are far apart is gathered in halves, to bound the memory.
        """
        if not box.volume:
            return torch.empty(box.sizes, dtype=view.dtype, device="cpu")
        reach, item = view.reach(box.sizes), view.dtype.itemsize
        if reach > max(2 * box.volume, _WINDOW_BYTES // item):
            dim = max(range(len(box.sizes)), key=lambda d: (box.sizes[d] - 1) * view.strides[d])
            half = box.sizes[dim] // 2
            halves = (box.narrow(dim, 0, half), box.narrow(dim, half, box.sizes[dim] - half))
            return torch.cat([self._take(view, start, part).contiguous() for part in halves], dim)
        first = view.offset + sum(offset * stride for offset, stride in zip(box.offsets, view.strides))
        data = torch.empty(reach * item, dtype=torch.uint8, device="cpu")
        self._source.read_into(self._window.start + start + first * item, [data.numpy().data])
        return data.view(view.dtype).as_strided(box.sizes, view.strides)
