"""Maps the agent's slots into the trainer.

Each slot is mapped once, with its pages faulted in and, for an accelerator, page-locked.
"""

import errno
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import torch

from flashckpt import devices
from flashckpt.save.staging.page_locking import Registration
from flashckpt.state.tensors import madvise
from flashckpt_proto import slot_files
from flashckpt_proto.errors import NoSpaceError, SlotLostError
from flashckpt_proto.helper_threads import Task
from flashckpt_proto.rpc import agent_pb2 as pb

_MADV_POPULATE_WRITE = 23
_POPULATE_BYTES = 32 << 20
_KEPT_FOR_EVER: list["Mapping"] = []


class Mapping:
    """One slot in this process's memory, as a memoryview (`view`), a tensor (`bytes`) and an `address`.

    While it is `sparse`, its file lacks pages. Touching one of those could end in SIGBUS on a full tmpfs.
    """

    def __init__(self, file: pb.SlotFile) -> None:
        self.file = file
        try:
            self.fd = os.open(file.path, os.O_RDWR)
        except FileNotFoundError as error:
            raise SlotLostError(
                f"The agent's slot {file.path} is not there. "
                "Trainer and agent must see the same FLASHCKPT_SHM_DIR."
            ) from error
        weakref.finalize(self, os.close, self.fd).atexit = False  # an exit handler may still save
        slot_files.mark_mapped(self.fd)
        self._map = mmap.mmap(self.fd, file.capacity)
        self._map.madvise(mmap.MADV_DONTFORK)  # or each loader worker would copy its page tables
        with suppress(OSError):  # a kernel without huge pages
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.view = memoryview(self._map)
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self.registration: Registration | None = None  # set once page-locking has been tried
        self.ready_for_device = False  # `warm` has ended for one
        self.sparse = file.sparse
        self.retired = False
        self._populated = 0
        self._lock = threading.Lock()

    @property
    def populated(self) -> bool:
        """Whether all its pages have been faulted in."""
        return self._populated == self.file.capacity

    @property
    def linked(self) -> bool:
        """Whether its file still has a name."""
        return os.fstat(self.fd).st_nlink > 0

    def write(self, position: int, data: memoryview) -> None:
        """Writes to the slot through its file."""
        with self._explaining_shortage():
            while data:
                written = os.pwrite(self.fd, data, position)
                position, data = position + written, data[written:]

    def populate(self, start: int, end: int) -> bool:
        """Allocates and faults in the pages of a range. Returns False if that fails, as before Linux 5.14."""
        first_page = start - start % mmap.PAGESIZE
        return madvise()(self.address + first_page, end - first_page, _MADV_POPULATE_WRITE) == 0

    def populate_around(self, extents: Iterable[tuple[int, int]]) -> None:
        """Allocates and faults in the pages outside these ascending ranges, which `write` will fill."""
        position = 0
        with self._explaining_shortage():
            for start, end in (*extents, (self.file.capacity, self.file.capacity)):
                if start > position and not self.populate(position, start) and self.sparse:
                    os.posix_fallocate(self.fd, position, start - position)
                position = end

    def unlink(self) -> None:
        """Removes the slot's file, so that the agent gives it to nobody else."""
        with suppress(OSError):
            os.unlink(self.file.path)

    @contextmanager
    def _explaining_shortage(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                raise
            raise NoSpaceError(
                f"{os.path.dirname(self.file.path)} filled up while a slot of {self.file.capacity} bytes was "
                "being written. Enlarge it, or set FLASHCKPT_SHM_DIR to a larger tmpfs."
            ) from error

    @property
    def page_locked(self) -> bool:
        return self.registration is not None and self.registration.active

    def warm(self, device: torch.device | None, stop: Callable[[], bool] = lambda: False) -> None:
        """Faults the pages in, and page-locks them if there is a device. It returns early once `stop()`.

        It changes no byte, so it is safe on a slot that holds a save.
        """
        with self._lock:
            while self._populated < self.file.capacity and not stop():
                end = min(self._populated + _POPULATE_BYTES, self.file.capacity)
                self.populate(self._populated, end)  # if it fails, the first copy takes the faults instead
                self._populated = end
            if device is not None and self.registration is None and not self.retired and not stop():
                self.registration = Registration(self.address, self.file.capacity, device)
                self.registration.register(stop)
            self.ready_for_device = self.registration is not None

    def retire(self) -> None:
        """Keeps it from being page-locked from now on."""
        with self._lock:
            self.retired = True

    def unlock_pages(self) -> None:
        """Undoes the page-locking for good. No transfer may be under way."""
        self.retire()
        if self.registration:
            self.registration.release()


class Mappings:
    """The slots that this rank has mapped, by path."""

    def __init__(self) -> None:
        self._by_path: dict[str, Mapping] = {}
        self._to_unlock: list[Mapping] = []  # page-locked mappings of slots that are gone
        self._lock = threading.Lock()

    def all(self) -> list[Mapping]:
        return list(self._by_path.values())

    def page_lock(self, mapping: Mapping, device: torch.device) -> None:
        """Makes a slot ready for a device's transfers, unless it is.

        Call it only between copies, because it also unlocks the pages of slots that are gone.
        """

        def work() -> None:
            devices.bind_thread(device)
            while self._to_unlock:
                self._to_unlock.pop().unlock_pages()
            mapping.warm(device)

        if self._to_unlock or not mapping.ready_for_device:
            Task(work).start().result()

    def keep_for_ever(self) -> None:
        """Keeps the slots mapped until the process ends, because a hung copy may yet write to one."""
        _KEPT_FOR_EVER.extend((*self.all(), *self._to_unlock))

    def get(self, file: pb.SlotFile) -> Mapping:
        """Returns the slot's mapping, and makes one if the slot is new or has grown."""
        with self._lock:
            mapping = self._by_path.get(file.path)
            if mapping is None or mapping.file.capacity < file.capacity:
                self._drop_outdated(file.path)
                mapping = self._by_path[file.path] = Mapping(file)
            return mapping

    def close(self) -> None:
        with self._lock:
            for mapping in (*self._by_path.values(), *self._to_unlock):
                mapping.unlock_pages()
                slot_files.mark_mapped(mapping.fd, False)  # a traceback or a forked child may keep it open
            self._by_path, self._to_unlock = {}, []

    def _drop_outdated(self, remapped_path: str) -> None:
        """Drops the mapping of that path, and those of removed slots, whose memory a mapping would keep."""
        for path in list(self._by_path):
            if path == remapped_path or not os.path.exists(path):
                mapping = self._by_path.pop(path)
                mapping.retire()
                if mapping.page_locked:
                    self._to_unlock.append(mapping)
