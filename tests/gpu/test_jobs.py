"""Whole jobs on one device, under the launcher and NCCL."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[2] / "examples"


def launch(*arguments):
    command = [sys.executable, "-m", "flashckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*command, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def steps(done):
    return re.findall(r"^step (\d+).*loss (.*)", done.stdout, re.MULTILINE)


@pytest.mark.parametrize(("example", "again"), [("fsdp_resharding", ["--fsdp", 1]), ("dcp_plugins", [])])
def test_an_example_goes_on_where_it_stopped(folder, example, again):
    script = [EXAMPLES / f"{example}.py", "--folder", folder]
    assert [step for step, _ in steps(launch(*script, "--steps", 2))] == ["1", "2"]
    assert [step for step, _ in steps(launch(*script, "--steps", 4, *again))] == ["3", "4"]


def test_a_killed_worker_resumes_in_a_spare_from_memory_with_the_same_losses(folder):
    done = launch("--standby", "--max-restarts=1", Path(__file__).with_name("killed_once.py"), folder)
    losses = steps(done)
    assert [int(step) for step, _ in losses] == [1, 2, 3, 4, 5, 4, 5, 6]
    assert losses[3:5] == losses[5:7]
    assert "resumed step 3 from memory" in done.stderr
