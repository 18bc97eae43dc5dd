"""Opens each rank's part of a save: its index and its data file, in a slot, on a peer or on disk."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from xxhash import xxh3_64_intdigest

from flashckpt.options import DEFAULT_TIMEOUT
from flashckpt.session.restorable import Candidate
from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import DamagedError, UnavailableError
from flashckpt_proto.formats import attachments, data_file
from flashckpt_proto.formats import index as indexes
from flashckpt_proto.formats.data_file import SplitSource
from flashckpt_proto.formats.folder import read_index
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.parsing import parsing, reraise_interrupt
from flashckpt_proto.helper_threads import in_parallel, shielded, within
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder, Source
from flashckpt_proto.storage.local import FileSource, LocalFolder

TIERS = ("memory", "peer", "disk")  # where a part can be, fastest first
_PARTS_PER_THREAD = 8  # of those on disk
_OPENING_THREADS = 64
_CACHE_BYTES = 2 << 20  # a read of this size has left a core's cache before it can be hashed


def slowest_tier(tiers: Iterable[str]) -> str:
    return max(tiers, key=TIERS.index)


@dataclass(eq=False)
class RankPart:
    """One rank's part of a save. All that is read through it is verified against its index.

    The index divides the data file into *spans*, and has a checksum for each. A piece of a tensor has one
    span for the frame before its payload, and one for each block of the payload.
    """

    index: Index
    file: Source
    tier: str
    timeout: float = DEFAULT_TIMEOUT  # for the plain values of a part on disk

    def read(self, offset: int, buffers: Sequence[memoryview], checksums: Sequence[int]) -> None:
        """Fills each buffer with the next span from `offset` on, and verifies it while in the cache."""
        if self.tier == "memory" and len(buffers) > 1 and sum(map(len, buffers)) >= _CACHE_BYTES:
            half = len(buffers) // 2
            self.read(offset, buffers[:half], checksums[:half])
            self.read(offset + sum(map(len, buffers[:half])), buffers[half:], checksums[half:])
            return
        _read(self.file, offset, buffers)
        if list(map(xxh3_64_intdigest, buffers)) != checksums:
            for buffer, checksum in zip(buffers, checksums):
                if xxh3_64_intdigest(buffer) != checksum:
                    break
                offset += len(buffer)
            name, position = data_file.locate(self.file, max(offset, 0))
            raise DamagedError(f"{name} is damaged: it fails a checksum after byte {position}")

    def verifies(self, row: int) -> bool:
        """Returns whether a piece has checksums. Only then must it be read in whole blocks."""
        return True

    def bypass_page_cache(self) -> None:
        """Reads a local file with direct I/O.

        The cache helps nobody if no other rank of the node reads it.
        """
        files = [self.file.frozen, self.file.rest] if isinstance(self.file, SplitSource) else [self.file]
        for file in files:
            if self.tier == "disk" and isinstance(file, FileSource):
                file.bypass_cache()

    @cached_property
    def checksums(self) -> list[int]:
        """The checksum of each span."""
        checksums: list[int] = self.index.checksums.tolist()
        return checksums

    @cached_property
    def first_spans(self) -> list[int]:
        """The number of each piece's first span, by the piece's row in the index."""
        first: list[int] = self.index.spans.first.tolist()
        return first

    def read_values(self) -> None:
        """Reads and verifies the end of the data file now, which holds the plain values."""
        _ = self._values

    def value(self, number: int) -> memoryview:
        """Returns the encoded bytes of one plain value."""
        offset, frame_bytes, nbytes, _ = self.index.values[number].tolist()
        start = offset + frame_bytes - (self.index.seal.size - len(self._values))
        return self._values[start : start + nbytes]

    def attachment(self, number: int) -> bytes:
        """Returns the contents of the attachment that is plain value `number`."""
        with parsing(self.file.name):
            return attachments.unpack(self.value(number))

    @cached_property
    def _values(self) -> memoryview:
        """The verified bytes from the last payload to the end of the data file."""
        first, size = int(self.index.spans.first[-1]), self.index.seal.size
        starts = self.index.spans.starts[first:].tolist()
        start = starts[0] if starts else size
        data = memoryview(bytearray(size - start))
        blocks = [data[at - start : at - start + indexes.BLOCK_BYTES] for at in starts]
        read = partial(self.read, start, blocks, self.index.checksums[first:].tolist())
        if self.tier == "memory":
            read()
        else:
            within(self.timeout, self.file.name, read)
        return data


OpenPart = Callable[[], RankPart]


class PartOpener:
    """Opens the parts of one save on demand, each once.

    `in_memory` has a function for each rank whose part is in a slot or on a peer. The others come from disk.
    """

    def __init__(
        self,
        candidate: Candidate,
        run: Folder,
        in_memory: Mapping[int, OpenPart],
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.candidate = candidate
        self._timeout = timeout
        self._in_memory = in_memory
        self._opened: dict[int, RankPart] = {}
        self._folder = None
        if candidate.folder is not None and not candidate.problem:
            self._folder = run.child(candidate.folder) if candidate.folder else run

    def open(self, ranks: Iterable[int]) -> list[RankPart]:
        """Returns the parts of these ranks. Raise UnavailableError if one is out of reach."""
        ranks = list(ranks)
        unopened = [rank for rank in ranks if rank not in self._opened]
        on_disk = [rank for rank in unopened if rank not in self._in_memory]
        if on_disk:
            if self._folder is None:
                raise UnavailableError(
                    f"rank {on_disk[0]}'s part of it is neither in reach in memory nor on disk"
                )
            parts = within(self._timeout, self._folder.location, partial(self._open_on_disk, on_disk))
            self._opened.update(zip(on_disk, parts))
        if held := [rank for rank in unopened if rank in self._in_memory]:
            self._opened.update(zip(held, shielded(lambda: [self._in_memory[rank]() for rank in held])))
        return [self._opened[rank] for rank in ranks]

    def _open_on_disk(self, ranks: list[int]) -> list[RankPart]:
        if isinstance(self._folder, LocalFolder):
            with suppress(OSError):  # the reads will say what is wrong
                self._folder.list()  # NFS shows another node's new files only after this
        return in_parallel(self._open, ranks, min(_OPENING_THREADS, 1 + len(ranks) // _PARTS_PER_THREAD))

    def _open(self, rank: int) -> RankPart:
        assert self._folder is not None
        index = read_index(self._folder, self.candidate.run_id, self.candidate.id, rank)
        if index.seal.world_size != self.candidate.world_size:
            raise DamagedError(f"{index.name} and its manifest disagree on the number of ranks")
        return RankPart(index, data_file.open_data_file(self._folder, index.seal), "disk", self._timeout)


def slot_openers(slots: Iterable[pb.OfferedSlot], save: SaveId) -> dict[int, OpenPart]:
    """Returns, by rank, a function that opens each of this node's slots that holds a part of `save`."""
    return {slot.seal.rank: partial(_open_slot, slot) for slot in slots if SaveId.of(slot.seal) == save}


def read_trailing_index(file: Source, data_bytes: int) -> Index:
    """Reads the index of a part that is in memory, where it follows the data file."""
    head = bytearray(indexes.HEAD.size)
    _read(file, data_bytes, [memoryview(head)])
    data = bytearray(indexes.total_size(file.name, head))
    _read(file, data_bytes, [memoryview(data)])
    return Index(file.name, data)


def _open_slot(slot: pb.OfferedSlot) -> RankPart:
    file = FileSource(slot.file.path, slot.seal.origin)
    index = read_trailing_index(file, slot.seal.size)
    if index.seal != slot.seal:
        raise DamagedError(f"{file.name} no longer holds step {slot.seal.step}")
    return RankPart(index, file, "memory")


def _read(file: Source, offset: int, buffers: Sequence[memoryview]) -> None:
    try:
        file.read_into(offset, buffers)
    except OSError as error:
        raise _unreadable(file, error) from error


def _unreadable(file: Source, error: OSError) -> DamagedError:
    reraise_interrupt(error)
    return DamagedError(f"Cannot read {file.name}: {error.strerror or error}")
