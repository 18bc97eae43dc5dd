"""The calls that saves and restores make to an accelerator's streams and threads.

They are in one module so that the tests can put a simulated accelerator in their place. Page-locking a slot
is in `save/staging/page_locking.py`.

Two rules of CUDA shape this module:

- A thread starts on device 0. When torch records, waits for or destroys an event, it switches to the event's
  device and back, and switching back opens a context on device 0, which is another rank's. So events are
  made and dropped only inside `using`, and our threads call `bind_thread` first.
- While any thread captures a CUDA graph in the default mode, a call such as `query` on another thread
  invalidates that capture, unless the calling thread is in relaxed capture mode.
"""

import ctypes
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from flashckpt.torch_private.tensors import foreach_copy
from flashckpt_proto.errors import DeadlineError

log = logging.getLogger("flashckpt")

GATHERED_BYTES = 256 << 10  # below this size, starting a transfer takes longer than the transfer
_LONGEST_POLL = 0.001
_HIGH_PRIORITY = -1
_CAPTURE_MODE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, and the same in HIP
_COPIED_EXACTLY = frozenset(
    {torch.float32, torch.float64, torch.complex64, torch.complex128, torch.uint8, torch.int32, torch.int64}
)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def accelerator_of(tensor: torch.Tensor) -> torch.device | None:
    """Returns the tensor's device, or None if it is on the CPU."""
    return None if tensor.is_cpu else tensor.device


def current_stream(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device)


def new_stream(device: torch.device) -> torch.Stream:
    """Returns a side stream for copies.

    Copy engines ignore its high priority, but the small kernels between the copies would otherwise wait
    for the training's long ones.
    """
    return torch.Stream(device, priority=_HIGH_PRIORITY)


def bind_thread(device: torch.device) -> None:
    """Sets up one of our own threads for a device. This must come before its first call to the device."""
    torch.accelerator.set_device_index(device.index)
    if device.type == "cuda" and (exchange_mode := _capture_mode_function()):
        exchange_mode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))


@cache
def _capture_mode_function() -> Any:
    """Returns the driver's function that sets a thread's capture mode, for which torch has no binding."""
    try:
        if torch.version.hip:  # looked up through torch's library, to get the HIP runtime that torch loaded
            library = Path(torch.__file__).with_name("lib") / "libc10_hip.so"
            return ctypes.CDLL(str(library)).hipThreadExchangeStreamCaptureMode
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError) as error:
        log.warning("Call wait() before you capture a CUDA graph, or a save may break the capture: %s", error)
        return None


def is_capturing() -> bool:
    """Returns whether the calling thread's stream is being captured into a graph. It starts no device."""
    if torch.cuda.is_initialized():
        return torch.cuda.is_current_stream_capturing()
    xpu_is_capturing = getattr(torch.xpu, "is_current_stream_capturing", None)  # older ones have no graphs
    return bool(xpu_is_capturing and torch.xpu.is_initialized() and xpu_is_capturing())


@contextmanager
def using(stream: torch.Stream) -> Iterator[None]:
    """Makes the stream and its device the calling thread's current ones.

    `with stream` will not do: it keeps its state in the stream, which threads share, and it opens a context
    on the earlier device as it exits.
    """
    with torch.accelerator.device_index(stream.device_index):
        before = torch.accelerator.current_stream(stream.device_index)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)


def order_after(waiting: torch.Stream, other: torch.Stream) -> None:
    """Makes later work in `waiting` wait for the work that is now in `other`. The host does not wait."""
    with torch.accelerator.device_index(waiting.device_index):  # this makes and destroys an event
        waiting.wait_stream(other)


def empty(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocates a buffer on a device."""
    return torch.empty(count, dtype=dtype, device=device)


def page_locked_bytes(nbytes: int) -> torch.Tensor:
    """Allocates a host buffer that a device can read and write by DMA."""
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class Waiter:
    """Waits for a device by polling, with a deadline.

    `synchronize` has no deadline, cannot be interrupted, and spins on a core.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._final_deadline = math.inf

    def give_up_in(self, seconds: float) -> None:
        """Makes all waits end within so many seconds from now, including those that are under way."""
        self._final_deadline = min(self._final_deadline, time.monotonic() + seconds)

    def reset(self) -> None:
        """Gives later waits their whole timeout again."""
        self._final_deadline = math.inf

    def seconds_allowed(self) -> float:
        """Returns how long a wait that starts now may take."""
        return max(0.0, min(self.timeout, self._final_deadline - time.monotonic()))

    def until(self, finished: Callable[[], bool]) -> None:
        """Returns once `finished()` is true, or raises DeadlineError."""
        started = time.monotonic()
        while not finished():
            now = time.monotonic()
            if now > min(started + self.timeout, self._final_deadline):
                raise DeadlineError(
                    f"After {now - started:.3g} s, the device has not finished the copy. The copy follows "
                    "the work that was queued before it, so a kernel or a collective may be hung."
                )
            time.sleep(min((now - started) / 50, _LONGEST_POLL))  # oversleeps by 2% at most


def as_copyable(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Returns the tensors, which share a dtype, in a dtype that the fused copy kernel keeps bit for bit.

    That kernel lacks some dtypes, such as complex32, and alters the NaNs of halves. Those go as integers.
    """
    if tensors[0].dtype in _COPIED_EXACTLY:
        return tensors
    integer = _INTEGERS[tensors[0].dtype.itemsize]
    return [tensor.resolve_conj().resolve_neg().view(integer) for tensor in tensors]


def copy_all(destinations: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
    """Copies each tensor to its destination without waiting for a device.

    It is one call, so it releases the GIL once. Within a device, contiguous tensors of one dtype share a
    kernel. Any other list is copied one by one, in order.
    """
    if destinations:
        with torch.inference_mode():
            foreach_copy(tuple(destinations), tuple(tensors), non_blocking=True)
