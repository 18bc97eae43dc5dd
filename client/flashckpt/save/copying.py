"""Copies a snapshot's tensors into a slot."""

import ctypes
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from flashckpt.save.layout import Layout, Piece
from flashckpt.save.mappings import Mapping
from flashckpt.save.snapshot import Snapshot
from flashckpt.state.tensors import address_space

_LARGE = 256 << 10  # from here on a copy is worth releasing the GIL for
_BYTES_PER_THREAD = 8 << 20

Move = tuple[int, int, int, int]  # the source, the offset in it, the address in the slot, the length


class Engines:
    """The threads and streams that copies run on."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pool = ThreadPoolExecutor(max(1, threads - 1), "flashckpt-copy")
        self._streams: dict[torch.device, torch.Stream] = {}

    def stream(self, device: torch.device) -> torch.Stream:
        """A side stream that has been made to wait for the training's work so far."""
        if device not in self._streams:
            self._streams[device] = torch.Stream(device)
        self._streams[device].wait_stream(torch.accelerator.current_stream(device))
        return self._streams[device]


class Copy:
    """One layout's way into one slot. Making it lays the frames, so the slot must be reserved."""

    def __init__(self, layout: Layout, mapping: Mapping, engines: Engines) -> None:
        self.layout = layout
        self._engines = engines
        for position, frame in layout.frames:
            mapping.view[position : position + len(frame)] = frame
        moves: list[Move] = []
        by_device: dict[torch.device, list[Piece]] = {}
        for piece in layout.pieces:
            if _is_raw(layout, piece):
                moves.append((piece.source, _offset(piece), mapping.address + piece.position, piece.nbytes))
            else:
                by_device.setdefault(layout.devices[piece.source], []).append(piece)
        self._raw_sources = [move[0] for move in moves]
        self._small = [move for move in moves if move[3] < _LARGE]
        self._large = _dealt([move for move in moves if move[3] >= _LARGE], self._small, engines.threads)
        self._batches = {device: _Batch(pieces, mapping) for device, pieces in by_device.items()}

    def run(self, snapshot: Snapshot) -> None:
        addresses = snapshot.addresses
        if not all(addresses) and not all(map(addresses.__getitem__, self._raw_sources)):
            snapshot.check_sources()
        events, futures = [], []
        try:
            for device, batch in self._batches.items():
                if device.type != "cpu":
                    with self._engines.stream(device) as stream:
                        batch.run(snapshot.sources)
                        events.append(stream.record_event())
            for moves in self._large[1:]:
                futures.append(self._engines.pool.submit(_move_large, moves, addresses))
            _move_large(self._large[0], addresses)
            _move_small(self._small, addresses)
            if batch_on_cpu := self._batches.get(torch.device("cpu")):
                batch_on_cpu.run(snapshot.sources)
        finally:  # nothing may still be writing when the slot is given up
            for future in futures:
                future.result()
            for event in events:
                event.synchronize()


class _Batch:
    """Pieces that torch must copy: those on a device, and those whose bytes are not their values in order."""

    def __init__(self, pieces: list[Piece], mapping: Mapping) -> None:
        self._pieces = pieces
        self._targets = [
            mapping.bytes[piece.position : piece.position + piece.nbytes].view(piece.dtype).view(piece.shape)
            for piece in pieces
        ]

    def run(self, sources: Sequence[torch.Tensor]) -> None:
        parts = [
            piece.box.of(sources[piece.source]) if piece.box else sources[piece.source]
            for piece in self._pieces
        ]
        with torch.inference_mode():
            torch._foreach_copy_(self._targets, parts, non_blocking=True)


def _is_raw(layout: Layout, piece: Piece) -> bool:
    # A contiguous view can be lazily conjugated only if complex, and negated only if it is one element.
    plain = not piece.dtype.is_complex and piece.nbytes > piece.dtype.itemsize
    return plain and layout.contiguous[piece.source] and layout.devices[piece.source].type == "cpu"


def _offset(piece: Piece) -> int:
    """A share is cut along one dimension, and all before that one have a size of 1."""
    for dim, start in enumerate(piece.box.offsets if piece.box else ()):
        if start:
            return start * piece.nbytes // piece.shape[dim]
    return 0


def _dealt(large: list[Move], small: list[Move], threads: int) -> list[list[Move]]:
    """Equal stretches, one for each thread. The caller's comes first, and includes the small moves."""
    load = sum(move[3] for move in small)
    total = load + sum(move[3] for move in large)
    each = -(-total // max(1, min(threads, total // _BYTES_PER_THREAD)))
    hands: list[list[Move]] = [[]]
    for source, offset, target, length in large:
        while length:
            if load >= each:
                hands.append([])
                load = 0
            taken = min(length, each - load)
            hands[-1].append((source, offset, target, taken))
            offset, target, length, load = offset + taken, target + taken, length - taken, load + taken
    return hands


def _move_large(moves: Iterable[Move], addresses: Sequence[int]) -> None:
    for source, offset, target, length in moves:
        ctypes.memmove(target, addresses[source] + offset, length)


def _move_small(moves: Iterable[Move], addresses: Sequence[int]) -> None:
    memory = address_space()
    for source, offset, target, length in moves:
        start = addresses[source] + offset
        memory[target : target + length] = memory[start : start + length]
