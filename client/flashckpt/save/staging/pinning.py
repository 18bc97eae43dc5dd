"""Registers a slot with CUDA, so that copies reach it by DMA, and says where it should lie.

The one vendor-specific part.
"""

import os
import threading
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch

from flashckpt_proto.errors import CheckpointWarning

_PORTABLE = 1
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def pin(address: int, nbytes: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    codes: list[int] = []

    def register() -> None:
        torch.cuda.set_device(device)  # or this thread would make a context on device 0
        codes.append(int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE)))

    # A failure stays pending on its thread and would break that thread's next CUDA call.
    thread = threading.Thread(target=register, name="flashckpt-pin")
    try:
        thread.start()
    except RuntimeError:  # Python is exiting
        return False
    thread.join()
    if codes != [0]:
        reason = f"CUDA error {codes[0]}" if codes else "CUDA raised"
        message = f"A slot could not be pinned ({reason}), so saves will be about three times slower."
        warnings.warn(message, CheckpointWarning, 2)
    return codes == [0]


def unpin(address: int, device: torch.device) -> None:
    """On the calling thread: this also runs in exit handlers, where Python 3.12 starts no other."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


def near_cpus(device: torch.device | None) -> list[int]:
    """The CPUs of the NUMA node that the slots belong on: the device's, or else those of this thread."""
    return (_cpus_of(device) if device and device.type == "cuda" else []) or sorted(os.sched_getaffinity(0))


@cache
def _cpus_of(device: torch.device) -> list[int]:
    found: Any = torch.cuda.get_device_properties(device)
    address = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
    try:
        text = (_PCI_DEVICES / address / "local_cpulist").read_text()
    except OSError:  # a sandbox that hides the bus
        return []
    ranges = [part.split("-") for part in text.strip().split(",") if part]
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
