"""Every call that saving and restoring make to an accelerator, but for pinning a slot."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from flashckpt_proto.errors import DeadlineError

GATHERED_BYTES = 256 << 10  # below this, starting a transfer takes longer than the transfer
_POLL = 0.001
_PATIENCE_AT_EXIT = 30.0
_EXACT = frozenset({torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64})
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def accelerator_of(tensor: torch.Tensor) -> torch.device | None:
    return None if tensor.is_cpu else tensor.device


def current_stream(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device)


def new_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def adopt(stream: torch.Stream) -> None:
    """Makes it a new thread's stream. Any earlier call would make a context on device 0, another rank's."""
    torch.accelerator.set_device_index(stream.device_index)
    torch.accelerator.set_stream(stream)


@contextmanager
def using(stream: torch.Stream) -> Iterator[None]:
    """`with stream` keeps its state in the stream, which threads share, and makes a context as it exits."""
    with torch.accelerator.device_index(stream.device_index):
        before = torch.accelerator.current_stream(stream.device_index)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)


def pinned_bytes(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


def sleep_until(event: torch.Event) -> None:
    """For a background thread. `synchronize` would spin on a core, and a hung device would block the exit."""
    alive = time.monotonic()
    while not event.query():
        if threading.main_thread().is_alive():
            alive = time.monotonic()
        elif time.monotonic() - alive > _PATIENCE_AT_EXIT:
            raise DeadlineError("The script has ended, and the device does not finish the copy.")
        time.sleep(_POLL)


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The dtype to copy many tensors as. The fused kernel lacks some, and alters the NaNs of halves."""
    return dtype if dtype in _EXACT or dtype.is_complex else _INTEGERS[dtype.itemsize]


def as_carrier(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Views of tensors of one dtype."""
    dtype = carrier(tensors[0].dtype)
    return tensors if dtype == tensors[0].dtype else [tensor.view(dtype) for tensor in tensors]


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One call that releases the GIL once. Within a device, tensors of one dtype share a kernel."""
    if targets:
        with torch.inference_mode():
            torch._foreach_copy_(tuple(targets), tuple(sources), non_blocking=True)
