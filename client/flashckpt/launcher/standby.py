"""Spare interpreters, one for each local rank, that have done their imports before they are needed."""

import json
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flashckpt.launcher.guard import Guard, signal_group

_SPARE_SCRIPT = str(Path(__file__).with_name("spare.py"))


@dataclass(frozen=True)
class _Spare:
    """A waiting interpreter, with the command and the environment that it was started for."""

    process: subprocess.Popen[bytes]
    channel: socket.socket
    command: Sequence[str]
    env: Mapping[str, str]
    preload: Sequence[str]


class Standby:
    """Keeps one spare for each local rank."""

    def __init__(self, preload: Sequence[str], guard: Guard) -> None:
        self._preload = preload
        self._guard = guard
        self._spares: dict[int, _Spare] = {}

    def refill(self, local_rank: int, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Starts a spare as its worker was just started, so that it has the same devices and cores."""
        self._start(local_rank, command, env, self._preload)

    def warm_up(self, local_rank: int, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Starts a spare whose rank is not known yet. So it does not preload, as modules may read that."""
        if local_rank not in self._spares:
            self._start(local_rank, command, env, ())

    def _start(
        self, local_rank: int, command: Sequence[str], env: Mapping[str, str], preload: Sequence[str]
    ) -> None:
        split = command.index("-u") + 1  # torchrun's command is [numactl ...] python -u [-m] script ...
        ours, theirs = socket.socketpair()
        with theirs:
            spare = [_SPARE_SCRIPT, str(theirs.fileno()), ",".join(preload)]
            process = subprocess.Popen(
                [*command[:split], *spare, *command[split:]],
                env=env,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._guard.watch(process.pid)
        self._spares[local_rank] = _Spare(process, ours, list(command), env, preload)

    def activate(
        self,
        local_rank: int,
        command: Sequence[str],
        env: Mapping[str, str],
        stdout: IO[str] | None,
        stderr: IO[str] | None,
    ) -> subprocess.Popen[bytes] | None:
        """Makes this rank's spare a worker, even if it is still importing. `None` asks for a cold start."""
        spare = self._spares.pop(local_rank, None)
        if spare is None:
            return None
        changes = {name: env.get(name) for name in {*env, *spare.env} if env.get(name) != spare.env.get(name)}
        # The user's modules may have read these while being imported.
        stale = spare.preload and changes.keys() & {"RANK", "WORLD_SIZE"}
        if (
            not stale
            and spare.command == list(command)
            and _send_order(spare.channel, changes, stdout, stderr)
        ):
            return spare.process
        self._discard(spare)
        return None

    def close(self) -> None:
        while self._spares:
            self._discard(self._spares.popitem()[1])

    def _discard(self, spare: _Spare) -> None:
        signal_group(spare.process.pid, signal.SIGKILL)
        self._guard.forget(spare.process.pid)
        spare.channel.close()
        spare.process.wait()


def _send_order(
    channel: socket.socket, changes: Mapping[str, str | None], stdout: IO[str] | None, stderr: IO[str] | None
) -> bool:
    outputs = [stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
    try:
        with channel:
            socket.send_fds(channel, [b"!"], outputs)
            channel.sendall(json.dumps(changes).encode())
    except ConnectionError:  # the spare has died
        return False
    return True
