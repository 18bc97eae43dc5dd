"""Lists one step of ByteCheckpoint: two folders that are like DCP's, and a `torch.save` file for each rank.

Its data files hold bare storages. How a tensor lies in its storage is in a pickle inside `.metadata`.
"""

import math
from functools import cache, partial
from typing import Any

import torch

from flashckpt.restore.foreign import archive, dcp, records
from flashckpt.restore.foreign.contents import Deferred, Extent, Payload, ReadOptions, Strided
from flashckpt.restore.foreign.records import reading
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats.names import METADATA
from flashckpt_proto.storage import Folder, Source

_EXTRA = "extra_state"
_Place = tuple[str, int, int]  # a file, and an offset and a length in it


def read(folder: Folder, options: ReadOptions) -> dict[str, Any]:
    """Returns the contents of one step's folder, with this rank's extra state."""
    with reading(folder.location):
        parts = {name: folder.child(name) for name in ("model", "optimizer") if folder.child(name).list()}
        extras = folder.child(_EXTRA).list()
    contents: dict[str, Any] = {name: dcp.read(part, options, _opener(part)) for name, part in parts.items()}
    if extras:
        own = f"extra_state_rank_{options.rank}.pt"
        source = folder.child(_EXTRA).source(own if own in extras else "extra_state_rank_0.pt")
        contents[_EXTRA] = Deferred(partial(_extra_state, source, options))
    return contents


def _extra_state(source: Source, options: ReadOptions) -> Any:
    with reading(source.name):
        return archive.read(source, 0, source.size(), allow_pickle=options.allow_pickle, lazy=False)


def _opener(folder: Folder) -> dcp.Opener:
    """Returns the function that opens a chunk of this folder."""
    with reading(folder.path(METADATA)):
        fields = records.parse(folder.read(METADATA, records.MAX_PICKLE_BYTES)).state
        if "all_tensor_metadata" not in fields:  # PyTorch's own writer was given such folders
            return dcp.framed
        pickles = {_key(index): found for index, found in fields["all_tensor_metadata"].items()}
        by_place = {
            (
                folder.path(info.state["relative_path"]),
                info.state["offset"],
                info.state["length"],
            ): pickles.get(_key(index))
            for index, info in fields["storage_data"].items()
        }
    return partial(_payload, by_place)


def _key(index: records.Record) -> tuple[str, tuple[int, ...] | None]:
    offset = index.state.get("offset")
    return index.state["fqn"], None if offset is None else tuple(offset.arguments[0])


def _payload(
    pickles: dict[_Place, Any],
    source: Source,
    start: int,
    length: int,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
) -> Payload:
    """Opens one chunk, which is a bare storage. `pickles` tell how each tensor lies in its storage."""
    with reading(source.name):
        _, offset, shape, strides, *_ = records.parse(pickles[source.name, start, length]).arguments
        view = torch.empty(length // dtype.itemsize, dtype=dtype, device="meta")
        reach = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        fits = math.prod(shape) == math.prod(sizes) and reach <= view.numel()
        contiguous = fits and view.as_strided(shape, strides, offset).is_contiguous()
    if contiguous:
        return Extent(source, start + offset * dtype.itemsize)
    if not fits or tuple(shape) != sizes:
        raise DamagedError(f"{source.name} is damaged: at byte {start} it lacks what `.metadata` describes")

    @cache
    def tensor() -> torch.Tensor:
        data = torch.empty(reach * dtype.itemsize, dtype=torch.uint8, device="cpu")
        source.read_into(start, [data.numpy().data])
        return data.view(dtype).as_strided(shape, strides, offset)

    return Strided(source.name, sizes, dtype.itemsize, lambda box: box.of(tensor()))
