"""Writes `.metadata`, the pickle through which stock `torch.distributed.checkpoint` reads a save.

The file names and the values' positions change with each save. All else follows from the ranks' layouts, and
is built once for as long as those stay the same.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from flashckpt_agent.disk.items import TensorItem, ValueItem, items
from flashckpt_agent.disk.pickle_templates import INTEGER, RECALL, fill
from flashckpt_proto.formats import names
from flashckpt_proto.formats import opcodes as op
from flashckpt_proto.formats.index import VALUE_FRAME_BYTES, VALUE_OFFSET, Index, Table
from flashckpt_proto.formats.schema import Schema, TensorType
from flashckpt_proto.saves import SaveId

_MODULE = "torch.distributed.checkpoint.metadata"
# Objects that every chunk needs are pickled once, and recalled by their number.
_COMMON = {
    "Size": op.name("torch", "Size"),
    "Chunk": op.name(_MODULE, "ChunkStorageMetadata"),
    "Index": op.name(_MODULE, "MetadataIndex"),
    "Info": op.name("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    **{
        word: op.text(word)
        for word in ("offsets", "sizes", "fqn", "offset", "index", "relative_path", "length")
    },
}
_RECALL = {word: op.recall(number) for number, word in enumerate(_COMMON)}
_FILES = len(_COMMON)  # the number of rank 0's file name; the keys follow the file names
_NONE = b"N"


def _template(cls: str, *fields: str) -> bytes:
    return op.instance(_RECALL[cls], op.attributes(*(_RECALL[field] + b"%b" for field in fields)))


_CHUNK = _template("Chunk", "offsets", "sizes")
_INDEX = _template("Index", "fqn", "offset", "index")
_INFO = _template("Info", "relative_path", "offset", "length")


@dataclass(frozen=True)
class _Body:
    """The part of `.metadata` that stays the same for as long as the ranks' layouts do."""

    layouts: list[tuple[int, int, int]]
    opening: list[bytes | memoryview]  # up to and with the tensors' entries of `storage_data`
    values: list[tuple[bytes, int, int]]  # the pickled key of `storage_data`, the rank, the value's number
    is_megatrons: bool
    first_schema: Schema  # rank 0's


def signature(save: SaveId) -> bytes:
    """Returns the bytes that a save's `.metadata` starts with."""
    return op.START + op.text(f"flashckpt save {save};") + op.POP


class MetadataWriter:
    """Makes the `.metadata` of one run's saves, and keeps the body for the next."""

    def __init__(self) -> None:
        self._body: _Body | None = None

    @property
    def is_megatrons(self) -> bool:
        """Whether the save of the last `chunks` has the keys of a Megatron checkpoint."""
        return self._body is not None and self._body.is_megatrons

    @property
    def first_schema(self) -> Schema:
        """Rank 0's schema in the save of the last `chunks`."""
        assert self._body
        return self._body.first_schema

    def chunks(self, save: SaveId, indexes: list[Index]) -> list[bytes | memoryview]:
        """Returns the file's bytes, in several parts."""
        layouts = [(*index.layout_digest, index.seal.frozen_size) for index in indexes]
        if self._body is None or self._body.layouts != layouts:
            self._body = None  # two of them need not fit in memory
            self._body = _build(layouts, indexes)
        ranks = range(len(indexes))
        files = (
            op.text(names.save_file(save, kind, rank)) for kind in _file_kinds(indexes) for rank in ranks
        )
        memo = (
            item + op.remember(number) + op.POP for number, item in enumerate([*_COMMON.values(), *files])
        )
        values = []
        for key, rank, number in self._body.values:
            row = indexes[rank].values[number].tolist()
            offset = row[VALUE_OFFSET] - indexes[rank].seal.frozen_size
            values.append(key + _info(rank, offset, row[VALUE_FRAME_BYTES]))
        closing = [op.SET_ITEMS, op.text("storage_meta"), _NONE, op.text("version"), op.text("1.0.0")]
        closing += [op.SET_ITEMS, op.BUILD, op.STOP]
        return [signature(save) + b"".join(memo), *self._body.opening, b"".join(values + closing)]


def _build(layouts: list[tuple[int, int, int]], indexes: list[Index]) -> _Body:
    """Pickles DCP's `Metadata`, all but the file names and the positions of the plain values."""
    described, paths, stored, values = bytearray(), [], bytearray(), []
    is_megatrons = False
    frozen_sizes = np.array([index.seal.frozen_size for index in indexes], np.int64)
    for number, item in enumerate(items(indexes), _FILES + len(_file_kinds(indexes)) * len(indexes)):
        is_megatrons |= item.key == names.MEGATRON_COMMON_KEY
        key = op.recall(number)
        described += op.text(item.key) + op.remember(number)
        paths.append(
            key + op.tuple_of(op.text(p) if isinstance(p, str) else op.integer(p) for p in item.path)
        )
        if isinstance(item, ValueItem):
            described += op.name(_MODULE, "BytesStorageMetadata") + op.NEW
            values.append((_INDEX % (key, _NONE, _NONE), item.rank, item.number))
        else:
            description, places = _tensor(number, item, frozen_sizes)
            described += description
            stored += places
    head = [op.name(_MODULE, "Metadata"), op.NEW, op.EMPTY_DICT, op.MARK]
    head += [op.text("state_dict_metadata"), op.EMPTY_DICT, op.MARK]
    middle = [op.SET_ITEMS, op.text("planner_data"), op.attributes(*paths)]
    middle += [op.text("storage_data"), op.EMPTY_DICT, op.MARK]
    return _Body(
        layouts,
        [b"".join(head), memoryview(described), b"".join(middle), memoryview(stored)],
        values,
        is_megatrons,
        indexes[0].parse_schema(),
    )


def _file_kinds(indexes: list[Index]) -> tuple[str, ...]:
    """Returns the kinds of files whose names are remembered, each for all ranks in turn."""
    return (names.DATA, names.FROZEN) if any(index.seal.frozen_size for index in indexes) else (names.DATA,)


def _tensor(key: int, item: TensorItem, frozen_sizes: Table) -> tuple[bytes, bytes]:
    """Returns a tensor's entry of `state_dict_metadata`, and its entries of `storage_data`."""
    (places, offsets, sizes), (chunk, place) = item.chunks, _chunk_templates(len(item.type.shape))
    numbers = np.empty((len(places), offsets.shape[1] + 5), np.int64)
    numbers[:, 0], numbers[:, 1:-4], numbers[:, -4], numbers[:, -3:] = (
        key,
        offsets,
        np.arange(len(places)),
        places,
    )
    boundaries = frozen_sizes[places[:, 0]]
    is_frozen = places[:, 1] < boundaries
    numbers[:, -3] += _FILES + is_frozen * len(frozen_sizes)
    numbers[:, -2] -= np.where(is_frozen, 0, boundaries)
    chunks = op.list_of([fill(chunk, np.concatenate([offsets, sizes], axis=1))])
    fields = op.attributes(_type(item.type), op.text("chunks"), chunks)
    return op.instance(op.name(_MODULE, "TensorStorageMetadata"), fields), fill(place, numbers)


@cache
def _chunk_templates(dimensions: int) -> tuple[bytes, bytes]:
    """Returns the templates of one chunk's description and of its entry in `storage_data`."""
    size = op.call(_RECALL["Size"], op.tuple_of([INTEGER] * dimensions))
    return _CHUNK % (size, size), _INDEX % (RECALL, size, INTEGER) + _INFO % (RECALL, INTEGER, INTEGER)


@lru_cache(maxsize=1024)
def _type(tensor: TensorType) -> bytes:
    """Returns a tensor's pickled `properties` and `size`."""
    layout = op.call(op.name("torch.serialization", "_get_layout"), op.text("torch.strided"))
    memory_format = op.call(op.name(_MODULE, "_MEM_FORMAT_ENCODING"), op.integer(0))
    state = op.tuple_of([op.name("torch", tensor.dtype), layout, op.FALSE, memory_format, op.FALSE])
    properties = op.instance(op.name(_MODULE, "TensorProperties"), state)
    return (
        op.text("properties")
        + properties
        + op.text("size")
        + op.call(_RECALL["Size"], op.integers(tensor.shape))
    )


def _info(rank: int, offset: int, length: int) -> bytes:
    return _INFO % (op.recall(_FILES + rank), op.integer(offset), op.integer(length))
