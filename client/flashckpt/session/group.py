"""The ranks of a run, and how they agree on things.

They talk through the process group's store and never through its backend, so nothing here can pair up with
one of the training's collectives, touch a device, or outlast its deadline.
"""

import json
import secrets
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from flashckpt.options import LOCAL, Local
from flashckpt.torch_private.distributed import store_of
from flashckpt_proto.errors import CheckpointError, DeadlineError, UsageError, rebuild
from flashckpt_proto.saves import SAME_SAVES

Result = TypeVar("Result")
JOINING = "Checkpointer()"  # the call that ranks are in while they join a run
_POLL = (0.0002, 0.02)
_POLLS_PER_SECOND = 10_000  # of all waiting ranks together, which is far below what the store can answer
_INTERRUPT_POLL = 0.1
_VERDICT_GRACE = 3.0  # so that rank 0's own deadline, with its better message, comes first
_VALUE_BYTES = 1 << 20  # the store hangs up on a value of 8 MiB
_VISIBLE_WITHIN = 70.0


class _InterruptedError(CheckpointError):
    """Another rank has left the call that this one waits in."""


class Group:
    """The ranks of one run. Making one is collective."""

    def __init__(self, process_group: "dist.ProcessGroup | Local | None", timeout: float) -> None:
        self.rank = 0
        self.members = [dist.get_rank() if initialized() else 0]  # their ranks in the world
        self.timeout = timeout
        # An odd phase is one collective call, and an even one the time between two. Each counts its rounds
        # anew, so the ranks are in step again after a call that they left at different points.
        self.phase, self._round = 0, 0
        if process_group is LOCAL or (process_group is None and not initialized()):
            return
        process_group = dist.group.WORLD if process_group is None else process_group
        if not isinstance(process_group, dist.ProcessGroup):
            raise UsageError(
                f"process_group must be a group of this rank, or flashckpt.LOCAL, not {process_group!r}."
            )
        self.rank, self.members = process_group.rank(), dist.get_process_group_ranks(process_group)
        if self.size > 1:
            store = dist.PrefixStore("flashckpt", store_of(process_group))
            self.store = store
            self.store = dist.PrefixStore(self._meet(store), store)

    @property
    def size(self) -> int:
        return len(self.members)

    def in_own_phase(self, call: Callable[[], Result]) -> Result:
        """Returns `call()`, which may agree on any number of things. Collective."""
        before = self.phase
        try:
            self.phase, self._round = _next_call(before), 0
            result = call()
            self.phase, self._round = _next_call(before) + 1, 0
        except BaseException as error:
            self.leave_call(before, error)
            raise
        return result

    def leave_call(self, before: int, error: BaseException) -> None:
        """Ends the call that followed the phase `before`, even if `error` came before it could begin."""
        self.phase, self._round = _next_call(before) + 1, 0
        self.stop_waiting(error, _next_call(before))

    def stop_waiting(self, error: BaseException, phase: int) -> None:
        """Makes the other ranks raise and not wait for this one, unless they know of the error already."""
        if self.size > 1 and not isinstance(error, CheckpointError):
            with suppress(dist.DistError):
                self.store.set(f"{phase}/interrupted", f"Rank {self.rank} was interrupted by {error!a:.200}")

    def agree(
        self, what: str, work: Callable[[], Any], merge: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """Runs `work` on every rank, and returns `merge(results)` from rank 0 on all. Collective.

        If one rank fails, all raise. `what` names the user's call, and must be the same on all ranks.
        """
        if self.size == 1:
            return merge([work()])
        failure = None
        try:
            report = {"what": what, "result": work()}
        except Exception as error:
            failure, report = error, _describe(error, self.rank)
        try:
            verdict = self._exchange(what, report, merge)
        except dist.DistError as error:
            raise CheckpointError(f"Lost the other ranks in {what}: {error}") from failure or error
        except _InterruptedError as error:
            raise failure or CheckpointError(str(error)) from None
        except DeadlineError:
            if failure:  # the others may be in a collective of the user's, which this rank has left
                raise failure from None
            raise
        if "error" in verdict:
            # Every rank must raise the same kind of error, or they would not fall back together.
            if failure and (
                type(failure).__name__ == verdict["error"] or not isinstance(failure, CheckpointError)
            ):
                raise failure
            raise rebuild(verdict["error"], verdict["message"])
        return verdict["result"]

    def _exchange(
        self, what: str, report: dict[str, Any], merge: Callable[[list[Any]], Any]
    ) -> dict[str, Any]:
        """Sends this rank's report to rank 0, and returns the verdict that rank 0 has made of all."""
        self._round += 1
        store, prefix = self.store, f"{self.phase}/{self._round}"
        verdict_key, read_key = f"{prefix}/verdict", f"{prefix}/read"
        if self.rank:
            _put(store, f"{prefix}/{self.rank}", json.dumps(report))
            self._until(what, lambda: store.check([verdict_key]), lambda: "some rank", _VERDICT_GRACE)
            verdict = _decode(store, store.get(verdict_key), [])
            store.add(read_key, 1)
            return verdict
        keys = [f"{prefix}/{rank}" for rank in range(1, self.size)]
        self._until(what, lambda: store.check(keys), lambda: _absent(store, keys))
        spent = [*keys, read_key]
        reports = [report, *(_decode(store, value, spent) for value in store.multi_get(keys))]
        spent += _put(store, verdict_key, encoded := json.dumps(_verdict(what, reports, merge)))
        with suppress(_InterruptedError):
            # The store may end with this process, so the others must have their answer before it goes on.
            self._until(what, lambda: store.add(read_key, 0) == len(keys), lambda: "some rank")
            for key in spent:
                store.delete_key(key)
        return dict(json.loads(encoded))

    def _meet(self, store: dist.Store) -> str:
        """Agrees on a key prefix that no earlier Checkpointer or restart used: the store outlives both."""
        token, what = secrets.token_hex(8), JOINING
        if self.rank:
            store.set(f"hello/{self.rank}", token)
            self._until(what, lambda: store.check([f"welcome/{token}"]), lambda: "rank 0")
            prefix = store.get(f"welcome/{token}").decode()
            store.delete_key(f"welcome/{token}")
            store.set(f"{prefix}/here/{self.rank}", "")
            return prefix
        hellos = [f"hello/{rank}" for rank in range(1, self.size)]
        answers = [f"{token}/here/{rank}" for rank in range(1, self.size)]
        welcomed: set[bytes] = set()

        def all_here() -> bool:
            if store.check(hellos):
                for guest in set(store.multi_get(hellos)) - welcomed:
                    store.set(f"welcome/{guest.decode()}", token)
                    welcomed.add(guest)
            return store.check(answers)

        self._until(what, all_here, lambda: _absent(store, answers if welcomed else hellos))
        for key in answers:
            store.delete_key(key)
        return token

    def _until(
        self, what: str, ready: Callable[[], bool], absent: Callable[[], str], grace: float = 0
    ) -> None:
        interrupted, next_look = f"{self.phase}/interrupted", time.monotonic()

        def ready_unless_interrupted() -> bool:
            nonlocal next_look
            if time.monotonic() > next_look + _INTERRUPT_POLL:
                next_look = time.monotonic()
                if self.store.check([interrupted]) and not ready():
                    raise _InterruptedError(f"{self.store.get(interrupted).decode()} in {what}.")
            return ready()

        if not poll(ready_unless_interrupted, self.timeout + grace, self.size / _POLLS_PER_SECOND):
            raise DeadlineError(
                f"Rank {self.rank} waited {self.timeout:g} s in {what} for {absent()}. {SAME_SAVES}"
            )


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    """Returns those of the default process group. Without one, this process is the only rank."""
    return (dist.get_rank(), dist.get_world_size()) if initialized() else (0, 1)


def poll(ready: Callable[[], bool], timeout: float, least_pause: float = 0) -> bool:
    """Returns whether `ready()` came true in time.

    A store's own wait would block the training's use of it, and logs when it times out.
    """
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if waited > timeout:
            return False
        time.sleep(max(min(waited / 10, _POLL[1]), _POLL[0], least_pause))
    return True


def poll_storage(visible: Callable[[], bool], timeout: float) -> bool:
    """Waits for another node's new file, which NFS may hide for a minute. It ends well within `timeout`."""
    return poll(visible, min(timeout / 2, _VISIBLE_WITHIN))


def _next_call(phase: int) -> int:
    return (phase + 1) | 1


def _put(store: dist.Store, key: str, text: str) -> list[str]:
    """Stores JSON, and returns the keys that it took. A long text goes in pieces, and their list in `key`."""
    if len(text) <= _VALUE_BYTES:
        store.set(key, text)
        return [key]
    data: Any = zlib.compress(text.encode(), 1)
    pieces = {
        f"{key}/{start}": data[start : start + _VALUE_BYTES] for start in range(0, len(data), _VALUE_BYTES)
    }
    for piece_key, piece in pieces.items():
        store.set(piece_key, piece)
    store.set(key, json.dumps(list(pieces)))
    return [key, *pieces]


def _decode(store: dist.Store, value: bytes, spent: list[str]) -> dict[str, Any]:
    """Returns what `_put` stored as `value`, and adds the keys of any pieces to `spent`."""
    if isinstance(found := json.loads(value), list):
        spent += found
        found = json.loads(zlib.decompress(b"".join(map(store.get, found))))
    return dict(found)


def _absent(store: dist.Store, keys: list[str]) -> str:
    ranks = [str(rank) for rank, key in enumerate(keys, 1) if not store.check([key])]
    return f"rank {', '.join(ranks[:8])}{' and more' if len(ranks) > 8 else ''}"


def _describe(error: Exception, rank: int) -> dict[str, Any]:
    return {"error": type(error).__name__, "message": f"On rank {rank}: {str(error) or type(error).__name__}"}


def _verdict(what: str, reports: list[dict[str, Any]], merge: Callable[[list[Any]], Any]) -> dict[str, Any]:
    """Returns the merged result of the ranks' reports, or the error that all should raise."""
    if errors := [report for report in reports if "error" in report]:
        # One that no other save would mend comes first.
        return min(
            errors, key=lambda report: {"DamagedError": 1, "UnavailableError": 2}.get(report["error"], 0)
        )
    if others := {report["what"] for report in reports} - {what}:
        message = f"Rank 0 is in {what} while another is in {others.pop()}. {SAME_SAVES}"
        return {"error": UsageError.__name__, "message": message}
    try:
        return {"result": merge([report["result"] for report in reports])}
    except Exception as error:
        return _describe(error, 0)
