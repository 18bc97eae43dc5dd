"""Presents a foreign checkpoint as a `CheckpointReader`, so that the later stages treat it as one of ours."""

import bisect
import copy
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from flashckpt.adapters.live_state import LiveState
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.parts import PartOpener, RankPart
from flashckpt.restore.find.rank_groups import SavedSubtrees, StoredPiece, StoredTensor
from flashckpt.restore.foreign import crc, formats
from flashckpt.restore.foreign.contents import Chunk, Deferred, ReadOptions
from flashckpt.restore.foreign.indexing import ForeignIndex
from flashckpt.restore.foreign.records import reading
from flashckpt.restore.match import key_mapping
from flashckpt.restore.match.plan import Plan
from flashckpt.session.restorable import Candidate
from flashckpt.state.sharding.boxes import Box
from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import DamagedError, MismatchError, UnsupportedValueError
from flashckpt_proto.formats.index import BLOCK_BYTES, NBYTES, PAYLOAD
from flashckpt_proto.formats.tree import KeyPath, dotted
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder

_OPENERS = 16


class ForeignCheckpointReader(CheckpointReader):
    """Reads another tool's checkpoint as a save of one rank that holds every piece."""

    def __init__(
        self, candidate: Candidate, run: Folder, options: ReadOptions, live: LiveState | None
    ) -> None:
        name = run.path(candidate.folder) if candidate.folder else run.location
        contents = formats.READERS[candidate.foreign](run, candidate.folder or "", options)
        with reading(name):
            self._indexed = ForeignIndex(name, contents, options, key_mapping.containers(live))
        if self._indexed.bare and live is not None:
            raise MismatchError(f"{name} holds one value, not a dict or a list. Load it without a state.")
        self._file = _DataFile(name, self._indexed)
        self._local = isinstance(run, LocalFolder)
        part = _Part(self._indexed.index, self._file, "disk")
        parts = PartOpener(candidate._replace(world_size=1), run, {0: lambda: part})
        super().__init__(parts, 0, 1, everyone=True, allow_pickle=options.allow_pickle)
        self.same_world = False  # its index is of all ranks together
        self.world_size, self.origin = options.world_size, "torch"
        key_mapping.conform(self, live, flattened=candidate.foreign in formats.FLATTENED)

    def finish(self, plan: Plan) -> None:
        """Finds the bytes of every read, so that a wrong file shows before anything is written."""
        chunks = [self._indexed.chunks[row] for row in sorted({r.piece.row for r in plan.targets.reads})]
        with ThreadPoolExecutor(1 if self._local else _OPENERS) as pool:
            list(pool.map(Chunk.open, chunks))
        if self._indexed.bare:
            (plan.tree,) = plan.tree

    def decode(self, part: RankPart, number: int, path: KeyPath) -> Any:
        value = self._indexed.values[number]
        try:
            # A pickle may have one list under two keys, and a restore refills lists in place.
            if isinstance(value, Deferred):
                return value.load()
            return value if isinstance(value, torch.Tensor) else copy.copy(value)
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"{dotted(path)} in {error}") from error.__cause__

    def tensor(self, subtrees: SavedSubtrees, path: KeyPath) -> StoredTensor:
        return _Tensor(*super().tensor(subtrees, path))

    def cover(self, stored: StoredTensor, box: Box, path: KeyPath) -> list[tuple[StoredPiece, Box]]:
        found = super().cover(stored, box, path)
        for piece, _ in found:
            self._indexed.chunks[piece.row].check()
        return found


class _Tensor(StoredTensor):
    """A foreign tensor. Other tools save tied tensors twice, so ties are checked by CRC."""

    def fingerprint(self) -> list[list[int]]:
        """Returns the box and the CRC of each chunk."""
        ((rank_group, number),) = self.locations
        file = rank_group.parts[0].file
        assert isinstance(file, _DataFile)
        pieces = rank_group.pieces(number, None, Box.whole(self.type.shape))
        return sorted([*piece.box.offsets, *piece.box.sizes, file.crc(piece.row)] for piece in pieces)


class _Part(RankPart):
    """The one part of a foreign checkpoint."""

    def read(self, offset: int, buffers: Sequence[memoryview], checksums: Sequence[int]) -> None:
        """Reads without our checksums. The data file checks those that the other tool wrote."""
        self.file.read_into(offset, buffers)

    def verifies(self, row: int) -> bool:
        assert isinstance(self.file, _DataFile)
        return self.file.has_crc(row)


class _DataFile:
    """A `Source` of the chunks end to end, as the index has them."""

    def __init__(self, name: str, indexed: ForeignIndex) -> None:
        self.name = name
        self._indexed = indexed
        self._running_crcs: dict[int, crc.UnorderedCrc32] = {}

    def size(self) -> int:
        return self._indexed.index.seal.size

    @cached_property
    def _starts(self) -> list[int]:
        starts: list[int] = self._indexed.index.pieces[:, PAYLOAD].tolist()
        return starts

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for row, start, views in self._by_chunk(offset, buffers):
            payload = self._indexed.chunks[row].open()
            with reading(payload.name):
                payload.read_into(start, views)
            if payload.crc:
                running = self._running_crcs.setdefault(
                    row, crc.UnorderedCrc32(self._nbytes(row), payload.crc)
                )
                if not running.add(start, views):
                    raise DamagedError(f"{payload.name} is damaged: a tensor in it fails its checksum")

    def has_crc(self, row: int) -> bool:
        return bool(self._indexed.chunks[row].open().crc)

    def crc(self, row: int) -> int:
        """Returns a chunk's CRC-32: its writer's, or else one that is computed by reading it."""
        payload, nbytes, found = self._indexed.chunks[row].open(), self._nbytes(row), 0
        for start in range(0, 0 if payload.crc else nbytes, 8 * BLOCK_BYTES):
            view = memoryview(bytearray(min(8 * BLOCK_BYTES, nbytes - start)))
            with reading(payload.name):
                payload.read_into(start, [view])
            found = zlib.crc32(view, found)
        return payload.crc or found

    def _nbytes(self, row: int) -> int:
        return int(self._indexed.index.pieces[row, NBYTES])

    def _by_chunk(
        self, offset: int, buffers: Sequence[memoryview]
    ) -> Iterable[tuple[int, int, list[memoryview]]]:
        """Groups the buffers by chunk.

        Each is one span: a frame, which is skipped, or a block of a payload.
        """
        found: dict[int, tuple[int, int, list[memoryview]]] = {}
        for buffer in buffers:
            row = bisect.bisect(self._starts, offset + 1) - 1
            if buffer and offset >= self._starts[row]:
                found.setdefault(row, (row, offset - self._starts[row], []))[2].append(buffer)
            offset += len(buffer)
        return found.values()
