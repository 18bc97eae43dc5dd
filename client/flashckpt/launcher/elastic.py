"""Every private name of torchelastic that the launcher uses.

torchrun's own `run` does the set-up, so its flags, environment, log files and error reports are whatever
the installed torch makes them. We replace the agent's loop, the call that starts a process, c10d's
rendezvous, and two waits that would not notice a lost node.
"""

import argparse
import logging
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from torch.distributed import Store
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, SimpleElasticAgent, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousParameters,
    RendezvousStoreInfo,
    registry,
)
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.elastic.utils import macros
from torch.distributed.launcher import api as launcher_api

from flashckpt.launcher.rendezvous.handler import Rendezvous, Settings
from flashckpt.torch_private.checks import require, require_used_by

require(LocalElasticAgent, "_initialize_workers", "_monitor_workers", "_stop_workers", "_invoke_run")
require_used_by(SimpleElasticAgent.__init__, "_remaining_restarts")
require_used_by(launcher_api.launch_agent, "LocalElasticAgent")
require_used_by(DynamicRendezvousHandler.__init__, "_state_holder")
require_used_by(DynamicRendezvousHandler.__init__, "_store")
for _name in ("_popen", "_stdout", "_stderr"):
    require_used_by(SubprocessHandler.__init__, _name)

StartProcess = Callable[
    [Sequence[str], Mapping[str, str], IO[str] | None, IO[str] | None], subprocess.Popen[bytes]
]


class WorkerGroup:
    """The steps of torchelastic's agent, for a loop of ours to call."""

    def __init__(self, agent: LocalElasticAgent) -> None:
        self._agent = agent
        self._group = agent.get_worker_group()
        self.spec: WorkerSpec = self._group.spec

    def start(self) -> None:
        self._agent._initialize_workers(self._group)

    def poll(self) -> RunResult:
        """Returns the workers' state. If one has failed, this also stops the others."""
        result: RunResult = self._agent._monitor_workers(self._group)
        self._group.state = result.state
        return result

    def stop(self) -> None:
        self._agent._stop_workers(self._group)

    @property
    def restarts_left(self) -> int:
        return self._agent._remaining_restarts

    def commands(self) -> list[list[str]]:
        """Returns the command that each local rank will be started with."""
        return [
            [str(self.spec.entrypoint), *map(str, macros.substitute(list(self.spec.args), str(rank)))]
            for rank in range(self.spec.local_world_size)
        ]

    def spend_restart(self) -> None:
        self._agent._remaining_restarts -= 1


def run(args: argparse.Namespace, loop: Callable[[WorkerGroup], RunResult], start: StartProcess) -> None:
    """Does what torchrun does with `args`, but with our `loop`, and with `start` to make each process."""

    class Agent(LocalElasticAgent):
        def _invoke_run(self, role: str = "") -> RunResult:
            return loop(WorkerGroup(self))

    def popen(handler: Any, command: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        return start(command, env, handler._stdout, handler._stderr)

    def own_address(rank: int, store: Store, local_addr: str | None, **_: Any) -> RendezvousStoreInfo:
        """The original waits for rank 0's address, which we pass on anew with each generation."""
        return RendezvousStoreInfo(local_addr or socket.getfqdn(), 0)

    def rendezvous(parameters: RendezvousParameters) -> RendezvousHandler:
        if args.rdzv_dir:
            return Rendezvous(Settings.of(parameters), Path(args.rdzv_dir))
        stock = stock_rendezvous(parameters)
        if (
            isinstance(stock, DynamicRendezvousHandler)
            and parameters.backend == "c10d"
            and parameters.max_nodes > 1
        ):
            return Rendezvous(Settings.of(parameters), vars(stock)["_store"])
        return stock

    stock_rendezvous = registry.get_rendezvous_handler
    # Otherwise c10d opens a store for the workers in its first round, and keeps it for all generations.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # Signals are the main thread's job; torchelastic, on another thread, would warn that it cannot have them.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").addFilter(
        lambda entry: "child thread" not in str(entry.msg)
    )
    with (
        _replaced(launcher_api, "LocalElasticAgent", Agent),
        _replaced(SubprocessHandler, "_popen", popen),
        _replaced(registry, "get_rendezvous_handler", rendezvous),
        _replaced(RendezvousStoreInfo, "build", own_address),
    ):
        record(torchrun.run)(args)


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replaces an attribute of a module or a class for the block."""
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def polling(store: Store, wait: Callable[[Callable[[], bool]], None]) -> Store:
    """Returns `store` for the agent to assign ranks in, with `wait` in place of the blocking in its reads."""

    class Polling:
        def get(self, key: str) -> bytes:
            return self.multi_get([key])[0]

        def multi_get(self, keys: list[str]) -> list[bytes]:
            wait(lambda: store.check(keys))
            return store.multi_get(keys)

        def __getattr__(self, name: str) -> Any:
            return getattr(store, name)

    return cast(Store, Polling())


def join_timeout(rendezvous: RendezvousHandler) -> float:
    """Returns for how many seconds the user lets nodes wait for each other."""
    if isinstance(rendezvous, Rendezvous):
        return rendezvous.settings.join_timeout
    if isinstance(rendezvous, DynamicRendezvousHandler):
        return rendezvous.settings.timeout.join.total_seconds()
    timeout = getattr(rendezvous, "timeout", None)  # the static rendezvous has one
    return timeout.total_seconds() if timeout else 600.0


def current_round(rendezvous: RendezvousHandler) -> int:
    return rendezvous._state_holder.state.round if isinstance(rendezvous, DynamicRendezvousHandler) else 0


def all_present(rendezvous: RendezvousHandler, round_number: int, nodes: int) -> bool:
    """Returns whether that round still has all its nodes.

    torchelastic drops a node that sends no keep-alive, but tells no one: its agent waits for a collective to
    fail, which under NCCL takes ten minutes.
    """
    if isinstance(rendezvous, Rendezvous):
        return rendezvous.all_present()
    if not isinstance(rendezvous, DynamicRendezvousHandler):
        return True
    state = rendezvous._state_holder.state
    return state.round == round_number and len(state.participants) == nodes
