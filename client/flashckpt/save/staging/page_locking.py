"""Registers a slot with CUDA so that copies reach it by DMA, and finds the CPUs that it should lie near."""

import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from flashckpt import devices

# A slot is registered in ranges of this size. One call for all of it fails above 2 GiB on Linux 6.11 to 6.13,
# and holds the process's mmap lock for 0.1 s per GB. A transfer must not cross from one range into the next.
REGISTRATION_BYTES = 128 << 20

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as page-locked for every device
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Registration:
    """The page-locking of one region of host memory. It covers the whole region or none of it."""

    def __init__(self, address: int, nbytes: int, device: torch.device) -> None:
        self.failure: str | None = None  # why the region could not be page-locked
        self._address, self._end, self._device = address, address + nbytes, device
        self._registered: list[int] = []  # the address of each registered range

    @property
    def active(self) -> bool:
        return bool(self._registered)

    def register(self, stop: Callable[[], bool] = lambda: False) -> None:
        """Page-locks the region, or sets `failure`. It gives up early once `stop()` is true."""
        if not _supports_registration(self._device):
            self.failure = f"torch cannot register memory with a device of type {self._device.type}"
            return
        # A failed call stays pending on its thread and would break that thread's next CUDA call.
        thread = threading.Thread(target=self._register_ranges, args=(stop,), name="flashckpt-page-lock")
        try:
            thread.start()
        except RuntimeError:
            self.failure = "Python is exiting"
            return
        thread.join()

    def release(self) -> None:
        """Undoes `register`. No transfer may be under way.

        This runs on the calling thread, because in an exit handler Python 3.12 starts no other.
        """
        while self._registered:
            _unregister(self._registered.pop(), self._device)

    def _register_ranges(self, stop: Callable[[], bool]) -> None:
        try:
            devices.bind_thread(self._device)
            for start in range(self._address, self._end, REGISTRATION_BYTES):
                if stop():
                    raise RuntimeError("the Checkpointer is closing")
                if code := _register(start, min(REGISTRATION_BYTES, self._end - start)):
                    raise RuntimeError(f"CUDA error {code}")
                self._registered.append(start)
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0]
            self.release()


def _supports_registration(device: torch.device) -> bool:
    return device.type == "cuda"


def _register(address: int, nbytes: int) -> int:
    """Registers one range, and returns CUDA's error code."""
    return int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE))


def _unregister(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


def near_cpus(device: torch.device | None) -> list[int]:
    """Returns the CPUs of the NUMA node that the slots belong on: the device's, or else this thread's."""
    if device is not None and device.type == "cuda" and (cpus := _cpus_of(device)):
        return cpus
    return sorted(os.sched_getaffinity(0))


@cache
def _cpus_of(device: torch.device) -> list[int]:
    """Returns the CPUs that Linux lists as local to the device's PCI bus, or none if that is hidden."""
    found: Any = torch.cuda.get_device_properties(device)
    address = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
    try:
        text = (_PCI_DEVICES / address / "local_cpulist").read_text()
    except OSError:
        return []
    ranges = [part.split("-") for part in text.strip().split(",") if part]
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
