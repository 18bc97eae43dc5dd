"""Starts this node's agent as a detached process when none is running."""

import fcntl
import os
import subprocess
import sys
import threading
from pathlib import Path

from flashckpt_proto import runtime
from flashckpt_proto.errors import CheckpointError


class AgentStarter:
    """Starts agents for one runtime folder, with the environment as it was when the starter was made.

    Several processes may each start an agent at once. The agents' lock file lets only one of them stay.
    """

    def __init__(self, runtime_dir: Path) -> None:
        self._runtime_dir = runtime_dir
        self._environment = {
            **os.environ,
            "FLASHCKPT_RUNTIME_DIR": str(runtime_dir),
            "FLASHCKPT_SHM_DIR": str(runtime.shm_dir()),
        }
        self._process: subprocess.Popen[bytes] | None = None
        self._log_offset = 0  # where the output of `_process` begins in the log

    def start_if_absent(self) -> None:
        """Starts an agent unless one is running or starting. Raises if the last one failed to start."""
        exit_code = self._process.poll() if self._process else 0
        if exit_code is None:
            return
        if exit_code > 0 and exit_code != runtime.EXIT_UNFINISHED:
            self._process = None
            raise CheckpointError(f"The agent did not start: {self._last_log_line()}")
        if not self._agent_holds_lock():
            self._spawn()

    def _agent_holds_lock(self) -> bool:
        os.close(runtime.open_private(self._runtime_dir))
        with open(self._runtime_dir / runtime.LOCK, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(lock, fcntl.LOCK_UN)  # now: a fork by another thread would keep it past the close
        return False

    def _spawn(self) -> None:
        with open(self._runtime_dir / runtime.LOG, "ab") as log:
            self._log_offset = log.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "flashckpt_agent", "--on-demand"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**self._environment, "PYTHONPATH": self._python_path()},
                start_new_session=True,  # it must outlive whatever ends the trainer's process group
            )
        threading.Thread(target=self._process.wait, name="flashckpt-reaper", daemon=True).start()

    def _python_path(self) -> str:
        """Returns a PYTHONPATH under which the agent finds the same packages as this process.

        The packages need not be installed: a script may have found them through `sys.path`.
        """
        package_roots = {
            str(Path(runtime.__file__).parents[1]),
            *(entry for entry in sys.path if os.path.isdir(Path(entry, "flashckpt_agent"))),
        }
        not_installed = {
            os.path.abspath(root)
            for root in package_roots
            if Path(root).name not in ("site-packages", "dist-packages")
        }
        inherited = filter(None, self._environment.get("PYTHONPATH", "").split(os.pathsep))
        return os.pathsep.join([*map(os.path.abspath, inherited), *sorted(not_installed)])

    def _last_log_line(self) -> str:
        try:
            output = (self._runtime_dir / runtime.LOG).read_bytes()[self._log_offset :]
        except OSError:
            return ""
        return output.decode(errors="replace").strip().rpartition("\n")[2]
