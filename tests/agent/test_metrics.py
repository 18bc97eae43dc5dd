import errno
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from flashckpt import MEMORY, Checkpointer, CheckpointError
from flashckpt_agent import metrics
from flashckpt_proto.errors import UsageError
from harness import die, run_ranks, until
from harness.scraping import free_port, scrape
from harness.states import stamped


@pytest.fixture
def port(node):
    port = free_port()
    node.start_agent("--metrics", str(port), "--memory-limit", "16MiB")
    return port


def test_saves_and_restores_are_counted(port, tmp_path):
    folder, started = tmp_path / 'a "run"\\\n', time.time()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1)).wait()
        for step in (2, 3, 4):
            ckpt.save_checkpoint(step, stamped(step), MEMORY).wait()
        assert [ckpt.restore(stamped(0), step).source for step in (None, 1)] == ["memory", "disk"]
        found = scrape(port)
    elapsed = time.time() - started
    assert found["stall_seconds_count"] == found["stall_seconds_bucket", "+Inf"] == 4
    assert 0 < found["stall_seconds_sum"] < elapsed and 0 < found["persist_seconds_sum"] < elapsed
    assert found["persist_seconds_count"] == 1
    assert found["persisted_bytes_total"] == next(folder.glob("step-1/*.distcp")).stat().st_size
    assert [found["restores_total", source] for source in ("memory", "peer", "disk")] == [1, 0, 1]
    assert 0 < found["durable_age_seconds", str(folder)] < elapsed and found["trainers", str(folder)] == 1
    assert 0 < found["memory_used_bytes"] < found["memory_budget_bytes"] == 16 << 20
    assert ("trainers", str(folder)) not in scrape(port)


def test_the_durable_age_counts_from_when_the_save_was_taken(port, folder, monkeypatch):
    yesterday = time.time() - 86400
    with monkeypatch.context() as patch, Checkpointer(folder) as ckpt:
        patch.setattr(
            "flashckpt.save.saver.time", SimpleNamespace(**{**vars(time), "time": lambda: yesterday})
        )
        ckpt.save_checkpoint(1, stamped(1))
    with Checkpointer(folder) as ckpt:
        until(lambda: scrape(port)["durable_age_seconds", str(folder)] >= 86400)
        ckpt.save_checkpoint(2, stamped(2)).wait()
        assert scrape(port)["durable_age_seconds", str(folder)] < 86400


def test_each_failure_counts_once_and_outlives_its_run(node, port, folder):
    with Checkpointer(folder) as ckpt:
        with pytest.raises(CheckpointError, match="FLASHCKPT_MEMORY_LIMIT"):
            ckpt.save_checkpoint(1, stamped(1, size=5 << 20))
        node.fail_disk(errno.EIO)
        with pytest.raises(CheckpointError):
            ckpt.save_checkpoint(2, stamped(2)).wait()
        node.release_disk()
    run_ranks(1, lambda _: (Checkpointer(folder), die()), group=False)
    until(lambda: scrape(port)["failures_total", "trainer"])
    found = scrape(port)
    assert [found["failures_total", kind] for kind in ("save", "persist", "prune", "trainer")] == [1, 1, 0, 1]


def test_an_agent_opens_no_port_and_logs_nothing_unless_asked(node, folder, capfd):
    agent = node.start_agent()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1))
    assert psutil.Process(agent.pid).net_connections("inet") == []
    agent.terminate()
    assert agent.wait() == 0 and capfd.readouterr() == ("", "")


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "flashckpt_agent", "--metrics", str(listener.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "Cannot serve metrics" in done.stderr and "Traceback" not in done.stderr


def test_addresses():
    hosts = {"9464": "127.0.0.1", ":9464": "0.0.0.0", " localhost:9464": "localhost", "[::1]:9464": "::1"}
    assert {text: metrics._parse_address(text) for text in hosts} == {
        text: (hosts[text], 9464) for text in hosts
    }
    for text in ("", "0", "70000", "localhost", "::1:9464", "http://localhost:9464"):
        with pytest.raises(UsageError, match="HOST:PORT"):
            metrics._parse_address(text)
