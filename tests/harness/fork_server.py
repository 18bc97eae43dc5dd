"""A server that has done the imports of a Python command, and forks a process for each request to run one.

    python -m harness.fork_server LISTENING_FD MODULE,MODULE PADDING

`forking.py` starts these servers and sends the requests. A server ends when its stdin closes.
"""

import ctypes
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import site
import socket
import sys
import tempfile
from pathlib import Path

from harness import forking


def serve(listener, modules):
    """Serves until stdin closes. Returns only in a new process, with the request that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the parents made below
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for pytest, which then closes stdin
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        while modules:  # at the first request, so that a server that no test needs costs nothing
            importlib.import_module(modules.pop(0))
        gc.freeze()  # a collection would walk, and so copy, all that the forks share
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                return fork_and_report_exit(connection)
    os._exit(0)


def fork_and_report_exit(connection):
    """Returns the request in the child. The parent stays to send the child's exit code to the requester."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        try:
            connection.sendall(forking.NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        finally:
            os._exit(0)
    try:
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
        with connection.makefile("rb") as reader:
            request = pickle.load(reader)
        become(request, streams)
        connection.sendall(forking.NUMBER.pack(os.getpid()))
    except (EOFError, ConnectionError):  # a test has killed the requester
        os._exit(1)
    return request


def become(request, streams):
    """Gives this process what an exec of the request would have given it."""
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    if request.new_session:
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if request.ignores_hangup else signal.SIG_DFL)
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.env)
    tempfile.tempdir = None  # it remembers the server's TMPDIR
    sys.orig_argv = request.command
    show_in_proc(request)


def show_in_proc(request):
    """Overwrites the server's command line and environment, because tests find processes by those."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    arg_start, arg_end, env_start, env_end = map(int, fields[45:49])
    variables = [f"{name}={value}" for name, value in request.env.items()]
    for words, start, end in ((request.command, arg_start, arg_end), (variables, env_start, env_end)):
        text = os.fsencode("\0".join(words))[: end - start - 1].ljust(end - start, b"\0")
        ctypes.memmove(start, text, len(text))


def run(request):
    """Runs the request's script or module as the interpreter would, after any `sitecustomize`."""
    sys.path[:1] = forking.python_path(request.env)
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    match forking.program_of(request.command):
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments]:
            sys.argv = [script, *arguments]
            sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    forking.install()
    run(serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2].split(",")))
