import subprocess
import sys

import pytest

from flashckpt import DISK, CheckpointError, liveness
from flashckpt.launcher.report import Restart, say
from flashckpt.liveness import LivenessFile, Resume
from flashckpt.save.completion.handle import SaveHandle
from flashckpt.save.completion.outcomes import Outcomes


def test_heartbeats_and_the_first_found_save_reach_the_launcher(tmp_path, monkeypatch):
    file = LivenessFile(tmp_path / "worker")
    monkeypatch.setenv(liveness.FILE_VARIABLE, str(file.path))
    started = file.last_heartbeat()
    liveness.heartbeat()
    assert file.last_heartbeat() > started and file.resume() is None
    liveness.report_fresh_start()
    assert file.resume().step == ""
    liveness.report_resume(0, "peer")
    liveness.report_resume(5, "disk")
    assert (file.resume().step, file.resume().source) == ("0", "peer")


def test_waiting_for_the_disk_is_a_heartbeat_but_waiting_for_a_rank_is_not(tmp_path, monkeypatch):
    file = LivenessFile(tmp_path / "worker")
    monkeypatch.setenv(liveness.FILE_VARIABLE, str(file.path))
    started, outcomes = file.last_heartbeat(), Outcomes(directory="run", timeout=0.01)
    outcomes.add(handle := SaveHandle(outcomes, 1, 1, DISK))
    with pytest.raises(CheckpointError, match="lacks a rank"):
        handle.wait()
    assert file.last_heartbeat() == started
    outcomes.mark_complete(handle)
    with pytest.raises(CheckpointError, match="still being written"):
        handle.wait()
    assert file.last_heartbeat() > started


def test_a_worker_that_outlived_its_launcher_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv(liveness.FILE_VARIABLE, str(tmp_path / "gone"))
    liveness.heartbeat()
    liveness.report_resume(1, "memory")
    assert not (tmp_path / "gone").exists()


def test_a_heartbeat_needs_no_launcher_and_no_torch():
    code = "import sys, flashckpt.liveness as l; l.heartbeat(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_restart_line_gives_the_slowest_source_and_the_last_rank():
    restart = Restart(2, "why", last_progress=10.0, started=11.0, expects_restore=True)
    resumes = [Resume(12.5, "40", "memory"), Resume(12.0, "40", "peer")]
    assert restart.line(resumes) == "restart 2: why; resumed step 40 from peer; 2.5 s lost"
    assert "nothing was saved" in restart.line([Resume(12.0, "", "")])
    assert "no restore was reported; 1.0 s lost" in restart.line([None])


def test_the_launcher_prints_no_escape_codes(capsys):
    say("runs/\x1b[2Jé\n\tnext")
    assert capsys.readouterr().err == "flashckpt: runs/\\x1b[2Jé\n\tnext\n"
