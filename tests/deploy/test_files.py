"""Checks each file in deploy/ with its own ecosystem's tool, and runs the commands in it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import flashckpt
from flashckpt import MEMORY, Checkpointer
from flashckpt.launcher.arguments import parse
from flashckpt_proto.sizes import parse_size
from harness import missing_tool, until
from harness.scraping import exposition, free_port
from harness.states import assert_same, stamped

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
UNIT = DEPLOY / "systemd" / "flashckpt-agent@.service"
BATCH = DEPLOY / "slurm" / "train.sbatch"
ALERTS = DEPLOY / "prometheus" / "alerts.yaml"


def check(tool, *arguments, **options):
    if not shutil.which(tool):
        missing_tool(f"{tool} is not installed")
    done = subprocess.run([tool, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def manifest(name):
    return yaml.safe_load((DEPLOY / "kubernetes" / name).read_text())


def container(name, role):
    pod = manifest(name)["spec"]["template"]["spec"]
    (found,) = (each for each in pod.get("initContainers", []) + pod["containers"] if each["name"] == role)
    volumes = {volume["name"]: volume.get("hostPath", {}).get("path") or volume for volume in pod["volumes"]}
    return {
        **found,
        "env": {entry["name"]: entry["value"] for entry in found["env"]},
        "mounts": {mount["mountPath"]: volumes[mount["name"]] for mount in found["volumeMounts"]},
        "user": pod["securityContext"]["runAsUser"],
        "grace": pod["terminationGracePeriodSeconds"],
    }


@pytest.mark.parametrize("name", sorted(path.name for path in (DEPLOY / "kubernetes").iterdir()))
def test_manifests_fit_the_kubernetes_schema(name):
    import kubernetes_validate as validator

    assert validator.validate(manifest(name), validator.utils.latest_version(), strict=True)


@pytest.mark.parametrize(
    "files", [("sidecar.yaml", "sidecar.yaml"), ("daemonset.yaml", "daemonset-job.yaml")]
)
def test_agent_and_trainer_agree(files):
    agent, trainer = container(files[0], "flashckpt-agent"), container(files[1], "trainer")
    assert (agent["user"], agent["env"]) == (trainer["user"], trainer["env"])
    shared = {path: volume for path, volume in agent["mounts"].items() if path != "/tmp"}
    assert all(trainer["mounts"][path] == volume for path, volume in shared.items())
    slots = parse_size(agent["env"]["FLASHCKPT_MEMORY_LIMIT"], "")
    assert slots < parse_size(agent["resources"]["limits"]["memory"], "")
    assert trainer["command"][:2] == ["flashckpt", "run"]
    assert parse(trainer["command"][2:] + trainer["args"]).grace_period < trainer["grace"]


@pytest.mark.parametrize("name", ["sidecar.yaml", "daemonset.yaml"])
def test_an_agent_with_a_read_only_root_has_a_temporary_folder_on_disk(name):
    agent = container(name, "flashckpt-agent")
    assert agent["securityContext"]["readOnlyRootFilesystem"]
    assert agent["mounts"]["/tmp"]["emptyDir"] == {}


def agent_command(name):
    if name == "systemd":
        (line,) = re.findall(r"^ExecStart=(.*)", UNIT.read_text(), re.M)
        (options,) = re.findall(r"AGENT_OPTIONS=(.*)", UNIT.read_text())
        return shlex.split(line.replace("$AGENT_OPTIONS", options)), ["flashckpt", "status"]
    agent = container(name, "flashckpt-agent")
    assert agent["startupProbe"]["exec"] == agent["livenessProbe"]["exec"]
    return agent["command"], agent["startupProbe"]["exec"]["command"]


@pytest.mark.parametrize("name", ["sidecar.yaml", "daemonset.yaml", "systemd"])
def test_the_agents_command_serves_every_alerted_metric_and_rescues_on_sigterm(node, folder, name):
    (command, probe), port = agent_command(name), free_port()
    arguments = [re.sub(r".*:9464", f"127.0.0.1:{port}", word) for word in command[1:]]
    agent = node.start_agent(*arguments, program=["-m", "flashckpt"])
    check(sys.executable, "-m", *probe)
    ckpt = Checkpointer(folder)
    ckpt.save_checkpoint(3, stamped(3), MEMORY).wait()
    served = set(re.findall(r"^flashckpt_\w+", exposition(port), re.M))
    assert set(re.findall(r"flashckpt_\w+", ALERTS.read_text())) <= served
    assert served <= {
        name + suffix
        for name in re.findall(r"flashckpt_\w+", (ROOT / "docs" / "operations.md").read_text())
        for suffix in ("", "_bucket", "_count", "_sum")
    }
    agent.terminate()
    assert agent.wait() == 0
    assert_same(flashckpt.load(folder), stamped(3))


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / UNIT.name.replace("@", "@root")
    unit.write_text(UNIT.read_text().replace("/opt/flashckpt/bin/flashckpt", sys.executable))
    assert unit.name not in check("systemd-analyze", "verify", unit)  # it only warns of an unknown key


def test_the_alerts_fire_when_they_should():
    assert "SUCCESS" in check("promtool", "test", "rules", ALERTS.with_name("alerts_test.yaml"))


def test_promtool_accepts_the_metrics(node, folder):
    node.start_agent("--metrics", str(port := free_port()))
    with Checkpointer(folder):
        assert check("promtool", "check", "metrics", input=exposition(port)) == ""


def test_shellcheck_accepts_the_batch_script():
    assert check("shellcheck", BATCH) == ""


_SLURM = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; echo $$ > step.pid; exec "$@"',
    "scancel": '[[ $1 == --signal=USR1 ]] && kill -USR1 "$(cat step.pid)"',
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" >> scontrol.log; fi',
    "flashckpt": f'exec {shlex.quote(sys.executable)} -m flashckpt "$@"',
}
_TRAIN = """
import pathlib, signal, torch, flashckpt
flashckpt.Checkpointer("run").save_checkpoint(5, {"w": torch.ones(3)}, flashckpt.MEMORY).wait()
pathlib.Path("saved").touch()
signal.pause()
"""


def test_before_its_time_limit_the_batch_job_writes_its_save_and_requeues(tmp_path, node):
    """Slurm's three commands are played by scripts, and all else is real."""
    for name, script in _SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train.py").write_text(_TRAIN)
    script = re.sub(r"20000 \+[^)]*", str(free_port()), BATCH.read_text().replace("/dev/shm", str(node.shm)))
    slurm = {
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NODELIST": "n1",
        "SLURM_JOB_NUM_NODES": "1",
        "NPROC_PER_NODE": "1",
    }
    env = {**os.environ, **slurm, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    node.runtime = node.shm / f"flashckpt-{os.getuid()}-job-42" / "run"  # so that the node ends this agent
    command = ["bash", "-c", script, "sbatch", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as job:
        try:
            until(lambda: (tmp_path / "saved").exists() or job.poll() is not None, 120)
            job.send_signal(signal.SIGUSR1)
            assert job.wait(120) == 1
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)
    assert (tmp_path / "scontrol.log").read_text() == "requeue 42\n"
    assert flashckpt.load(tmp_path / "run")["w"].tolist() == [1, 1, 1]
    until(lambda: not node.agents())
    assert node.segments() == []


@pytest.mark.long
def test_the_dockerfiles_steps_give_an_agent_without_torch(tmp_path, node, folder):
    """Runs them on this machine instead of in an image. They download packages."""
    text = (
        (DEPLOY / "Dockerfile")
        .read_text()
        .replace("\\\n", "")
        .replace("/opt/flashckpt", str(tmp_path / "opt"))
    )
    (source := tmp_path / "src").mkdir()
    for *names, target in map(str.split, re.findall(r"^COPY ([^-].*)", text, re.M)):
        assert all(f"!{name}\n" in (DEPLOY / "Dockerfile.dockerignore").read_text() for name in names)
        check("cp", "-r", *(ROOT / name for name in names), source / target)
    (steps,) = re.findall(r"^RUN (.*)", text, re.M)
    check(
        "sh",
        "-c",
        steps,
        cwd=source,
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.defpath}"},
    )
    assert not list((tmp_path / "opt").glob("lib/*/site-packages/torch*"))
    program = tmp_path / "opt" / "bin" / "flashckpt"
    with subprocess.Popen([program, *yaml.safe_load(re.findall(r"^CMD (.*)", text, re.M)[0])]) as agent:
        try:
            until(lambda: subprocess.run([program, "status"], capture_output=True).returncode == 0)
            with Checkpointer(folder) as ckpt:
                ckpt.save_checkpoint(1, stamped(1))
            assert node.agents() == [agent.pid] and " ok " in check(program, "verify", folder)
        finally:
            agent.kill()
