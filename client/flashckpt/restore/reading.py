"""Carries out a plan's reads. Every byte is verified in the pass that copies it.

A whole piece goes straight into a contiguous CPU tensor. Anything else goes through a bounded buffer, and
only the blocks that the box touches are read.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from flashckpt.restore.parts import Part
from flashckpt.restore.staging import Staging, slabs
from flashckpt.restore.targets import Read
from flashckpt.state.tensors import address_space
from flashckpt_proto.formats.index import BLOCK_BYTES, LEAD, NBYTES, PAYLOAD

Job = Callable[[Staging], None]
_BATCH_BYTES = {"memory": 2 << 20, "peer": 8 << 20, "disk": 8 << 20}  # in memory, what the cache holds
_WAITING_THREADS = 4  # for sources that make a reader wait


def read_all(reads: list[Read], threads: int) -> None:
    direct: dict[Part, list[Read]] = {}
    jobs: list[Job] = []
    for read in reads:
        target = read.target
        raw = target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
        if raw and read.box == read.piece.box:
            direct.setdefault(read.piece.part, []).append(read)
        else:
            jobs += [partial(Staging.copy, read=slab) for slab in slabs(read)]
    for part, whole in direct.items():
        jobs += _batches(part, sorted(whole, key=lambda read: read.piece.row))
    if any(read.piece.part.place != "memory" for read in reads):
        threads = max(threads, _WAITING_THREADS)
    devices = {read.target.device for read in reads if not read.target.is_cpu}
    _run(
        jobs,
        min(threads, len(jobs)),
        {device: torch.accelerator.current_stream(device) for device in devices},
    )


def _run(jobs: list[Job], threads: int, streams: dict[torch.device, torch.Stream]) -> None:
    remaining, failed = iter(jobs), threading.Event()

    def work() -> None:
        with torch.inference_mode(), Staging(streams) as staging:
            try:
                for job in remaining:
                    if not failed.is_set():
                        job(staging)
            except BaseException:
                failed.set()
                raise

    with ThreadPoolExecutor(max(1, threads - 1), "flashckpt-read") as pool:
        helpers = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for helper in helpers:
            helper.result()


def _batches(part: Part, reads: list[Read]) -> Iterator[Job]:
    """Runs of adjacent spans, one system call each. Frames land in a scratch buffer."""
    limit, first_spans = _BATCH_BYTES[part.place], part.first_spans
    spans: list[tuple[int, int]] = []  # the address, or 0 for a frame, and the length
    start = end = first = 0
    for read in reads:
        columns, address = read.piece.columns, read.target.data_ptr()
        lead, payload, nbytes = columns[LEAD], columns[PAYLOAD], columns[NBYTES]
        if lead != end or first + len(spans) != first_spans[read.piece.row] or end - start >= limit:
            if spans:
                yield partial(_read_batch, part, start, first, spans)
            spans, start, first = [], lead, first_spans[read.piece.row]
        spans.append((0, payload - lead))
        for at in range(0, nbytes, BLOCK_BYTES):
            if at and payload + at - start >= limit:
                yield partial(_read_batch, part, start, first, spans)
                spans, start, first = [], payload + at, first + len(spans)
            spans.append((address + at, min(BLOCK_BYTES, nbytes - at)))
        end = payload + nbytes
    if spans:
        yield partial(_read_batch, part, start, first, spans)


def _read_batch(part: Part, offset: int, first: int, spans: list[tuple[int, int]], _: Staging) -> None:
    memory, buffers = address_space(), []
    scratch = memoryview(bytearray(sum(length for address, length in spans if not address)))
    for address, length in spans:
        if address:
            buffers.append(memory[address : address + length])
        else:
            buffers.append(scratch[:length])
            scratch = scratch[length:]
    part.read(offset, buffers, part.checksums[first : first + len(spans)])
