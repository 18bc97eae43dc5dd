"""Each framework's example, under `flashckpt run`, gives the losses of an unbroken run after a crash."""

import os
import re
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.frameworks
EXAMPLES = {
    "deepspeed": ["deepspeed_zero.py"],
    "megatron": ["megatron_gpt.py", "--tp=2"],
    "torchtitan": ["torchtitan_llama.py"],
}


@pytest.fixture(params=EXAMPLES)
def launch(request, environment_of, cold_starts):
    """Runs the example, and returns its losses by step and what it says of each resume."""
    packages, examples = environment_of(request.param)
    script, *fixed = EXAMPLES[request.param]
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))

    def run(*arguments):
        command = [sys.executable, "-m", "flashckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
        command += ["--nproc-per-node=2", "--max-restarts=1", examples / script, *fixed, *arguments]
        environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "CheckpointWarning" not in done.stderr
        return re.findall(r"step (\d+) loss (\S+)", done.stdout), re.findall("resumed (.*)", done.stdout)

    return run


def test_it_resumes_from_memory_after_a_kill_and_then_from_disk(launch, tmp_path, node):
    unbroken, _ = launch(tmp_path / "unbroken")
    assert len({loss for _, loss in unbroken}) == 8
    assert launch(tmp_path / "run", "--crash-at=7") == (unbroken, ["step 6 from memory"])
    assert not node.segments()
    for folder in (tmp_path / "run").rglob("*"):
        if re.fullmatch(r"(step-|iter_0*)[5-8]", folder.name):
            shutil.rmtree(folder)
    assert launch(tmp_path / "run") == (unbroken[4:], ["step 4 from disk"])
