"""Opens one rank's data file on disk. If it starts with frozen weights, those lie in a file of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

from flashckpt_proto.errors import DamagedError
from flashckpt_proto.formats import names
from flashckpt_proto.formats.parsing import reraise_interrupt
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder, Source


@dataclass
class SplitSource:
    """A `Source` whose first `boundary` bytes are in one file, and the rest in another."""

    frozen: Source
    rest: Source
    boundary: int

    def __post_init__(self) -> None:
        self.name = self.rest.name

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        before, after, position = [], [], offset
        for buffer in buffers:
            cut = min(max(self.boundary - position, 0), len(buffer))
            if cut:
                before.append(buffer[:cut])
            if cut < len(buffer):
                after.append(buffer[cut:])
            position += len(buffer)
        if before:
            self.frozen.read_into(offset, before)
        if after:
            self.rest.read_into(max(offset - self.boundary, 0), after)

    def size(self) -> int:
        return self.boundary + self.rest.size()


def open_data_file(folder: Folder, seal: pb.Seal) -> Source:
    """Returns the data file of a rank's part. Raises DamagedError if it is missing or has another size."""
    rest = folder.source(names.save_file(SaveId.of(seal), names.DATA, seal.rank))
    if (size := _size_of(rest)) == seal.size:  # an agent of the first release does not split it
        return rest
    _check_size(rest, size, seal.size - seal.frozen_size)
    frozen = folder.source(names.save_file(SaveId.of(seal), names.FROZEN, seal.rank))
    _check_size(frozen, _size_of(frozen), seal.frozen_size)
    return SplitSource(frozen, rest, seal.frozen_size)


def locate(source: Source, offset: int) -> tuple[str, int]:
    """Returns the name of the file that has a byte of the data file, and the byte's position there."""
    if not isinstance(source, SplitSource):
        return source.name, offset
    return (
        (source.frozen.name, offset) if offset < source.boundary else (source.name, offset - source.boundary)
    )


def _size_of(file: Source) -> int:
    try:
        return file.size()
    except OSError as error:
        reraise_interrupt(error)
        raise DamagedError(f"Cannot read {file.name}: {error.strerror or error}") from error


def _check_size(file: Source, size: int, expected: int) -> None:
    if size != expected:
        raise DamagedError(f"{file.name} is damaged: it has {size} bytes and should have {expected}")
