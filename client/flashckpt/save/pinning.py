"""Registers a slot with CUDA, so that copies reach it by DMA. The one vendor-specific part.

A failure stays pending on the calling thread and would break its next CUDA call, so each call gets a thread
that ends with it.
"""

import threading
import warnings
from collections.abc import Callable

import torch

from flashckpt_proto.errors import CheckpointWarning

_PORTABLE = 1


def pin(address: int, nbytes: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return False

    def register() -> int:
        torch.cuda.set_device(device)  # or this thread would make a context on device 0
        return int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE))

    if code := _alone(register):
        message = (
            f"A slot could not be pinned (CUDA error {code}), so saves will be about three times slower."
        )
        warnings.warn(message, CheckpointWarning, 2)
    return not code


def unpin(address: int, device: torch.device) -> None:
    def unregister() -> int:
        torch.cuda.set_device(device)
        return int(torch.cuda.cudart().cudaHostUnregister(address))

    _alone(unregister)


def _alone(call: Callable[[], int]) -> int:
    codes: list[int] = []
    thread = threading.Thread(target=lambda: codes.append(call()), name="flashckpt-pin")
    thread.start()
    thread.join()
    return codes[0] if codes else -1
