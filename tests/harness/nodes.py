"""A node is a runtime folder and a shm folder, with whatever agent runs in them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from flashckpt_proto import runtime


def until(condition, timeout=60):
    """Waits for something that has no event of its own, and gives it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {timeout} s"
        time.sleep(0.005)
    return result


def delete_folder(folder):
    """Deletes a folder in which an agent may be putting a marker, so that one pass can leave it standing."""
    until(lambda: shutil.rmtree(folder, ignore_errors=True) or not os.path.exists(folder))


def ended(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Node:
    def __init__(self, root=None):
        """Without `root`, it makes one and removes it at the end."""
        self._own_root = root is None
        self.root = Path(root or tempfile.mkdtemp(prefix="node-"))
        self.runtime = self.root / "runtime"
        self.shm = Path(tempfile.mkdtemp(prefix="test-slots-", dir="/dev/shm"))
        self.env = {"FLASHCKPT_RUNTIME_DIR": str(self.runtime), "FLASHCKPT_SHM_DIR": str(self.shm)}
        self.root.mkdir(parents=True, exist_ok=True)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def agents(self):
        """The ids of the agents that were started for this node's runtime folder."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if any("flashckpt_agent" in word or "faulty_agent" in word for word in process.cmdline()[:4]):
                    ours = process.environ().get("FLASHCKPT_RUNTIME_DIR") == str(self.runtime)
                    found += [process.pid] * (ours and not ended(process.pid))
        return found

    def start_agent(self, *arguments, env=None, program=None):
        """An agent whose disk obeys `hold_disk` and `fail_disk`, unless `program` names another."""
        (self.runtime / runtime.SOCKET).unlink(missing_ok=True)
        program = program or [str(Path(__file__).with_name("faulty_agent.py"))]
        environment = {**os.environ, **self.env, "DISK_FAULTS": str(self.root), **(env or {})}
        self._started.append(
            agent := subprocess.Popen([sys.executable, *program, *arguments], env=environment)
        )
        until(lambda: (self.runtime / runtime.SOCKET).exists() or agent.poll() is not None)
        return agent

    def kill_agent(self, sig=signal.SIGKILL):
        pids = self.agents()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, sig)
        until(lambda: all(map(ended, pids)))
        return pids

    def hold_disk(self):
        """The next data file stops half written, until `release_disk`."""
        (self.root / "held").unlink(missing_ok=True)
        (self.root / "hold").touch()

    def wait_until_disk_is_held(self):
        until((self.root / "held").exists)

    def fail_disk(self, code):
        (self.root / "fail").write_text(str(code))

    def release_disk(self):
        for name in ("hold", "fail"):
            (self.root / name).unlink(missing_ok=True)

    def segments(self):
        return sorted(self.shm.iterdir())

    def wipe(self):
        """Loses the node's agent and its memory."""
        while self.kill_agent():
            pass
        for segment in self.segments() if self.shm.exists() else ():
            segment.unlink()

    def wipe_under_trainers(self):
        """The same while trainers live, which start another agent the moment that this one ends."""
        pids = self.agents()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        for segment in self.segments():
            segment.unlink(missing_ok=True)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        until(lambda: all(map(ended, pids)))

    def close(self):
        self.wipe()
        for agent in self._started:
            agent.kill()
            agent.wait()
        shutil.rmtree(self.shm, ignore_errors=True)
        if self._own_root:
            shutil.rmtree(self.root, ignore_errors=True)

    def __getstate__(self):
        return {**self.__dict__, "_started": []}
