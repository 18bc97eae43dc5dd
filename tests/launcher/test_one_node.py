import json
import os
import signal

import pytest

from harness.nodes import ended, until


def test_a_killed_worker_is_restarted_until_no_restart_is_left(launch):
    run = launch("--nproc-per-node=2", "--max-restarts=1", "idle.py", "--child")
    run.pid_of(rank=0), run.pid_of(rank=1)
    children = run.find(r"child=(\d+)")
    run.kill_worker(rank=1)
    run.expect(r"restart 1: rank 1 was killed by SIGKILL; resumed step 7 from disk; \d+\.\d s lost$")
    until(lambda: all(ended(int(child)) for child in children))
    run.kill_worker(rank=1, start=2)
    assert run.wait() == 1
    run.expect(r"no restart is left \(--max-restarts=1\)")
    run.expect(r"Root Cause.*\n(?:.*\n){3} *rank +: 1 ")


def test_any_program_runs_with_torchruns_environment(launch, tmp_path):
    show = 'echo "$RANK/$WORLD_SIZE $0 $FLASHCKPT_JOB"'
    run = launch(
        "--standalone", "--nproc_per_node", 2, "--tee=1", "--no-python", "sh", "-c", show, "${local_rank}"
    )
    run.succeeds()
    lines = sorted(run.find(r"^\[default\d\]:(\d/2 \d) (\w+)$"))
    assert [line[0] for line in lines] == ["0/2 0", "1/2 1"] and lines[0][1] == lines[1][1]
    assert len(run.output.splitlines()) == 2
    assert not list(tmp_path.glob("flashckpt-run-*"))


def test_a_missing_program_is_named(launch):
    run = launch("--no-python", "./no-such-program")
    assert run.wait() == 1
    assert "No such file or directory: './no-such-program'" in run.output and "Traceback" not in run.output


def test_run_path_records_the_scripts_exception(launch, tmp_path):
    (tmp_path / "train.py").write_text("import sys\nraise KeyError(sys.argv[1])")
    env = {"TORCHELASTIC_ERROR_FILE": str(tmp_path / "error.json")}
    run = launch("--run-path", "--start-method=fork", tmp_path / "train.py", "boom", env=env)
    assert run.wait() == 1
    assert json.loads((tmp_path / "error.json").read_text())["message"]["message"] == "KeyError: 'boom'"


def test_nothing_outlives_a_killed_launcher(launch, tmp_path):
    run = launch("--nproc-per-node=2", "--standby", "idle.py", "--child", "--stubborn")
    run.pid_of(start=2)
    family = [process.pid for process in run.family() if "flashckpt_agent" not in str(process.cmdline())]
    assert len(family) == 7  # two each of workers, their children and spares, and the guard
    run.process.kill()
    until(lambda: all(map(ended, family)))
    assert not list(tmp_path.glob("flashckpt-run-*"))


def test_a_hang_prints_every_stack_and_restarts(launch, tmp_path):
    run = launch("--nproc-per-node=2", "--max-restarts=1", "--hang-timeout=3", "idle.py")
    run.pid_of(start=2)
    (tmp_path / "hang-1").touch()
    run.expect(r"restart 1: rank 1 hung \(no save or heartbeat for 3 s\); resumed step 7")
    (tmp_path / "finish").touch()
    run.succeeds()
    _, rank_0, rank_1 = run.output.split("flashckpt: stack of rank ")
    assert "idle.py" in rank_0 and "stuck_in_here" not in rank_0 and "stuck_in_here" in rank_1
    assert not list(tmp_path.glob("core*"))


@pytest.mark.parametrize("number", [signal.SIGUSR1, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
def test_a_signal_reaches_the_workers_and_ends_the_job(launch, number):
    run = launch("--nproc-per-node=2", "--max-restarts=3", "idle.py")
    run.pid_of(start=2)
    run.process.send_signal(number)
    assert run.wait() == 1
    assert len(run.find(rf"rank \d got {number.name}")) == 2
    assert len(run.find("^started")) == 2 and "Traceback" not in run.output


def test_a_survivor_that_ignores_sigterm_does_not_hold_up_the_restart(launch):
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0"}
    run = launch("--nproc-per-node=2", "--max-restarts=1", "idle.py", "--stubborn", env=env)
    survivor = run.pid_of(rank=0)
    os.kill(survivor, signal.SIGSTOP)
    run.kill_worker(rank=1)
    run.expect("restart 1: rank 1 was killed")
    assert ended(survivor) and "Unable to shutdown" not in run.output
