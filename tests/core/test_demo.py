import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from flashckpt.session.agent_client import AgentClient
from harness import until
from harness.nodes import ended


@pytest.mark.slow
def test_the_demo_resumes_from_memory_with_equal_weights_and_leaves_nothing(node, monkeypatch, cold_starts):
    monkeypatch.setenv("FLASHCKPT_SHM_DIR", str(shm := node.shm / "not made yet"))
    output = subprocess.check_output([sys.executable, "-m", "flashckpt", "demo"], text=True)
    assert "kill -9" in output
    assert "from memory" in output
    assert "equal to the unbroken run's" in output
    assert not list(shm.iterdir())
    shm.rmdir()


@pytest.mark.long
def test_a_terminated_demo_takes_its_job_agent_and_folders_with_it(node, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path_factory.mktemp("t")))
    with subprocess.Popen([sys.executable, "-m", "flashckpt", "demo"], stdout=subprocess.DEVNULL) as demo:
        try:
            until(lambda: list(node.shm.glob("flashckpt-demo-*/*")), timeout=200)
            processes = psutil.Process(demo.pid).children(recursive=True)
            (home,) = scratch.glob("flashckpt-demo-*")
            with monkeypatch.context() as private:
                private.setenv("FLASHCKPT_RUNTIME_DIR", str(home / "runtime"))
                with closing(AgentClient()) as client:
                    agent = until(client.status).pid
        finally:
            demo.terminate()
    assert demo.returncode == 128 + signal.SIGTERM
    until(lambda: ended(agent) and all(ended(process.pid) for process in processes))
    assert not home.exists() and not list(node.shm.iterdir())
