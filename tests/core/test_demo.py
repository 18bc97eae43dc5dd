import subprocess
import sys


def test_the_demo_resumes_from_memory_with_equal_weights_and_leaves_nothing(node, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_SHM_DIR", str(shm := node.shm / "not made yet"))
    output = subprocess.check_output([sys.executable, "-m", "flashckpt", "demo"], text=True)
    assert "kill -9" in output
    assert "from memory" in output
    assert "equal to the unbroken run's" in output
    assert not list(shm.iterdir())
    shm.rmdir()
