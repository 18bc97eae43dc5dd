"""A spare interpreter: imports torch, waits for the launcher's order, then runs the training script.

    python -u spare.py CHANNEL PRELOAD,PRELOAD [-m] SCRIPT [ARGUMENT ...]

The order is the worker's stdout and stderr, then the changes to its environment as JSON. From there on
the script should find all as `python -u [-m] SCRIPT ...` would have left it.
"""

import builtins
import importlib
import importlib.machinery
import json
import os
import pkgutil
import runpy
import select
import socket
import sys
import tempfile
import time
import types
from typing import IO

# The first optimizer imports dynamo, which takes as long as torch itself.
_IMPORTS = ("torch", "torch._dynamo", "flashckpt.checkpointer")
_HEAD_START = 1.0  # seconds for the workers that were started together with this spare


class _Pacer:
    """An import hook that finds nothing, and rests between imports while others want the core.

    This is the spare's low priority. `nice` will not do: without privileges there is no way back from
    it, and the spare would train at that priority for the rest of the job.
    """

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._wall, self._cpu = time.monotonic(), time.thread_time()

    def find_spec(self, *_: object) -> None:
        worked = time.thread_time() - self._cpu
        if worked > 0.02:
            waited = time.monotonic() - self._wall - worked
            _is_activated(self._channel, within=2 * max(0.0, min(worked, waited)))
            self._wall, self._cpu = time.monotonic(), time.thread_time()


def _is_activated(channel: socket.socket, within: float = 0) -> bool:
    """Returns whether the launcher's order has come, or comes within so many seconds."""
    return bool(select.select([channel], [], [], within)[0])


def _import_ahead(names: list[str], channel: socket.socket) -> list[str]:
    """Imports `names` until the spare is activated, and returns what went wrong."""
    problems = []
    pacer = _Pacer(channel)
    sys.meta_path.insert(0, pacer)
    for name in names:
        if _is_activated(channel):
            break
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            problems.append(f"a spare could not import {name}: {error!r}")
    sys.meta_path.remove(pacer)
    return problems


def _holds_accelerator() -> bool:
    devices = (sys.modules.get(f"torch.{kind}") for kind in ("cuda", "xpu"))
    return any(device and device.is_initialized() for device in devices)


def _divert(descriptor: int) -> IO[bytes]:
    """Holds back what imports print, because it belongs in the log of the worker to come."""
    held = tempfile.TemporaryFile()  # noqa: SIM115
    os.dup2(held.fileno(), descriptor)
    return held


def _stand_by(channel: socket.socket, preload: list[str]) -> None:
    """Imports ahead, waits for the order, and then takes on the worker's outputs and environment."""
    with open(os.dup(2), "w") as console:
        held = [_divert(1), _divert(2)]
        _is_activated(channel, within=_HEAD_START)
        for problem in _import_ahead([*_IMPORTS, *preload], channel):
            print(f"flashckpt: {problem}", file=console, flush=True)
        if _holds_accelerator() and not _is_activated(channel):
            problem = "a module in --preload opens the accelerator, so this rank will restart cold"
            print(f"flashckpt: {problem}", file=console, flush=True)
            os._exit(1)
    _, outputs, _, _ = socket.recv_fds(channel, 1, 2)
    if not outputs:  # the launcher is gone
        os._exit(0)
    for descriptor, output, printed in zip((1, 2), outputs, held):
        os.dup2(output, descriptor)
        with printed, open(output, "wb") as log:
            printed.seek(0)
            log.write(printed.read())
    with channel.makefile("rb") as order:
        for name, value in json.load(order).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _is_archive(script: str) -> bool:
    """Returns whether `script` is a folder or a zip file, which Python runs by its `__main__.py`."""
    return pkgutil.get_importer(script) is not None


def _set_arguments(command: list[str]) -> None:
    """Sets `sys.argv` and `sys.path` before the imports, which may read them."""
    as_module = command[0] == "-m"
    sys.orig_argv[-len(sys.argv) :] = command
    sys.argv[:] = ["-m", *command[2:]] if as_module else command
    safe_path = getattr(sys.flags, "safe_path", False)
    if not safe_path:
        del sys.path[0]  # this file's folder
    if not as_module and _is_archive(command[0]):
        sys.path.insert(0, os.path.join(os.getcwd(), command[0]))
    elif not safe_path:
        sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(command[0])))


def _run(command: list[str]) -> None:
    """Runs the script or module as `__main__`, as the interpreter itself would."""
    # runpy's public functions would take `__main__` away again before threads and exit handlers end.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    try:
        if command[0] == "-m":
            run_as_main(command[1])
        elif _is_archive(command[0]):
            run_as_main("__main__", alter_argv=False)
        else:
            path = os.path.join(os.getcwd(), command[0])
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            with open(path, "rb") as file:
                code = pkgutil.read_code(file) or compile(loader.get_data(path), path, "exec")
            exec(code, vars(main))
    except Exception as error:
        trace = error.__traceback__ and error.__traceback__.tb_next  # without this function's frame
        # Exit handlers, the Checkpointer's among them, tell a crash by these.
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(trace), trace
        sys.excepthook(type(error), error, trace)
        sys.exit(1)


def _main() -> None:
    descriptor, preload, *command = sys.argv[1:]
    _set_arguments(command)
    with socket.socket(fileno=int(descriptor)) as channel:
        channel.set_inheritable(False)
        _stand_by(channel, preload.split(",") if preload else [])
    _run(command)


if __name__ == "__main__":
    _main()
