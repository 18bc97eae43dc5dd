"""Real launchers as subprocesses, each with a node's own folders."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(__file__).with_name("scripts")
PATIENCE = 120


class Launcher:
    """One `flashckpt run`, with its own and its workers' output."""

    def __init__(self, arguments, env, cwd, wrapper=()):
        self.output = ""
        self._changed = threading.Condition()
        self._ended = False
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", "flashckpt", "run", *map(str, arguments)],
            env=env,
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                with self._changed:
                    self.output += line
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def find(self, pattern):
        return re.findall(pattern, self.output, re.MULTILINE)

    def expect(self, pattern, count=1):
        """Wait for the count-th match of `pattern`, and return it."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or len(self.find(pattern)) >= count, PATIENCE)
        matches = self.find(pattern)
        assert len(matches) >= count, f"no match {count} of {pattern!r} in:\n{self.output}"
        return matches[count - 1]

    def pid_of(self, rank=r"\d+", start=1):
        return int(self.expect(rf"^started rank={rank} .*pid=(\d+)", start))

    def kill_worker(self, rank=r"\d+", start=1):
        os.kill(self.pid_of(rank, start), signal.SIGKILL)

    def wait(self):
        """The exit code, once all that could still write to the launcher's output is gone."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._ended, PATIENCE), self.output
        return self.process.wait(PATIENCE)

    def succeeds(self):
        assert self.wait() == 0, self.output

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@pytest.fixture
def launch(tmp_path, node, nodes):  # the nodes end after their launchers
    """Start a launcher in `tmp_path`. A name from scripts/ may stand for its path."""
    launchers = []

    def start(*arguments, node=None, env=None, wrapper=()):
        arguments = [SCRIPTS / a if (SCRIPTS / str(a)).is_file() else a for a in arguments]
        ours = {"TMPDIR": str(tmp_path), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        env = {**os.environ, **ours, **(node.env if node else {}), **(env or {})}
        launchers.append(Launcher(arguments, env, tmp_path, wrapper))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.process.kill()  # and its guard ends the workers
    for launcher in launchers:
        launcher.wait()
        print(launcher.output)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def rendezvous(port):
    """The flags of node `index` under either kind of rendezvous. Node 0 hosts it."""

    def flags(kind, nnodes=1, index=0, conf=""):
        if kind == "static":
            return [
                f"--nnodes={nnodes}",
                f"--node-rank={index}",
                f"--master-port={port}",
                f"--rdzv-conf={conf}",
            ]
        return [
            f"--nnodes={nnodes}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            "--local-addr=127.0.0.1",
            f"--rdzv-conf=is_host={int(index == 0)},{conf}".rstrip(","),
        ]

    return flags


@pytest.fixture
def new_node(nodes):
    return lambda: nodes(1)[0]
