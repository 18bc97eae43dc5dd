"""Runs a function as the ranks of a gloo job. They are forked from a server that has imported torch."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

from harness import forking

try:
    import cloudpickle as pickle
except ImportError:  # a GPU machine may lack it, so tests marked `gpu` pass no closures
    import pickle

KILLED = "killed"  # the result of a rank that SIGKILL ended
_groups = []


class RankServer:
    """A process that has imported some modules once, and from which ranks are forked.

    It starts when the first rank is asked for. With `python_path`, it looks for modules there first.
    """

    def __init__(self, *modules, python_path=()):
        self._server = forkserver.ForkServer()
        self._server.set_forkserver_preload(["pytest", *modules])
        self._python_path = list(map(str, python_path))

    def start(self, process):
        """Starts a `Process` of the "forkserver" context as a fork of this server."""
        path = os.pathsep.join([*self._python_path, *forking.python_path(os.environ)])
        with (
            mock.patch.object(forkserver, "connect_to_new_process", self._server.connect_to_new_process),
            mock.patch.object(sys, "path", [*self._python_path, *sys.path]),
            mock.patch.dict(os.environ, PYTHONPATH=path, HF_HUB_OFFLINE="1"),
        ):
            process.start()


TORCH_SERVER = RankServer(
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "flashckpt.checkpointer",
    "flashckpt.restore.load",
)
FRAMEWORKS_SERVER = RankServer(
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torchdata.stateful_dataloader",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "flashckpt.integrations.accelerate",
    "flashckpt.integrations.lightning",
    "flashckpt.integrations.transformers",
)


def die():
    """Ends the calling process with SIGKILL."""
    os.kill(os.getpid(), signal.SIGKILL)


def run_ranks(ranks, function, *arguments, **options):
    """Runs a `Job` to its end, and returns its results."""
    with Job(ranks, function, *arguments, **options) as job:
        return job.results()


class Job:
    """Calls `function(rank, *arguments)` in each rank. `ranks` is their number, or a Node for each.

    The function may be a closure. With `group=False` there is no process group.
    """

    def __init__(self, ranks, function, *arguments, group=True, server=TORCH_SERVER):
        import torch.distributed as dist

        environments = [{}] * ranks if isinstance(ranks, int) else [node.env for node in ranks]
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self.folder = Path(self._folder.name)
        port = None
        if group:
            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            self._store = dist.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        by_value = pickle.__name__ == "cloudpickle" and "test_" in function.__module__
        if by_value and function.__module__ in sys.modules:
            pickle.register_pickle_by_value(sys.modules[function.__module__])
        call = pickle.dumps((function, arguments))
        self.processes = [
            multiprocessing.get_context("forkserver").Process(
                target=_main, args=(rank, len(environments), port, {**os.environ, **env}, self.folder, call)
            )
            for rank, env in enumerate(environments)
        ]
        for process in self.processes:
            server.start(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._store = None
        for rank in range(len(self.processes)):
            if output := self.output(rank):
                print(f"--- rank {rank}\n{output}")
        self._folder.cleanup()

    def kill(self, *ranks):
        """Ends these ranks with SIGKILL, or all of them if none is named."""
        chosen = [self.processes[rank] for rank in ranks] or self.processes
        for process in chosen:
            process.kill()
        for process in chosen:
            process.join()

    def output(self, rank):
        path = self.folder / f"{rank}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def results(self, timeout=240):
        """Waits for the ranks and returns each one's result, or KILLED. Raises if one raised."""
        deadline = time.monotonic() + timeout
        while running := [process.sentinel for process in self.processes if process.is_alive()]:
            self._raise_failures()
            if not wait(running, deadline - time.monotonic()):
                for process in filter(lambda process: process.is_alive(), self.processes):
                    os.kill(process.pid, signal.SIGUSR2)  # it prints its stacks, and ends
                    process.join(5)
                raise AssertionError(f"the ranks did not end in {timeout} s")
        self._raise_failures()
        return [self._result(rank) for rank in range(len(self.processes))]

    def _raise_failures(self):
        for rank, process in enumerate(self.processes):
            assert process.exitcode in (None, 0, -signal.SIGKILL), f"rank {rank} failed:\n{self.output(rank)}"

    def _result(self, rank):
        if self.processes[rank].exitcode:
            return KILLED
        return pickle.loads((self.folder / f"{rank}.result").read_bytes())


def _give_gloo_one_worker():
    """Makes each gloo group run one worker thread instead of two, which avoids a race in torch.

    Both threads write the name of their last collective to one string, with no lock. For a long name, such as
    that of the gather in `full_tensor`, that now and then frees the string twice and aborts the process.
    """
    from torch.distributed import distributed_c10d as c10d

    gloo = c10d.ProcessGroupGloo

    class OneWorker(gloo):
        def __init__(self, store, rank, size, timeout, **_):
            options = gloo._Options()
            options._devices = [gloo.create_device(interface="lo")]
            options._timeout, options._threads = timeout, 1
            super().__init__(store, rank, size, options)

    c10d.ProcessGroupGloo = OneWorker


def _main(rank, size, port, environment, folder, call):
    """Runs in a rank: joins the process group, makes the call, and writes its result to a file."""
    import torch
    import torch.distributed as dist

    from flashckpt import CheckpointWarning

    gc.freeze()  # a collection would walk, and so copy, all that the fork shares
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR2, log, chain=True)
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    forking.install()
    torch.set_num_threads(1)
    warnings.simplefilter("error", CheckpointWarning)
    try:
        if port:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
            store = dist.TCPStore("127.0.0.1", port, is_master=False)
            _give_gloo_one_worker()
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=200)
            )
            # Gloo's destructor joins threads that may be waiting for the GIL, so it must never run.
            _groups.append(dist.group.WORLD)
            store.set(f"connected/{rank}", "")  # a rank that ended early would break the others' connecting
            store.wait([f"connected/{other}" for other in range(size)])
        function, arguments = pickle.loads(call)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *arguments)))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
