"""The checks that try something out. They leave nothing behind, and take a share of what is free."""

import importlib.util
import mmap
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from flashckpt.cli.doctor.finding import Finding
from flashckpt.cli.doctor.machine import existing, memory
from flashckpt_proto import runtime
from flashckpt_proto.sizes import show_size
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder

_SAMPLE_BYTES = 256 << 20
_SLOW_COPY = 1 << 30
_SLOW_DISK = 100 << 20


def _sample_size(folder: Path | None = None) -> int:
    limits = [memory(None).figures["free"] / 8]
    if folder and (usage := shutil.disk_usage(folder)).total:
        limits.append(usage.free / 4)
    return max(1 << 20, int(min(_SAMPLE_BYTES, *limits)) >> 20 << 20)


def _rate(nbytes: int, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return nbytes / (time.perf_counter() - started)


@contextmanager
def _segment() -> Iterator[tuple[int, int]]:
    """Yields the descriptor of a nameless file where the slots are, and the size to give it."""
    folder = existing(runtime.shm_dir())
    with tempfile.TemporaryFile(dir=folder) as file:
        yield file.fileno(), _sample_size(folder)


def copy_rate() -> Finding:
    """Times a copy into shared memory."""
    with _segment() as (fd, size):
        source = np.ones(size, np.uint8)

        def first_copy() -> None:
            os.posix_fallocate(fd, 0, size)
            np.copyto(np.frombuffer(mmap.mmap(fd, size), np.uint8), source)

        fresh = _rate(size, first_copy)
        slot = np.frombuffer(mmap.mmap(fd, size), np.uint8)
        warm = max(_rate(size, lambda: np.copyto(slot, source)) for _ in range(4))
    detail = (
        f"{show_size(int(warm))}/s into a warm slot on one thread, {show_size(int(fresh))}/s into a new one"
    )
    figures = {"warm_rate": warm, "fresh_rate": fresh, "sample": size}
    if warm < _SLOW_COPY:
        return Finding(
            "warning", detail, "Look for swapping, a CPU quota or other work on this node.", figures
        )
    return Finding("ok", detail, figures=figures)


def disk_rate(folder: Folder) -> Finding:
    """Times the write of one data file, made as the agent makes it."""
    local = existing(Path(folder.location)) if isinstance(folder, LocalFolder) else None
    target = LocalFolder(str(local)) if local else folder
    size, name = _sample_size(local), f"flashckpt-doctor-{secrets.token_hex(6)}"
    data = mmap.mmap(-1, size)
    block = os.urandom(1 << 20)  # nothing that the storage could compress
    for _ in range(size >> 20):
        data.write(block)
    try:
        rate = _rate(size, lambda: target.write(name, memoryview(data)))
    finally:
        target.remove(name)
    detail = f"{show_size(int(rate))}/s written and synced, over {show_size(size)}"
    figures = {"write_rate": rate, "sample": size}
    if rate < _SLOW_DISK:
        fix = "Leave a write's time between DISK saves, and allow for it in the grace period."
        return Finding("warning", detail, fix, figures)
    return Finding("ok", detail, figures=figures)


def pinning() -> Finding:
    """Pins a sample in pieces, as a trainer pins its slots, and times copies from the device into it."""
    if importlib.util.find_spec("torch") is None:
        return Finding("note", "torch is not installed here: enough for an agent, but not for a trainer")
    import torch

    from flashckpt.save.staging.page_locking import REGISTRATION_BYTES, Registration

    if not torch.accelerator.is_available():
        return Finding("ok", f"torch {torch.__version__} sees no accelerator, so there is nothing to pin")
    with _segment() as (fd, size):
        os.posix_fallocate(fd, 0, size)
        slot = torch.frombuffer(mmap.mmap(fd, size), dtype=torch.uint8)
        try:
            source = torch.ones(size, dtype=torch.uint8, device=torch.accelerator.current_accelerator())
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            return Finding(
                "warning", f"the accelerator cannot be used: {cause}", "Try again when it is free."
            )
        registration = Registration(slot.data_ptr(), size, source.device)
        registration.register()
        pinned = registration.active
        ranges = list(zip(slot.split(REGISTRATION_BYTES), source.split(REGISTRATION_BYTES)))
        rate = max(_rate(size, lambda: [part.copy_(data) for part, data in ranges]) for _ in range(4))
        registration.release()
    detail = (
        f"{show_size(int(rate))}/s from {source.device} into {'a pinned' if pinned else 'an unpinned'} slot"
    )
    figures = {"device_rate": rate, "sample": size}
    if pinned or source.device.type != "cuda":
        return Finding("ok" if pinned else "note", detail, figures=figures)
    fix = "Keep the slots on a tmpfs, and lift the limit on locked memory (docker run --ulimit memlock=-1)."
    return Finding("warning", f"{detail}: {registration.failure}", fix, figures)
