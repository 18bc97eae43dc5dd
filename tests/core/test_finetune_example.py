import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_gpt2.py"
STEPS = 12


def finetune(folder, node, kills):
    """The losses by rank and step, each as often as it was computed, and where the workers started from."""
    command = [sys.executable, "-m", "flashckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "--max-restarts=2", EXAMPLE, folder, f"--steps={STEPS}"]
    losses, starts, victim = {}, [], None
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as launcher:
        for line in launcher.stdout:
            print(line, end="")
            if found := re.search(r"rank 1 has pid (\d+) and starts from (None|.*source='\w+')", line):
                victim = int(found[1])
                starts.append(found[2])
            elif found := re.match(r"rank (\d) step (\d+) loss (.*)", line):
                losses.setdefault((found[1], int(found[2])), set()).add(found[3])
                if found[1] == "1" and (whom := kills.pop(int(found[2]), None)):
                    for pid in [victim, *(node.agents() if whom == "agent and worker" else ())]:
                        print(f"kill -9 {pid}")
                        os.kill(pid, signal.SIGKILL)
    assert launcher.returncode == 0
    return losses, starts


@pytest.mark.long
def test_distilgpt2_loses_nothing_to_a_killed_worker_or_agent(folder, node):
    """Downloads the model."""
    unbroken, _ = finetune(folder / "unbroken", node, {})
    broken, starts = finetune(folder / "broken", node, {4: "worker", 8: "agent and worker"})
    assert ["memory" in start for start in starts] == [False, True, True]
    assert len(unbroken) == 2 * STEPS
    assert broken == unbroken
