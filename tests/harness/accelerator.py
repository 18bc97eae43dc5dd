"""A simulated accelerator, in the place of the calls that flashckpt makes to torch and to CUDA.

It has the traits of CUDA that a CPU cannot show:

- A stream puts each copy off for as long as CUDA may, and holds a bounded number of operations.
- There are several devices. A thread starts on device 0, and using an event opens a context on its own.
- Transfers to the host share one engine, which stays with a stream for as long as that has one ready.
- Host memory is registered in ranges of a bounded size, and a transfer may not cross from one into another.
- During a graph capture, a call on another thread breaks it, unless that thread is in relaxed mode.

Tensors with dimensions count as being on a device, and 0-d ones as on the host, like Adam's `step`. What a
real device would punish is noted in `faults`, which the fixture asserts to be empty.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import torch

from flashckpt import devices

QUEUE_LIMIT = 1000
OWN_DEVICE = 1  # not 0, so that a context there shows as another rank's
_RELAXED = 2
_FUSED_DTYPES = {torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int32, torch.int64}
_FUSED_DTYPES |= {torch.uint8, torch.int16}  # it alters the NaNs of halves, and lacks complex32
_TENSORS_PER_KERNEL = 32


class Operation(NamedTuple):
    run: object
    bytes_to_host: int = 0  # 0 for a kernel, a wait or a transfer to the device
    is_wait: bool = False


class Event:
    def __init__(self, stream):
        self._stream, self._position = stream, len(stream.queue)
        stream.accelerator.note_call("record", stream.device_index)

    def __del__(self):
        self._stream.accelerator.note_call("destroy", self._stream.device_index)

    def query(self):
        return self._stream.query(self._position)


class Stream:
    def __init__(self, accelerator, index):
        self.accelerator, self.device_index, self.device = accelerator, index, torch.device("cuda", index)
        self.queue, self.done = [], 0

    def add(self, operation):
        if len(self.queue) - self.done >= QUEUE_LIMIT:
            self.accelerator.faults.append("a full stream blocked its caller with no deadline")
        self.queue.append(operation)

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        position = other.record_event()._position
        self.add(Operation(lambda: other.run_to(position), is_wait=True))

    def query(self, position=None):
        position = len(self.queue) if position is None else position
        self.accelerator.note_call("query", self.device_index, opens_context=False)
        if self.accelerator.running.is_set():
            self.run_to(position)
        return self.done >= position

    def synchronize(self):
        self.run_to(len(self.queue))

    def run_to(self, position):
        with self.accelerator.lock, torch.inference_mode():
            while self.done < position:
                operation, self.queue[self.done] = (
                    self.queue[self.done],
                    self.queue[self.done]._replace(run=None),
                )
                operation.run()
                self.done += 1

    def longest_hold_on_the_engine(self):
        """Returns the most bytes that another stream's transfer to the host could have had to wait for."""
        longest = held = 0
        for operation in self.queue:
            if not operation.is_wait:
                held = held + operation.bytes_to_host if operation.bytes_to_host else 0
            longest = max(longest, held)
        return longest


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams, self.capture_mode = 0, {}, 0


class Accelerator:
    """While `running` is clear, its streams advance only as far as the test has them."""

    def __init__(self, monkeypatch):
        self.running, self.lock = threading.Event(), threading.RLock()
        self.running.set()
        self.faults, self.side_streams = [], []
        self.calls = 0  # of the fused copy
        self.device_type = "cuda"
        self.registered, self.registration_limit = {}, 2 << 30  # the ends of the ranges, by their starts
        self.capturing_thread = None
        self._placed = {}
        self._default_streams = [Stream(self, index) for index in range(4)]
        self.training = self._default_streams[OWN_DEVICE]
        self._thread = _ThreadState()
        self._thread.device = OWN_DEVICE
        self._install(monkeypatch.setattr)

    def place(self, tensor, index):
        """Puts a tensor on another device than the rank's own."""
        self._placed[tensor.untyped_storage().data_ptr()] = index
        return tensor

    def launch(self, kernel, index=OWN_DEVICE):
        """Puts work into the training's stream."""
        self._default_streams[index].add(Operation(kernel))

    @contextmanager
    def capturing(self):
        """Captures a graph on the calling thread, in CUDA's default mode."""
        self.capturing_thread = threading.current_thread()
        try:
            yield
        finally:
            self.capturing_thread = None

    def note_call(self, name, index, *, opens_context=True):
        thread = threading.current_thread()
        if opens_context and self._thread.device not in (index, OWN_DEVICE, *self._placed.values()):
            self.faults.append(f"{name} on {thread.name} opened a context on device {self._thread.device}")
        if self.capturing_thread not in (None, thread) and self._thread.capture_mode != _RELAXED:
            self.faults.append(f"{name} on {thread.name} broke a graph capture")

    def _install(self, patch):
        cudart = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self.registered.pop)
        bus = SimpleNamespace(pci_domain_id=0xFFFF, pci_bus_id=0, pci_device_id=0)
        patch(torch.accelerator, "current_stream", self._current_stream)
        patch(torch.accelerator, "set_stream", self._set_stream)
        patch(torch.accelerator, "set_device_index", lambda index: setattr(self._thread, "device", index))
        patch(torch.accelerator, "device_index", self._on_device)
        patch(torch.cuda, "device", lambda device: self._on_device(device.index))
        patch(torch.cuda, "cudart", lambda: cudart)
        patch(torch.cuda, "get_device_properties", lambda device: bus)
        patch(devices, "accelerator_of", self._device_of)
        patch(devices, "new_stream", self._new_stream)
        patch(devices, "empty", lambda count, dtype, device: torch.empty(count, dtype=dtype))
        patch(devices, "page_locked_bytes", self._page_locked_bytes)
        patch(devices, "is_capturing", lambda: self.capturing_thread is threading.current_thread())
        patch(devices, "_capture_mode_function", lambda: self._exchange_capture_mode)
        patch(devices, "foreach_copy", self._copy)

    def _device_of(self, tensor):
        index = self._placed.get(tensor.untyped_storage().data_ptr(), OWN_DEVICE)
        return torch.device(self.device_type, index) if tensor.ndim else None

    def _new_stream(self, device):
        self.side_streams.append(Stream(self, device.index))
        return self.side_streams[-1]

    def _current_stream(self, device):
        index = device if isinstance(device, int) else device.index
        return self._thread.streams.get(index, self._default_streams[index])

    def _set_stream(self, stream):
        self._thread.streams[stream.device_index] = stream

    @contextmanager
    def _on_device(self, index):
        """Switches back without opening a context, as torch's own does."""
        before, self._thread.device = self._thread.device, index
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        try:
            yield
        finally:
            self._thread.device, self._thread.depth = before, self._thread.depth - 1

    def _exchange_capture_mode(self, pointer):
        self._thread.capture_mode, pointer._obj.value = pointer._obj.value, self._thread.capture_mode

    def _register(self, address, nbytes, _flags):
        self.note_call("register", OWN_DEVICE)
        if nbytes > self.registration_limit:
            return 1  # cudaErrorInvalidValue
        self.registered[address] = address + nbytes
        return 0

    def _page_locked_bytes(self, nbytes):
        return torch.frombuffer(bytearray(nbytes), dtype=torch.uint8)

    def _copy(self, destinations, sources, *, non_blocking):
        if not getattr(self._thread, "depth", 0):  # no device's stream is in use, so this is the host's copy
            return torch._foreach_copy_(destinations, sources)
        self.calls += 1
        stream, pairs = self._current_stream(self._thread.device), list(zip(destinations, sources))
        is_fused = not any(_is_on_host(tensor) for tensor in (*destinations, *sources))
        if is_fused and all(source.is_contiguous() for source in sources):
            if unsupported := {source.dtype for source in sources} - _FUSED_DTYPES:
                self.faults.append(f"the fused copy does not keep {unsupported}")
            for first in range(0, len(pairs), _TENSORS_PER_KERNEL):
                some = pairs[first : first + _TENSORS_PER_KERNEL]
                stream.add(Operation(lambda some=some: [to.copy_(source) for to, source in some]))
            return None
        for to, source in pairs:
            if _is_on_host(to):
                self._check_registration(to.data_ptr(), to.data_ptr() + to.nbytes)
            nbytes = to.nbytes if _is_on_host(to) else 0
            stream.add(Operation(lambda to=to, source=source: to.copy_(source), nbytes))
        return None

    def _check_registration(self, start, end):
        if any(low <= start < high < end for low, high in list(self.registered.items())):
            self.faults.append("a transfer crossed the end of a registered range")


def _is_on_host(tensor):
    """Slots and page-locked buffers are made with `frombuffer`, and so cannot be resized."""
    return not tensor.untyped_storage().resizable()
