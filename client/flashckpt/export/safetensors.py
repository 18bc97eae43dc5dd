"""Writes safetensors files a tensor at a time. The library's own writer needs all of them in memory."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from flashckpt.export.destination import INDEX
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats.safetensors import DTYPES, RESERVED, Entry, header, in_file_order

Fetch = Callable[[list[Entry]], Iterable[torch.Tensor]]


def check(entries: list[Entry]) -> None:
    """Refuses what the format cannot hold, before anything is written."""
    taken, advice = {RESERVED}, "Export to a .pt file, or choose another --key."
    for entry in entries:
        if entry.dtype not in DTYPES:
            raise UnsupportedValueError(
                f"safetensors has no {entry.dtype}, the dtype of {entry.name}. {advice}"
            )
        if entry.name in taken:
            raise UnsupportedValueError(f"Two entries of the file would be named {entry.name}. {advice}")
        if entry.name.encode(errors="replace").decode() != entry.name:
            raise UnsupportedValueError(f"The name {entry.name!r} is not valid Unicode. {advice}")
        taken.add(entry.name)


def write_file(path: Path, entries: list[Entry], fetch: Fetch, notes: dict[str, str]) -> None:
    entries = in_file_order(entries)
    with path.open("xb") as file:
        file.write(header(entries, notes))
        for tensor in fetch(entries):
            if tensor.numel():
                file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            del tensor  # before the next is read


def write_folder(
    path: Path, entries: list[Entry], fetch: Fetch, notes: dict[str, str], shard_bytes: int
) -> None:
    shards = list(batches(entries, shard_bytes))
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(path / name, shard, fetch, notes)
        places |= {entry.name: name for entry in shard}
    index = {"metadata": {"total_size": sum(entry.nbytes for entry in entries)}, "weight_map": places}
    (path / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def batches(entries: list[Entry], limit: int) -> Iterator[list[Entry]]:
    """Yields the entries in order, in lists of at most `limit` bytes or of one tensor that is larger."""
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        if batch and size + entry.nbytes > limit:
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry.nbytes
    if batch:
        yield batch
