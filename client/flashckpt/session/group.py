"""The ranks of a run, and how they agree on things.

They talk through the process group's store and never through its backend, so nothing here can pair up with
one of the training's collectives, touch a device, or outlast its deadline.
"""

import json
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from flashckpt.options import LOCAL, Local
from flashckpt.torch_private.distributed import store_of
from flashckpt_proto.errors import CheckpointError, DeadlineError, UsageError, rebuild
from flashckpt_proto.saves import SAME_SAVES

Result = TypeVar("Result")
JOINING = "Checkpointer()"  # the call that ranks are in while they join a run
_POLL = (0.0002, 0.02)
_VISIBLE_WITHIN = 70.0


class Group:
    """The ranks of one run. Making one is collective."""

    def __init__(self, process_group: "dist.ProcessGroup | Local | None", timeout: float) -> None:
        self.rank = 0
        self.members = [dist.get_rank() if initialized() else 0]  # their ranks in the world
        self.timeout = timeout
        self._round = 0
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
            self.store = dist.PrefixStore(self._meet(store), store)

    @property
    def size(self) -> int:
        return len(self.members)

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
        verdict_key = f"{self._round}/verdict"
        if self.rank:
            self.store.set(f"{self._round}/{self.rank}", json.dumps(report))
            self._until(what, lambda: self.store.check([verdict_key]), lambda: "some rank")
            verdict: dict[str, Any] = json.loads(self.store.get(verdict_key))
            self.store.add(f"{self._round}/read", 1)
            return verdict
        keys = [f"{self._round}/{rank}" for rank in range(1, self.size)]
        self._until(what, lambda: self.store.check(keys), lambda: _absent(self.store, keys))
        encoded = json.dumps(_verdict(what, [report, *map(json.loads, self.store.multi_get(keys))], merge))
        self.store.set(verdict_key, encoded)
        # The store may end with this process, so the others must have their answer before it goes on.
        self._until(what, lambda: self.store.add(f"{self._round}/read", 0) == len(keys), lambda: "some rank")
        for key in (*keys, verdict_key, f"{self._round}/read"):
            self.store.delete_key(key)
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

    def _until(self, what: str, ready: Callable[[], bool], absent: Callable[[], str]) -> None:
        if not poll(ready, self.timeout):
            raise DeadlineError(
                f"Rank {self.rank} waited {self.timeout:g} s in {what} for {absent()}. {SAME_SAVES}"
            )


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def poll(ready: Callable[[], bool], timeout: float) -> bool:
    """Returns whether `ready()` came true in time.

    A store's own wait would block the training's use of it, and logs when it times out.
    """
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if waited > timeout:
            return False
        time.sleep(min(max(waited / 10, _POLL[0]), _POLL[1]))
    return True


def poll_storage(visible: Callable[[], bool], timeout: float) -> bool:
    """Waits for another node's new file, which NFS may hide for a minute. It ends well within `timeout`."""
    return poll(visible, min(timeout / 2, _VISIBLE_WITHIN))


def _absent(store: dist.Store, keys: list[str]) -> str:
    ranks = [str(rank) for rank, key in enumerate(keys, 1) if not store.check([key])]
    return f"rank {', '.join(ranks[:8])}{' and more' if len(ranks) > 8 else ''}"


def _describe(error: Exception, rank: int) -> dict[str, Any]:
    return {"error": type(error).__name__, "message": f"On rank {rank}: {error}"}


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
