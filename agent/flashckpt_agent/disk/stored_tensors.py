"""Reads whole tensors and attachments out of a committed save, verified and without torch."""

import json
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from flashckpt_agent.disk.items import TensorItem, items
from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import attachments, safetensors
from flashckpt_proto.formats.data_file import open_data_file
from flashckpt_proto.formats.index import BLOCK_BYTES, FRAME, NBYTES, PAYLOAD, Index
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.schema import ITEM_SIZES
from flashckpt_proto.storage import Folder, Source

Bytes = NDArray[np.uint8]

_SLAB_BYTES = 32 << 20


class StoredTensors:
    """One save on disk, as stock PyTorch would see it. `indexes` are all ranks', in order."""

    def __init__(self, folder: Folder, indexes: list[Index]) -> None:
        self._folder, self._indexes = folder, indexes
        self._schema = indexes[0].parse_schema()
        self._sources: dict[int, Source] = {}
        self.attachments = self._schema.attachments

    def file_contents(self, attachment: str) -> Iterator[bytes | memoryview]:
        """Yields the bytes of the file that an attachment stands for, a slab at a time."""
        with parsing(self._source(0).name):
            offset, _, nbytes, digest = self._indexes[0].values[self._schema.attachment(attachment)].tolist()
            self._source(0).read_into(offset, [packed := memoryview(bytearray(nbytes))])
            if xxh3_64_intdigest(packed) >> 1 != digest:
                raise ValueError(f"{attachment} fails its checksum")
            contents = attachments.unpack(packed)
            if attachment.startswith(attachments.FILE):
                yield contents
                return
            tensors = {name: self._tensors[key] for name, key in json.loads(contents).items()}
            entries = safetensors.in_file_order(
                safetensors.Entry(name, item.type.dtype, item.type.shape) for name, item in tensors.items()
            )
            yield safetensors.header(entries, {})
            for entry in entries:
                if entry.nbytes:
                    yield from (slab.reshape(-1).data for slab in self._slabs(tensors[entry.name]))

    @cached_property
    def _tensors(self) -> dict[str, TensorItem]:
        return {item.key: item for item in items(self._indexes) if isinstance(item, TensorItem)}

    def _slabs(self, item: TensorItem) -> Iterator[Bytes]:
        """Yields a tensor's bytes in whole rows, which it gathers from the pieces that have parts of them."""
        item_size, (places, offsets, sizes) = ITEM_SIZES[item.type.dtype], item.chunks
        rows, *row_shape = item.type.shape or (1,)
        step = max(1, _SLAB_BYTES // (math.prod(row_shape) * item_size))
        pieces = list(zip(places.tolist(), offsets.tolist(), sizes.tolist()))
        for top in range(0, rows, step):
            slab = np.empty((min(step, rows - top), *row_shape, item_size), np.uint8)
            for (rank, frame, _), corner, extent in pieces:
                (first, *rest_offsets), (count, *rest_sizes) = corner or [0], extent or [1]
                low, high = max(first, top), min(first + count, top + len(slab))
                if low < high:
                    row_bytes = math.prod(rest_sizes) * item_size
                    data = self._read(rank, frame, (low - first) * row_bytes, (high - first) * row_bytes)
                    box = (slice(at, at + size) for at, size in zip(rest_offsets, rest_sizes))
                    slab[(slice(low - top, high - top), *box)] = data.reshape(-1, *rest_sizes, item_size)
            yield slab

    def _read(self, rank: int, frame: int, start: int, end: int) -> Bytes:
        """Returns a range of the payload of the piece whose frame lies at `frame`."""
        index, source = self._indexes[rank], self._source(rank)
        row = int(np.searchsorted(index.pieces[:, FRAME], frame))
        payload, nbytes = index.pieces[row, [PAYLOAD, NBYTES]].tolist()
        block, base = start // BLOCK_BYTES, start // BLOCK_BYTES * BLOCK_BYTES
        data = np.empty(min(-(-end // BLOCK_BYTES) * BLOCK_BYTES, nbytes) - base, np.uint8)
        source.read_into(payload + base, [data.data])
        found = [
            xxh3_64_intdigest(data.data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)
        ]
        if found != index.checksums[index.spans.first[row] + 1 + block :][: len(found)].tolist():
            raise DamagedError(f"Rank {rank}'s data in {self._folder.location} fails a checksum")
        return data[start - base : end - base]

    def _source(self, rank: int) -> Source:
        if rank not in self._sources:
            self._sources[rank] = open_data_file(self._folder, self._indexes[rank].seal)
        return self._sources[rank]
