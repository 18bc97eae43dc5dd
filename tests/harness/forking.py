"""Starts agents, launchers and their workers as forks of a server that has done their imports.

The suite starts about a thousand such processes, and most of their CPU time would go to imports. After
`install()`, `subprocess.Popen` hands the commands that `_server_for` knows to a server (`fork_server.py`),
and starts all others as usual. A fork is a real process, with its own pid, environment, streams and exit
code. But it is no child of the caller, and it inherits neither resource limits nor namespaces.

Nothing is forked in a test that is marked `long` or `gpu` or uses the fixture `cold_starts`, nor under
`pytest --cold-starts`.
"""

import inspect
import os
import pickle
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

import flashckpt_proto

FOLDER_VARIABLE = "TEST_FORK_SERVERS"  # names the folder of the servers' sockets
NUMBER = struct.Struct("i")  # a server answers with a pid, and later with an exit code

_IMPORTS = {
    "agent": ["flashckpt_agent.daemon", "flashckpt_agent.peers.replication_service", "argparse", "pkgutil"],
    "torch": ["torch._dynamo", "flashckpt.checkpointer", "flashckpt.launcher.job"],
}
_StockPopen = subprocess.Popen


@dataclass
class Request:
    command: list
    env: dict
    cwd: str
    new_session: bool
    ignores_hangup: bool


@contextmanager
def servers():
    """Runs the servers, and yields the folder of their sockets."""
    # Libraries read these as they are imported. The padding makes room for what a fork shows in /proc.
    settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GRPC_ENABLE_FORK_SUPPORT": "0"}
    path = os.pathsep.join(python_path(os.environ))
    env = {**os.environ, **settings, "PYTHONPATH": path, "PADDING": " " * 16_384}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-", dir="/tmp"))
        for name, modules in _IMPORTS.items():
            with socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX) as listener:
                program = [sys.executable, "-u", "-m", "harness.fork_server"]
                server = _StockPopen(
                    [*program, str(listener.fileno()), ",".join(modules), " " * 1024],
                    cwd=Path(__file__).parents[1],
                    env=env,
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                )
            stack.enter_context(server)
            stack.callback(server.kill)
        yield folder


def install():
    subprocess.Popen = ForkingPopen


def program_of(command):
    """Returns the words of a Python command from its script's name or its `-m` on."""
    return command[2:] if command[1:2] == ["-u"] else command[1:]


def python_path(env):
    return [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _server_for(request):
    """Returns the name of the server that can run the request, or None if it needs a new interpreter."""
    elsewhere = PathFinder.find_spec("flashckpt_proto", python_path(request.env))
    if elsewhere and not os.path.samefile(elsewhere.origin, flashckpt_proto.__file__):
        return None  # it is to run another release
    match program_of(request.command):
        case ["-m", "flashckpt_agent", *_]:
            return "agent"
        case ["-m", "flashckpt", "run" | "demo", *_] | ["-m", "flashckpt.demo.train", *_]:
            return "torch"
        case [script, *_] if script.endswith("faulty_agent.py"):
            return "agent"
        case [script, *_] if request.command[1] == "-u" and _imports_torch(Path(request.cwd, script)):
            return "torch"  # a launcher's worker
    return None


def _imports_torch(script):
    return os.path.isfile(script) and re.search(rb"^import torch\b", script.read_bytes(), re.MULTILINE)


class ForkingPopen(_StockPopen):
    """A `Popen` that asks a fork server for the process, if there is one for its command."""

    _connection = None  # to the fork's parent, which sends the exit code

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        request = _request_for(given)
        server = request and _server_for(request)
        if not server:
            super()._execute_child(*arguments)
            return
        pipes = [given[end] for end in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        childs_ends = [given["p2cread"], given["c2pwrite"], given["errwrite"]]
        streams = [inherited if end == -1 else end for inherited, end in enumerate(childs_ends)]
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(f"{os.environ[FOLDER_VARIABLE]}/{server}")
        socket.send_fds(self._connection, [b"!"], streams)
        self._connection.sendall(pickle.dumps(request))
        (self.pid,) = NUMBER.unpack(self._connection.recv(NUMBER.size))
        self._close_pipe_fds(*pipes)

    def poll(self):
        return self._exit_code(0) if self._connection else super().poll()

    def wait(self, timeout=None):
        if not self._connection:
            return super().wait(timeout)
        if self._exit_code(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _exit_code(self, timeout):
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if poller.poll(None if timeout is None else max(timeout, 0) * 1000):
            # The code stays in the socket, for any other thread that waits.
            (self.returncode,) = NUMBER.unpack(self._connection.recv(NUMBER.size, socket.MSG_PEEK))
        return self.returncode

    def __del__(self):
        if self._connection:
            self._connection.close()
        super().__del__()


def _request_for(given):
    """Returns what `Popen` was asked for, or None if that is no Python command that a fork can stand for."""
    if FOLDER_VARIABLE not in os.environ or given["preexec_fn"] or given["pass_fds"]:
        return None
    if not isinstance(given["args"], list | tuple) or given["args"][0] != sys.executable:
        return None
    env = os.environ if given["env"] is None else given["env"]
    return Request(
        command=list(map(os.fspath, given["args"])),
        env={name: os.fspath(value) for name, value in env.items()},
        cwd=os.path.abspath(given["cwd"] or "."),
        new_session=given["start_new_session"],
        ignores_hangup=signal.getsignal(signal.SIGHUP) is signal.SIG_IGN,
    )
