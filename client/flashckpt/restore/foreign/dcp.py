"""Lists a folder that `torch.distributed.checkpoint` wrote. Its `.metadata` is only ever read as records."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from flashckpt.restore.foreign import archive, records
from flashckpt.restore.foreign.contents import Chunk, Deferred, Payload, ReadOptions, Stored
from flashckpt.restore.foreign.rebuilding import NotPlainError, constant
from flashckpt.restore.foreign.records import reading
from flashckpt.state import subclasses
from flashckpt.state.flat import FlatPath, nest, path_for
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.errors import DamagedError, UnsupportedValueError
from flashckpt_proto.formats.names import METADATA, dcp_metadata_files
from flashckpt_proto.storage import Folder, Source

# From the file, the offset and length in it, and the dtype and sizes that `.metadata` gives the chunk.
Opener = Callable[[Source, int, int, torch.dtype, tuple[int, ...]], Payload]


def framed(source: Source, start: int, length: int, dtype: torch.dtype, sizes: tuple[int, ...]) -> Payload:
    """Opens a chunk as stock DCP stores it, which is with `torch.save`."""
    found = archive.read(source, start, length, allow_pickle=False)
    if isinstance(found, torch.Tensor) and (unwrapped := subclasses.unwrap(found)):
        found = Stored.of(unwrapped[0])
    if not isinstance(found, Stored) or (found.dtype, found.shape) != (dtype, sizes):
        raise DamagedError(f"{source.name} is damaged: at byte {start} it lacks what `.metadata` describes")
    return found.chunks[0].open()


def read(folder: Folder, options: ReadOptions, opener: Opener = framed) -> dict[str, Any]:
    """Returns a DCP folder's contents. Classes are known by their fields, so derived metadata is read too."""
    with reading(folder.location):
        files = dcp_metadata_files(folder.list()) or [METADATA]
    listing = _Listing(folder, options, opener)
    own = options.rank % len(files)  # of several versions of a value, a rank gets its own
    for name in (files[own], *files[:own], *files[own + 1 :]):
        with reading(folder.path(name)):
            listing.add(records.parse(folder.read(name, records.MAX_PICKLE_BYTES)).state)
    with reading(folder.path(files[0])):
        return nest(listing.leaves.values())


class _Listing:
    """Collects the leaves of one or more `.metadata` files."""

    def __init__(self, folder: Folder, options: ReadOptions, opener: Opener) -> None:
        self.leaves: dict[str, tuple[FlatPath, Any]] = {}
        self._folder, self._options, self._opener = folder, options, opener
        self._boxes: dict[str, set[Box]] = {}
        self._source = cache(self._open)
        self._size = cache(lambda name: self._source(name).size())

    def add(self, metadata: dict[str, Any]) -> None:
        places = {}
        for index, info in metadata["storage_data"].items():
            offset = index.state.get("offset")
            places[index.state["fqn"], None if offset is None else _sizes(offset)] = self._place(info)
        paths = metadata.get("planner_data")
        for key, item in metadata["state_dict_metadata"].items():
            path = path_for(str.__str__(key), paths)
            if item.state and "chunks" in item.state:
                self._add_tensor(key, path, item.state, places)
            else:
                self.leaves.setdefault(key, (path, Deferred(partial(self._value, *places[key, None]))))

    def _add_tensor(self, key: str, path: FlatPath, fields: dict[str, Any], places: dict[Any, Any]) -> None:
        properties = fields["properties"].state
        try:
            dtype = constant(properties["dtype"] if isinstance(properties, dict) else properties[0])
        except NotPlainError as unknown:
            raise UnsupportedValueError(f"{key!r} has the unknown dtype {str(unknown)!r}.") from None
        shape, seen = _sizes(fields["size"]), self._boxes.setdefault(key, set())
        _, stored = self.leaves.setdefault(key, (path, Stored(dtype, shape, [])))
        if (stored.dtype, stored.shape) != (dtype, shape):
            raise ValueError(f"the ranks disagree on the shape or dtype of {key}")
        for chunk in fields["chunks"]:
            box = Box(_sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"]))
            if box.volume and box not in seen:
                seen.add(box)
                place: tuple[str, int, int] = places[key, box.offsets]
                check = partial(self._check, *place, math.prod(box.sizes) * dtype.itemsize)
                stored.chunks.append(Chunk(box, partial(self._payload, *place, dtype, box.sizes), check))

    def _place(self, info: records.Record) -> tuple[str, int, int]:
        """Returns an item's file, offset and length, after checking them."""
        name, start, length = (info.state[field] for field in ("relative_path", "offset", "length"))
        if type(start) is not int or type(length) is not int or min(start, length) < 0:
            raise ValueError("a position in it is malformed")
        if transforms := info.state.get("transform_descriptors"):
            raise UnsupportedValueError(
                f"{self._folder.location} was written through {transforms!r:.100}, which only DCP can undo."
            )
        self._source(name)
        return name, start, length

    def _open(self, name: str) -> Source:
        if "\0" in name or "://" in name or {"", ".."} & set(name.split("/")):
            raise ValueError(f"it names {name}, which is outside its folder")
        return self._folder.source(name)

    def _check(self, name: str, start: int, length: int, needed: int = 0) -> None:
        """Raises unless the file has the bytes that `.metadata` says it has."""
        with reading(self._folder.path(name)):
            if needed > length or start + length > self._size(name):
                raise ValueError("it is shorter than `.metadata` says")

    def _payload(self, name: str, start: int, length: int, *kind: Any) -> Payload:
        return self._opener(self._source(name), start, length, *kind)

    def _value(self, name: str, start: int, length: int) -> Any:
        self._check(name, start, length)
        allow_pickle = self._options.allow_pickle
        return archive.read(self._source(name), start, length, allow_pickle=allow_pickle, lazy=False)


def _sizes(size: Any) -> tuple[int, ...]:
    numbers = tuple(size.arguments[0] if isinstance(size, records.Record) else size)
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a shape in it is malformed")
    return numbers
