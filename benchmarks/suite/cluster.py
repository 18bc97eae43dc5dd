"""Runs `paced_job.py` on nodes that share this machine, each with its own launcher, agent and memory."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_JOB = Path(__file__).with_name("paced_job.py")


class Step(NamedTuple):
    number: int
    pid: int
    time: float
    node: int


class Cluster:
    """One job. `arguments` are the script's, after its folder."""

    def __init__(self, folder, kind, *arguments):
        self.folder, self.launchers, self._shm = Path(folder), [], []
        self._script = [str(_JOB), kind, str(folder), *map(str, arguments)]
        self.folder.mkdir(parents=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in range(len(self.launchers)):
            self.lose(node)

    def start(self, launcher, *flags):
        """Starts one more node, and returns its number."""
        node = len(self.launchers)
        self._shm.append(tempfile.mkdtemp(prefix="benchmark-", dir="/dev/shm"))
        command = [sys.executable, "-m", *launcher, "--local-addr=127.0.0.1", "--max-restarts=1000", *flags]
        with open(self.folder / f"node-{node}.log", "w") as log:
            self.launchers.append(
                subprocess.Popen([*command, *self._script], env=self._env(node), stdout=log, stderr=log)
            )
        return node

    def steps(self):
        with suppress(FileNotFoundError):
            lines = (line.split() for line in (self.folder / "steps").read_text().split("\n")[:-1])
            return [Step(int(number), int(pid), float(when), int(node)) for number, pid, when, node in lines]
        return []

    def workers(self):
        """Returns the last step of each of the two workers, by node."""
        return sorted(
            list({step.pid: step for step in self.steps()[-4:]}.values())[-2:], key=lambda step: step.node
        )

    def wait_for(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            if time.monotonic() > deadline:
                raise SystemExit(f"The job does not go on. Its logs are in {self.folder}.")
            time.sleep(0.1)
        return result

    def wait_until_warm(self, node):
        """Waits until a node is a spare, and its processes have done their imports."""
        self.wait_for(lambda: "waits as a spare" in (self.folder / f"node-{node}.log").read_text())

        def is_idle():
            before = sum(sum(process.cpu_times()[:2]) for process in self._processes(node))
            time.sleep(2)
            return sum(sum(process.cpu_times()[:2]) for process in self._processes(node)) < before + 0.2

        self.wait_for(is_idle)

    def kill_agent(self, node):
        command = [sys.executable, "-m", "flashckpt", "status", "--json"]
        os.kill(json.loads(subprocess.check_output(command, env=self._env(node)))["pid"], signal.SIGKILL)

    def lose(self, node):
        """Kills all that runs on a node, and drops its memory. Returns when that began."""
        processes, began = self._processes(node), time.monotonic()
        while processes:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.launchers[node].wait()
            processes = self._processes(node)
        shutil.rmtree(self._shm[node], ignore_errors=True)
        return began

    def _processes(self, node):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("FLASHCKPT_SHM_DIR") == self._shm[node])
        return found

    def _env(self, node):
        return {
            **os.environ,
            "BENCHMARK_NODE": str(node),
            "FLASHCKPT_RUNTIME_DIR": str(self.folder / f"runtime-{node}"),
            "FLASHCKPT_SHM_DIR": self._shm[node],
            "TMPDIR": str(self.folder),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or most of torchrun's restarts would fail
        }
