"""Loads a sharded Hugging Face folder into FSDP2, with `flashckpt.load` and with DCP's reader for it.

The raw read is the faster of a buffered and a direct one, by both ranks, of half of each file into a warm
buffer. Extra memory is the most that a load adds to a rank's resident set, which counts mapped files too.
"""

import mmap
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import flashckpt
from suite.processes import Failed, Job, memory, run_in_child

RANKS, SPEEDUP, NEAR_RAW = 2, 2.0, 1.1
OURS, DCP, RAW, BUFFERED, DIRECT = "flashckpt.load", "dcp.load", "raw read", "buffered", "direct"
_CHUNK, _READERS = 4 << 20, 4


def llama(small: bool) -> torch.nn.Module:
    """Returns a model of 0.5 GB, or a tiny one."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 64 if small else 1024
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "vocab_size": 12 * width}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, num_attention_heads=8, **sizes))


class Rank:
    """One rank of one contender."""

    def __init__(self, root: Path, contender: str, small: bool, rank: int) -> None:
        torch.set_num_threads(1)
        os.environ.update(LOCAL_WORLD_SIZE=str(RANKS))
        store = (root / f"store-{contender}").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
        self._rank, self._folder, self._contender = rank, root / "model", contender
        self._files = sorted(self._folder.glob("*.safetensors"))
        if contender == RAW:
            nbytes = sum(file.stat().st_size for file in self._files) // RANKS + 2 * len(self._files) * _CHUNK
            self._buffer = memoryview(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            return
        self._model, mesh = llama(small), dist.init_device_mesh("cpu", (RANKS,))
        for module in (*self._model.model.layers, self._model):
            fully_shard(module, mesh=mesh)

    def load(self) -> tuple[float, float]:
        """Returns the seconds, and the extra memory in shards."""
        shards = {name: weight.detach().to_local().zero_() for name, weight in self._model.named_parameters()}
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = memory(os.getpid(), "VmRSS")
        dist.barrier()
        started = time.perf_counter()
        if self._contender == OURS:
            flashckpt.load(self._folder, self._model)
        else:
            dcp.load(self._model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(self._folder)))
        seconds, extra = time.perf_counter() - started, memory(os.getpid(), "VmHWM") - before
        dist.barrier()
        saved = {name: whole for file in self._files for name, whole in load_file(file).items()}
        if not all(shard.equal(saved[name].chunk(RANKS)[self._rank]) for name, shard in shards.items()):
            raise Failed(f"{self._contender} loaded other weights than the folder has")
        return seconds, extra / sum(shard.nbytes for shard in shards.values())

    def read(self, way: str) -> float:
        """Returns the seconds."""
        with ExitStack() as stack, ThreadPoolExecutor(_READERS) as readers:
            chunks = []
            for file in self._files:
                descriptor = os.open(file, os.O_RDONLY | (os.O_DIRECT if way == DIRECT else 0))
                stack.callback(os.close, descriptor)
                offsets = range(0, file.stat().st_size, _CHUNK)
                first, end = (len(offsets) * rank // RANKS for rank in (self._rank, self._rank + 1))
                chunks += [(descriptor, offset) for offset in offsets[first:end]]

            def read_chunk(number: int) -> None:
                descriptor, offset = chunks[number]
                os.preadv(descriptor, [self._buffer[number * _CHUNK :][:_CHUNK]], offset)

            dist.barrier()
            started = time.perf_counter()
            list(readers.map(read_chunk, range(len(chunks))))
            return time.perf_counter() - started


def _set_cache(files: list[Path], cache: str) -> None:
    for file in files:
        with file.open("rb", buffering=0) as stream:
            if cache == "cold":
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cache == "warm" and stream.read(_CHUNK):
                pass


def report(root: Path, rounds: int, small: bool) -> Iterator[str]:
    file_size = "1MB" if small else "130MB"
    run_in_child(lambda: llama(small).save_pretrained(root / "model", max_shard_size=file_size))
    files = sorted((root / "model").glob("*.safetensors"))
    nbytes = sum(file.stat().st_size for file in files)
    times, extra = defaultdict(list), defaultdict(float)
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(Job(partial(Rank, root, name, small), RANKS, log=None, timeout=300))
            for name in (OURS, DCP, RAW)
        }
        for cache in ("warm", "cold"):
            for _ in range(rounds):
                for name in (OURS, DCP):
                    _set_cache(files, cache)
                    seconds, shards = zip(*jobs[name].call("load"))
                    times[cache, name].append(max(seconds))
                    extra[cache, name] = max(extra[cache, name], *shards)
                for way in (BUFFERED, DIRECT):
                    _set_cache(files, cache)
                    times[cache, way].append(max(jobs[RAW].call("read", way)))

    title = f"{nbytes / 1e6:.0f} MB in {len(files)} files, into FSDP2"
    print(f"{title:36}{'seconds':>9}{'GB/s':>8}{'of DCP':>8}{'of raw':>8}{'extra shards':>14}")
    for cache in ("warm", "cold"):
        took = {name: median(times[cache, name]) for name in (OURS, DCP)}
        took[RAW] = min(median(times[cache, way]) for way in (BUFFERED, DIRECT))
        for name, seconds in took.items():
            shards = "" if name == RAW else f"{extra[cache, name]:14.2f}"
            ratios = f"{seconds / took[DCP]:8.2f}{seconds / took[RAW]:8.2f}"
            print(f"{f'{name}, {cache} cache':36}{seconds:9.3f}{nbytes / seconds / 1e9:8.2f}{ratios}{shards}")
        if took[OURS] > max(took[DCP] / SPEEDUP, NEAR_RAW * took[RAW]):
            yield f"a {cache} load is {SPEEDUP:g} times as fast as DCP's, or at the storage's rate"
        if extra[cache, OURS] > 1:
            yield f"a {cache} load takes at most one shard of extra memory"
