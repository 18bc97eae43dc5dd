import errno
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from flashckpt.cli import commands
from flashckpt.cli.doctor import machine, measure
from flashckpt_proto.storage.local import LocalFolder
from harness import run_ranks


def checks(answer):
    return {check["name"]: check for check in answer.json["checks"]}


def test_it_measures_and_leaves_nothing_behind(cli, node, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_SAMPLE_BYTES", 16 << 20)
    answer = cli("doctor", tmp_path / "not" / "yet", "--json")
    found = checks(answer)
    assert (
        answer.code == 0
        and found["copy"]["figures"]["warm_rate"] > 0 < found["disk"]["figures"]["write_rate"]
    )
    assert not [*tmp_path.iterdir(), *node.segments()] and not node.runtime.exists()


def test_a_signal_takes_the_disk_sample_with_it(tmp_path):
    def doctor(_):
        write = LocalFolder.write

        def interrupted(*arguments):
            write(*arguments)
            os.kill(os.getpid(), signal.SIGTERM)

        LocalFolder.write, measure._SAMPLE_BYTES = interrupted, 1 << 20
        return commands.dispatch(["doctor", str(tmp_path)])

    assert run_ranks(1, doctor, group=False) == [128 + signal.SIGTERM]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("size", "state", "code"), [("1MiB", "ok", 0), ("40 mb", "note", 0), ("0.1G", "problem", 1)]
)
def test_a_state_must_fit_twice(cli, monkeypatch, size, state, code):
    monkeypatch.setenv("FLASHCKPT_MEMORY_LIMIT", "100MiB")
    answer = cli("doctor", "--quick", "--state-size", size, "--json")
    assert (answer.code, checks(answer)["memory"]["state"]) == (code, state)


def test_a_state_must_also_fit_in_a_running_agents_own_limit(cli, node):
    node.start_agent("--memory-limit", "1MiB")
    answer = cli("doctor", "--quick", "--state-size", "4MiB", "--json")
    assert (answer.code, checks(answer)["agent"]["state"]) == (1, "problem")
    assert cli("doctor", "--quick").code == 0


def test_a_small_cgroup_is_named_with_its_fix(cli, monkeypatch):
    monkeypatch.setattr(machine, "cgroup_room", lambda *_: [200 << 20])
    shown = cli("doctor", "--quick").out
    assert "the cgroup leaves 200.0 MiB" in shown and "Fix: Raise the container's limit" in shown


def test_dockers_default_shm_is_a_warning(monkeypatch):
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda _: (64 << 20, 0, 64 << 20))
    finding = machine.shared_memory(None)
    assert finding.state == "warning" and "--shm-size" in finding.fix


def test_one_problem_does_not_hide_the_next(cli, monkeypatch, tmp_path):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("FLASHCKPT_MEMORY_LIMIT", "1,5 GB")
    monkeypatch.setenv("FLASHCKPT_SHM_DIR", str(file))
    answer = cli("doctor", file / "run", "--quick", "--json")
    problems = {
        name: check["detail"] for name, check in checks(answer).items() if check["state"] == "problem"
    }
    assert answer.code == 1 and list(problems) == ["shm", "memory", "folder"]
    assert "is not a size" in problems["memory"] and "is a file" in problems["folder"]


def test_a_mount_that_cannot_rename_is_a_problem(cli, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    answer = cli("doctor", tmp_path / "run", "--quick", "--json")
    found = checks(answer)["folder"]
    assert (answer.code, found["state"], list(tmp_path.iterdir())) == (1, "problem", [])
    assert "cannot rename" in found["detail"] and "s3://" in found["fix"]


def test_checkpoints_in_memory_are_a_warning(cli, node):
    assert checks(cli("doctor", node.shm / "run", "--quick", "--json"))["folder"]["state"] == "warning"


@pytest.mark.parametrize(
    ("policy", "options", "state"),
    [("[never]", "rw", "note"), ("[never]", "rw,huge=within_size", "ok"), ("[deny]", "huge=always", "note")],
)
def test_huge_pages_follow_the_mount_and_the_kernel(tmp_path, monkeypatch, policy, options, state):
    (setting := tmp_path / "shmem_enabled").write_text(f"always {policy} force")
    monkeypatch.setattr(
        machine, "mount_of", lambda _: SimpleNamespace(mountpoint="/x", fstype="tmpfs", opts=options)
    )
    finding = machine.huge_pages(setting)
    assert finding.state == state and bool(finding.fix) == (state != "ok")


@pytest.mark.parametrize(
    ("config", "lingers", "state"),
    [
        ("#RemoveIPC=no", False, "warning"),
        ("RemoveIPC=yes\n# drop-in\n RemoveIPC = False", False, "ok"),
        ("RemoveIPC=yes", True, "ok"),
    ],
)
def test_remove_ipc_follows_loginds_settings(tmp_path, monkeypatch, config, lingers, state):
    if lingers:
        Path(tmp_path, machine.psutil.Process().username()).touch()
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    monkeypatch.setattr(machine.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=config))
    assert machine.remove_ipc(tmp_path, tmp_path).state == state


@pytest.mark.gpu
def test_a_slot_can_be_pinned():
    finding = measure.pinning()
    assert finding.state == "ok" and "a pinned slot" in finding.detail
