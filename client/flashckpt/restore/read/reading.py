"""Carries out a plan's reads. Every byte is verified in the pass that copies it.

A whole piece goes straight into a contiguous CPU tensor. Anything else goes through a bounded buffer, and
only the blocks that the box touches are read.
"""

import mmap
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from flashckpt import devices
from flashckpt.options import DEFAULT_TIMEOUT
from flashckpt.restore.find.parts import RankPart
from flashckpt.restore.match.targets import Read
from flashckpt.restore.match.tensor_dicts import WholeReads
from flashckpt.restore.read.batches import Batch, batches
from flashckpt.restore.read.buffered import BATCH_BYTES, BufferedReader, DeviceInput, slabs
from flashckpt.restore.read.threads import Job, ReadingThreads
from flashckpt.state.tensors import address_space, madvise
from flashckpt_proto.formats.index import NBYTES, Table

Route = tuple[RankPart, torch.device | None]  # from a part to the CPU or to an accelerator
_BATCH_BYTES = {"memory": 1 << 20, "peer": 8 << 20, "disk": 8 << 20}  # in memory, what the cache holds
_HUGE_PAGE = 2 << 20
_WAITING_THREADS = 4  # for sources that make a reader wait


def read_all(
    reads: list[Read], threads: int, whole_reads: Sequence[WholeReads] = (), timeout: float = DEFAULT_TIMEOUT
) -> set[str]:
    """Carries out the reads, and returns the tiers that they came from. `timeout` is for each wait."""
    whole: dict[Route, list[Read]] = defaultdict(list)
    buffered: dict[Route, list[Read]] = defaultdict(list)
    for read in reads:
        piece, box, target = read
        raw = box == piece.box and target.is_contiguous() and not (target.is_conj() or target.is_neg())
        (whole if raw else buffered)[piece.part, devices.accelerator_of(target)].append(read)
    jobs: list[Job] = [
        partial(BufferedReader.copy, read=slab)
        for found in buffered.values()
        for read in found
        for slab in slabs(read)
    ]
    in_place = list(whole_reads)
    for (part, device), found in whole.items():
        rows, targets = np.array([read.piece.row for read in found]), [read.target for read in found]
        addresses = list(map(torch.Tensor.data_ptr, targets))
        if device:
            send = partial(BufferedReader.send, reads=found, device=device)
            jobs += [partial(send, batch=batch) for batch in batches(part, rows, addresses, BATCH_BYTES)]
        else:
            in_place.append(WholeReads(part, rows, targets, addresses))
    for part, rows, _, addresses in in_place:
        _ask_for_huge_pages(part.index.pieces[rows, NBYTES], addresses)
        jobs += [partial(_read_in_place, b) for b in batches(part, rows, addresses, _BATCH_BYTES[part.tier])]
    routes = [*whole, *buffered, *((each.part, None) for each in whole_reads)]
    tiers, waiter = {part.tier for part, _ in routes}, devices.Waiter(timeout)
    source = next((part.file.name for part, _ in routes if part.tier != "memory"), None)
    if source:
        threads = max(threads, _WAITING_THREADS)
    inputs = {device: DeviceInput(device, waiter) for _, device in routes if device}
    filled = [read.target for read in reads] + [target for each in whole_reads for target in each.targets]
    ReadingThreads(filled, inputs, source).run(jobs, max(1, min(threads, len(jobs))), timeout)
    return tiers


def _ask_for_huge_pages(sizes: Table, addresses: list[int]) -> None:
    """Advises huge pages for large targets, since faulting in a fresh optimizer's is slower than reading."""
    for number in np.flatnonzero(sizes >= 2 * _HUGE_PAGE).tolist():
        skipped = -addresses[number] % _HUGE_PAGE
        length = (int(sizes[number]) - skipped) // _HUGE_PAGE * _HUGE_PAGE
        madvise()(addresses[number] + skipped, length, mmap.MADV_HUGEPAGE)


def _read_in_place(batch: Batch, _: BufferedReader) -> None:
    """Reads a batch straight into its CPU tensors. The frames between them land in scratch buffers."""
    memory = address_space()
    batch.fill(
        [
            memory[at : at + length] if at else memoryview(bytearray(length))
            for at, length in zip(batch.addresses, batch.lengths)
        ]
    )
