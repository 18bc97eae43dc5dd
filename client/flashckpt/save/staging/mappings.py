"""The trainer's view of its slots: mapped once, with their pages faulted in and, for a device, pinned."""

import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from flashckpt.save.staging import pinning
from flashckpt.state.tensors import madvise
from flashckpt_proto.errors import SlotLostError
from flashckpt_proto.rpc import agent_pb2 as pb

_MADV_POPULATE_WRITE = 23
_POPULATE_BYTES = 32 << 20


class Mapping:
    def __init__(self, file: pb.SlotFile) -> None:
        self.file = file
        try:
            with open(file.path, "r+b", buffering=0) as segment:
                self._map = mmap.mmap(segment.fileno(), file.capacity)
        except FileNotFoundError as error:
            raise SlotLostError(
                f"The agent's slot {file.path} is not there. "
                "Trainer and agent must see the same FLASHCKPT_SHM_DIR."
            ) from error
        self._map.madvise(mmap.MADV_DONTFORK)  # or each loader worker would copy its page tables
        with suppress(OSError):  # a kernel without huge pages
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.view = memoryview(self._map)
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self.pinned: torch.device | None = None
        self._populated = 0
        self._pin_tried = False
        self._lock = threading.Lock()

    def warm(self, device: torch.device | None, stop: Callable[[], bool] = lambda: False) -> None:
        """Changes no byte, so it is safe on a slot that holds a save."""
        with self._lock:
            while self._populated < self.file.capacity and not stop():
                length = min(_POPULATE_BYTES, self.file.capacity - self._populated)
                # Linux before 5.14 refuses, and the first copy takes the faults instead.
                madvise()(self.address + self._populated, length, _MADV_POPULATE_WRITE)
                self._populated += length
            if device is not None and not self._pin_tried and not stop():
                self._pin_tried = True
                self.pinned = device if pinning.pin(self.address, self.file.capacity, device) else None

    def retire(self) -> bool:
        """It will not be pinned from now on. True if it is."""
        with self._lock:
            self._pin_tried = True
            return self.pinned is not None

    def unpin(self) -> None:
        with self._lock:
            if self.pinned:
                pinning.unpin(self.address, self.pinned)
            self.pinned, self._pin_tried = None, True


class Mappings:
    def __init__(self) -> None:
        self._by_path: dict[str, Mapping] = {}
        self._stale: list[Mapping] = []
        self._lock = threading.Lock()

    def ready(self, file: pb.SlotFile, device: torch.device | None) -> Mapping:
        """For the saver, between copies: only then is it safe to unpin the slots that are gone."""
        mapping = self.get(file)
        while self._stale:
            self._stale.pop().unpin()
        mapping.warm(device)
        return mapping

    def get(self, file: pb.SlotFile) -> Mapping:
        with self._lock:
            known = self._by_path.get(file.path)
            if known is None or known.file.capacity < file.capacity:
                # A mapping keeps a removed segment's memory from the system.
                for path in [path for path in self._by_path if path == file.path or not os.path.exists(path)]:
                    if (gone := self._by_path.pop(path)).retire():
                        self._stale.append(gone)
                known = self._by_path[file.path] = Mapping(file)
            return known

    def close(self) -> None:
        with self._lock:
            for mapping in (*self._by_path.values(), *self._stale):
                mapping.unpin()
            self._by_path, self._stale = {}, []
