"""`flashckpt demo`: trains on two ranks, kills one, and shows that nothing was lost."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from flashckpt.session.agent_client import AgentClient
from flashckpt_proto import runtime
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.sizes import show_size

STEPS, KILL_AFTER = 40, 20
EVENT = "demo: "


def main() -> int:
    """Runs the demo, and returns the exit code."""
    with _private_node() as home:
        print(f"1. An unbroken run of {STEPS} steps on two ranks, with no checkpoints.", flush=True)
        expected = list(_train(None))[-1]["weights"]
        print("2. The same run, saving to memory after every step.", flush=True)
        events, killed_at, recovery = [], None, None
        with closing(_train(home / "run")) as job:  # it must end before its folders go
            for event in job:
                events.append(event)
                if killed_at is None and event.get("step") == KILL_AFTER:
                    print(f"   kill -9 {event['victim']} (rank 1), after step {KILL_AFTER}", flush=True)
                    killed_at = time.monotonic()
                    os.kill(event["victim"], signal.SIGKILL)
                elif killed_at and recovery is None and "step" in event and event["source"]:
                    recovery = event["time"] - killed_at
    if recovery is None:
        raise CheckpointError("The demo's job ended before it could be killed and resumed.")
    saves, last = [event for event in events if "step" in event], events[-1]
    same = last["weights"] == expected
    print(f"\nState              {show_size(last['nbytes'])} of model and optimizer")
    print(f"Stall per save     {1000 * statistics.median(event['stall'] for event in saves):.1f} ms (median)")
    print(f"Resumed            step {last['resumed']}, from {saves[-1]['source']}")
    print(f"Recovery           {recovery:.2f} s from the kill to the end of the next step")
    print(f"Weights            {'equal to' if same else 'DIFFERENT from'} the unbroken run's, bit for bit")
    return 0 if same else 1


@contextmanager
def _private_node() -> Iterator[Path]:
    """Gives the demo an agent of its own, so that it leaves nothing behind and disturbs no real job."""
    runtime.shm_dir().mkdir(mode=0o700, parents=True, exist_ok=True)  # as an agent would
    with (
        tempfile.TemporaryDirectory(prefix="flashckpt-demo-") as home,
        tempfile.TemporaryDirectory(prefix="flashckpt-demo-", dir=runtime.shm_dir()) as shm,
    ):
        os.environ.update(FLASHCKPT_RUNTIME_DIR=f"{home}/runtime", FLASHCKPT_SHM_DIR=shm)
        try:
            yield Path(home)
        finally:
            with closing(AgentClient()) as agent:
                if status := agent.status():
                    os.kill(status.pid, signal.SIGKILL)


def _train(folder: Path | None) -> Generator[dict[str, Any], None, None]:
    """Runs the job under the launcher, and yields what its rank 0 reports."""
    options = ["--standby", "--max-restarts=1"] if folder else []
    command = [sys.executable, "-m", "flashckpt", "run", "--nproc-per-node=2", "--standalone", *options]
    command += ["--local-addr=127.0.0.1", "-m", "flashckpt.demo.train", *([str(folder)] if folder else [])]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **os.environ}
    output = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, errors="replace"
    ) as launcher:
        try:
            for line in launcher.stdout or ():
                output.append(line)
                if line.startswith(EVENT):
                    yield json.loads(line.removeprefix(EVENT))
        except BaseException:
            launcher.terminate()
            launcher.communicate()  # after Ctrl-C, Popen would not wait
            raise
    if launcher.returncode:
        raise CheckpointError(f"The demo's job failed:\n{''.join(output[-40:])}")
