"""Where the bytes of one save can be had, rank by rank."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from xxhash import xxh3_64_intdigest

from flashckpt.session.catalog import Candidate
from flashckpt_proto.errors import DamagedError, UnavailableError
from flashckpt_proto.formats import index as indexes
from flashckpt_proto.formats import names
from flashckpt_proto.formats.folder import read_index
from flashckpt_proto.formats.index import Index
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder, Source
from flashckpt_proto.storage.local import FileSource

PLACES = ("memory", "peer", "disk")  # fastest first


@dataclass(eq=False)
class Part:
    """One rank's part of a save."""

    index: Index
    source: Source
    place: str

    def read(self, offset: int, buffers: Sequence[memoryview], checksums: Sequence[int]) -> None:
        """Fills each buffer with the next span, and verifies it while it is in the cache."""
        try:
            self.source.read_into(offset, buffers)
        except OSError as error:
            raise DamagedError(f"Cannot read {self.source.name}: {error.strerror or error}") from error
        if list(map(xxh3_64_intdigest, buffers)) != checksums:
            raise DamagedError(
                f"{self.source.name} is damaged: it fails a checksum after byte {max(offset, 0)}"
            )

    def read_alone(self) -> None:
        """Says that no other rank of this node will read it, so the page cache would help nobody."""
        if self.place == "disk" and isinstance(self.source, FileSource):
            self.source.bypass_cache()

    @cached_property
    def checksums(self) -> list[int]:
        sums: list[int] = self.index.checksums.tolist()
        return sums

    @cached_property
    def first_spans(self) -> list[int]:
        first: list[int] = self.index.spans.first.tolist()
        return first

    @cached_property
    def tail(self) -> tuple[int, memoryview]:
        """The verified end of the data file, which holds the plain values, and where it starts."""
        first, size = self.first_spans[-1], self.index.seal.size
        starts = self.index.spans.starts[first:].tolist()
        start = starts[0] if starts else size
        data = memoryview(bytearray(size - start))
        self.read(
            start,
            [data[at - start : at - start + indexes.BLOCK_BYTES] for at in starts],
            self.checksums[first:],
        )
        return start, data

    def value(self, number: int) -> memoryview:
        offset, frame_bytes, nbytes, _ = self.index.values[number].tolist()
        start, data = self.tail
        return data[offset + frame_bytes - start :][:nbytes]


Opener = Callable[[], Part]


class Parts:
    """`held` opens the ranks that are in some memory; the others come from disk."""

    def __init__(self, candidate: Candidate, run: Folder, held: Mapping[int, Opener]) -> None:
        self.candidate = candidate
        self._held = held
        self._opened: dict[int, Part] = {}
        self._folder = None
        if candidate.folder is not None and not candidate.problem:
            self._folder = run.child(candidate.folder) if candidate.folder else run

    def open(self, ranks: Iterable[int]) -> list[Part]:
        ranks = list(ranks)
        if wanted := [rank for rank in ranks if rank not in self._opened]:
            stored = [rank for rank in wanted if rank not in self._held]
            if stored and self._folder is None:
                raise UnavailableError(
                    f"rank {stored[0]}'s part of it is neither in reach in memory nor on disk"
                )
            if stored and self._folder:
                with suppress(OSError):  # the reads will say what is wrong
                    self._folder.list()  # NFS shows another node's new files only after this
            if len(stored) < 16:
                self._opened.update(zip(wanted, map(self._open, wanted)))
            else:
                with ThreadPoolExecutor(8) as pool:
                    self._opened.update(zip(wanted, pool.map(self._open, wanted)))
        return [self._opened[rank] for rank in ranks]

    def _open(self, rank: int) -> Part:
        if rank in self._held:
            return self._held[rank]()
        assert self._folder is not None
        index = read_index(self._folder, self.candidate.run_id, self.candidate.id, rank)
        if index.seal.world_size != self.candidate.world_size:
            raise DamagedError(f"{index.name} and its manifest disagree on the number of ranks")
        source = self._folder.source(names.save_file(self.candidate.id, names.DATA, rank))
        try:
            size = source.size()
        except OSError as error:
            raise DamagedError(f"Cannot read {source.name}: {error.strerror or error}") from error
        if size != index.seal.size:
            raise DamagedError(f"{source.name} is damaged: it has {size} bytes, not {index.seal.size}")
        return Part(index, source, "disk")


def own_memory(slots: Iterable[pb.OfferedSlot], save: SaveId) -> dict[int, Opener]:
    return {slot.seal.rank: partial(_open_slot, slot) for slot in slots if SaveId.of(slot.seal) == save}


def index_behind(source: Source, size: int) -> Index:
    """In any memory, a part's index follows its data file of `size` bytes."""
    try:
        head = bytearray(indexes.HEAD.size)
        source.read_into(size, [memoryview(head)])
        data = bytearray(indexes.total_size(source.name, head))
        source.read_into(size, [memoryview(data)])
    except OSError as error:
        raise DamagedError(f"Cannot read {source.name}: {error.strerror or error}") from error
    return Index(source.name, data)


def _open_slot(slot: pb.OfferedSlot) -> Part:
    source = FileSource(slot.file.path, slot.seal.origin)
    index = index_behind(source, slot.seal.size)
    if index.seal != slot.seal:
        raise DamagedError(f"{source.name} no longer holds step {slot.seal.step}")
    return Part(index, source, "memory")
