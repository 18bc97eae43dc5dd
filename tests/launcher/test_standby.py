import json
import shutil
from pathlib import Path

import pytest

from harness.nodes import ended, until

PER_ATTEMPT = {
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_ERROR_FILE",
    "FLASHCKPT_LIVENESS_FILE",
}


@pytest.mark.parametrize(
    "command",
    [["job/introspect.py", "a b"], pytest.param(["-m", "job.introspect", "--code"], marks=pytest.mark.long)],
)
@pytest.mark.slow
def test_a_spare_runs_the_script_as_a_cold_start_does(launch, tmp_path, command):
    (tmp_path / "job").mkdir()
    shutil.copy(Path(__file__).with_name("scripts") / "introspect.py", tmp_path / "job")
    folder = tmp_path if "-m" in command else tmp_path / "job"
    (folder / "marker.py").write_text("print('imported early'); open('ready', 'w').close()")
    flags = ["--preload=no_such_module,marker", "--max-restarts=1", "--log-dir=logs", "--redirects=3"]
    run = launch(*flags, *command)
    until((tmp_path / "ready").exists)
    (tmp_path / "fail").touch()
    assert run.wait() == 1
    run.expect("a spare could not import no_such_module")
    assert "flashckpt.checkpointer" not in run.output

    def log(attempt, name):
        (path,) = tmp_path.glob(f"logs/*/attempt_{attempt}/0/{name}.log")
        return path.read_text()

    cold, warm = (json.loads(log(n, "stdout").split("seen ")[1].splitlines()[0]) for n in (0, 1))
    assert (cold.pop("warm"), warm.pop("warm")) == (False, True)
    cold_env, warm_env = cold.pop("env"), warm.pop("env")
    assert {name for name in cold_env if cold_env[name] != warm_env[name]} == PER_ATTEMPT
    assert warm == cold
    assert log(1, "stdout").startswith("imported early\n") and "imported early" not in run.output
    assert log(1, "stdout").endswith("main lasts: True\n")
    if "--code" in command:
        run.expect(r"exitcode +: 17 ")
    else:
        assert log(1, "stderr") == log(0, "stderr") != ""
        run.expect(r"exitcode +: 1 ")


def test_a_dead_spare_means_a_cold_start_and_an_unready_one_is_used(launch, tmp_path):
    run = launch("--standby", "--nproc-per-node=2", "--max-restarts=1", "idle.py")
    run.pid_of(start=2)
    dead, unready = (process for process in run.family() if "spare.py" in str(process.cmdline()))
    dead.kill()
    until(lambda: ended(dead.pid))
    run.kill_worker()
    assert unready.pid in {run.pid_of(start=3), run.pid_of(start=4)}
    (tmp_path / "finish").touch()
    run.succeeds()
