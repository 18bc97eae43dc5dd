"""A pretended accelerator, for the order of copies. Its streams put off every copy for as long as CUDA may.

Tensors with dimensions count as being on it, and 0-d ones as on the host, like Adam's `step`.
"""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from flashckpt import devices

_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._foreach_copy_.default)


class Event:
    def __init__(self, stream):
        self._stream, self._position = stream, len(stream.work)

    def query(self):
        if self._stream.accelerator.running.is_set():
            self.synchronize()
        return self._stream.done >= self._position

    def synchronize(self):
        self._stream.run_to(self._position)


class Stream:
    def __init__(self, accelerator):
        self.accelerator, self.work, self.done = accelerator, [], 0

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.work.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.run_to(len(self.work))

    def run_to(self, position):
        with self.accelerator.lock, _disable_current_modes(), torch.inference_mode():
            while self.done < position:
                work, self.work[self.done] = self.work[self.done], None
                self.done += 1
                work()


class _PutOff(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation not in _COPIES:
            return operation(*arguments, **options or {})
        self._stream.accelerator.calls += 1
        self._stream.work.append(lambda: operation(*arguments, **options or {}))
        return arguments[0] if operation is _COPIES[0] else None


class Accelerator:
    """While `running` is clear, its streams advance only as far as someone waits for them."""

    def __init__(self, monkeypatch):
        self.running, self.lock = threading.Event(), threading.RLock()
        self.running.set()
        self.calls = 0
        self.training = Stream(self)
        parts = {
            "accelerator_of": lambda tensor: tensor.device if tensor.ndim else None,
            "current_stream": lambda device: self.training,
            "new_stream": lambda device: Stream(self),
            "adopt": lambda stream: None,
            "using": self._using,
            "pinned_bytes": lambda nbytes: torch.empty(nbytes, dtype=torch.uint8),
        }
        for name, part in parts.items():
            monkeypatch.setattr(devices, name, part)

    def launch(self, kernel):
        """Puts work into the training's stream."""
        self.training.work.append(kernel)

    @contextmanager
    def _using(self, stream):
        with _PutOff(stream):
            yield
