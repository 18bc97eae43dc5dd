"""The queue that runs each request's finalize functions once all ranks are done with it."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from flashckpt import path_runs as runs
from flashckpt.compat.nvrx.writer import Writing
from flashckpt.options import DEFAULT_TIMEOUT
from flashckpt.session.group import Group, initialized
from flashckpt_proto.caching import cached_property
from flashckpt_proto.errors import UsageError


class AsyncRequest(NamedTuple):
    """One asynchronous call. What `preload_fn` returns takes the place of the second of `async_fn_args`."""

    async_fn: Callable[..., object] | None
    async_fn_args: Sequence[Any]
    finalize_fns: list[Callable[[], object]]
    async_fn_kwargs: Mapping[str, Any] = {}
    preload_fn: Callable[[], Any] | None = None
    is_frozen: bool = False
    call_idx: int = 0

    def add_finalize_fn(self, fn: Callable[[], object]) -> None:
        if self.is_frozen:
            raise UsageError("This request is frozen, so it takes no more finalize functions.")
        self.finalize_fns.append(fn)

    def freeze(self) -> "AsyncRequest":
        return self._replace(is_frozen=True)

    def execute_sync(self) -> None:
        if self.async_fn:
            self.async_fn(*_preloaded(self), **self.async_fn_kwargs)
        if initialized():
            dist.barrier()
        for fn in self.finalize_fns:
            fn()


class _Call(NamedTuple):
    """A scheduled request, with the future of its function."""

    number: int
    work: "Writing | Future[object] | None"
    finalize_fns: list[Callable[[], object]]

    def ended(self, blocking: bool) -> bool:
        """Returns whether it has ended, and raises if it has failed."""
        if self.work and not (blocking or self.work.done()):
            return False
        if self.work:
            self.work.result()
        return True


class AsyncCallsQueue:
    """Runs requests. The agent writes the saves, and any other function runs on a thread.

    Such a function gets a copy of its arguments. With `persistent`, they run one after another, and without
    it side by side.
    """

    def __init__(self, persistent: bool = True) -> None:
        self.persistent = persistent
        self.call_idx = -1
        self._calls: deque[_Call] = deque()
        self._runs: set[runs.OpenRun] = set()
        self._threads: ThreadPoolExecutor | None = None

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        """Starts a request, and returns its number, which counts from 0."""
        work = self._start(async_request)
        self.call_idx += 1
        self._calls.append(_Call(self.call_idx, work, async_request.finalize_fns))
        return self.call_idx

    def maybe_finalize_async_calls(self, blocking: bool = False, no_dist: bool = False) -> list[int]:
        """Finalizes the calls that have ended on all ranks, or with `no_dist` on this one, oldest first.

        A call that has failed on one rank raises on all, and is not finalized.
        """
        finalized = []
        while self._calls:
            call = self._calls.popleft()
            if not (call.ended(blocking) if no_dist else self._ended_everywhere(call, blocking)):
                self._calls.appendleft(call)
                break
            for fn in call.finalize_fns:
                fn()
            finalized.append(call.number)
        return finalized

    def get_num_unfinalized_calls(self) -> int:
        return len(self._calls)

    def close(self, abort: bool = False) -> None:
        """Finalizes every call and frees the slots. With `abort` it does neither, and waits for nothing."""
        if not abort:
            self.maybe_finalize_async_calls(blocking=True)
            for run in self._runs:
                runs.close(run)
        self._calls.clear()
        self._runs.clear()
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._threads = None

    @cached_property
    def _group(self) -> Group:
        return Group(None, DEFAULT_TIMEOUT)

    def _ended_everywhere(self, call: _Call, blocking: bool) -> bool:
        what = f"the finalizing of call {call.number}"
        return bool(self._group.agree(what, lambda: call.ended(blocking), all))

    def _start(self, request: AsyncRequest) -> "Writing | Future[object] | None":
        if request.async_fn is None:
            return None
        arguments = _preloaded(request)
        if isinstance(request.async_fn, Writing):
            self._runs.add(request.async_fn.run)
            return request.async_fn
        self._threads = self._threads or ThreadPoolExecutor(1 if self.persistent else None, "flashckpt-call")
        return self._threads.submit(
            request.async_fn, *_copied(arguments), **_copied(dict(request.async_fn_kwargs))
        )


def _preloaded(request: AsyncRequest) -> list[Any]:
    arguments = list(request.async_fn_args)
    if request.preload_fn:
        if len(arguments) < 2:
            raise UsageError(
                "A request with a preload_fn needs two arguments: its result becomes the second."
            )
        arguments[1] = request.preload_fn()
    return arguments


def _copied(value: Any) -> Any:
    """Returns a copy of an argument, because training goes on while the function runs."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _copied(item)
        return mapping
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_copied, value))
    changes = isinstance(value, np.ndarray | set | deque | bytearray) or hasattr(value, "state_dict")
    return copy.deepcopy(value) if changes else value
