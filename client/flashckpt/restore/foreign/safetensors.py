"""Lists a safetensors file, or the files of a Hugging Face index. Only their headers are read."""

import json
import math
from typing import Any

import torch

from flashckpt.restore.foreign.contents import Chunk, Extent, Stored
from flashckpt.restore.foreign.records import reading
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.errors import UnsupportedValueError, some_of
from flashckpt_proto.formats.safetensors import DTYPES, INDEX_SUFFIX, MAX_HEADER_BYTES, RESERVED
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.storage import Folder, Source

_TORCH_NAMES = {theirs: ours for ours, theirs in DTYPES.items()}
_LFS_POINTER = b"version "
_READERS = 16


def read(folder: Folder, name: str) -> dict[str, Stored]:
    if not name.endswith(INDEX_SUFFIX):
        return _read_file(folder.source(name))
    with reading(folder.path(name)):
        file_of: dict[str, str] = dict(json.loads(folder.read(name, MAX_HEADER_BYTES))["weight_map"])
        files = sorted(set(file_of.values()))
        if outside := [file for file in files if "\0" in file or {"", ".."} & set(file.split("/"))]:
            raise ValueError(f"it names {outside[0]}, which is outside its folder")
    listed = dict(zip(files, in_parallel(lambda file: _read_file(folder.source(file)), files, _READERS)))
    with reading(folder.path(name)):
        if absent := [f"{key} in {file}" for key, file in file_of.items() if key not in listed[file]]:
            raise ValueError(f"it names tensors that their files lack: {some_of(absent)}")
        if unnamed := [f"{key} in {file}" for file in files for key in listed[file] if key not in file_of]:
            raise ValueError(f"its files have tensors that it does not name: {some_of(unnamed)}")
    return {key: listed[file][key] for key, file in file_of.items()}


def _read_file(source: Source) -> dict[str, Stored]:
    with reading(source.name):
        size, head = source.size(), bytearray(8)
        if size < len(head):
            raise ValueError("it is too short for a safetensors file")
        source.read_into(0, [memoryview(head)])
        if head == _LFS_POINTER:
            raise ValueError("it is a Git LFS pointer. Run `git lfs pull`")
        if (length := int.from_bytes(head, "little")) > min(MAX_HEADER_BYTES, size - len(head)):
            raise ValueError("it has no safetensors header, or is cut short inside that")
        source.read_into(len(head), [memoryview(header := bytearray(length))])
        entries = {key: entry for key, entry in json.loads(header).items() if key != RESERVED}
        found, end = {}, 0
        for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            found[key] = stored = _tensor(source, len(head) + length + end, key, entry)
            start, end = end, end + math.prod(stored.shape) * stored.dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"the place of {key} does not fit its shape, or the tensor before it")
        if size != (expected := len(head) + length + end):
            raise ValueError(f"it has {size:,} bytes, and its header describes {expected:,}")
        return found


def _tensor(source: Source, start: int, key: str, entry: dict[str, Any]) -> Stored:
    if entry["dtype"] not in _TORCH_NAMES:
        raise UnsupportedValueError(f"{key} in {source.name} has the unknown dtype {entry['dtype']!r}.")
    shape = tuple(entry["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"the shape of {key} is malformed")
    chunk = Chunk(Box.whole(shape), lambda: Extent(source, start))
    return Stored(getattr(torch, _TORCH_NAMES[entry["dtype"]]), shape, [chunk])
