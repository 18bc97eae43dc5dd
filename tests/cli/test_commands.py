import subprocess
import sys

import pytest

from flashckpt.cli import output

_NO_TORCH = "import sys; sys.modules['torch'] = None; from flashckpt.cli import main; main()"


def without_torch(*arguments):
    command = [sys.executable, "-c", _NO_TORCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_reports_need_no_torch(run):
    assert "export" in without_torch("--help").stdout
    assert without_torch("status").returncode == 3
    for command in ("ls", "inspect", "verify"):
        done = without_torch(command, run)
        assert (done.returncode, done.stderr) == (0, "")
    assert "torch is not installed" in without_torch("doctor").stdout


def test_export_says_that_it_needs_torch(run, tmp_path):
    done = without_torch("export", run, tmp_path / "model.pt")
    assert (done.returncode, done.stderr) == (
        1,
        "flashckpt: An export needs torch, which is not installed here.\n",
    )


def test_the_agent_parses_its_own_arguments():
    done = subprocess.run(
        [sys.executable, "-m", "flashckpt", "agent", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--memory-limit" in done.stdout


@pytest.mark.parametrize("arguments", [["frobnicate"], ["ls"], ["ls", ""], ["inspect", ".", "--step", "-1"]])
def test_wrong_usage_exits_with_2(cli, arguments):
    answer = cli(*arguments)
    assert answer.code == 2 and answer.err and not answer.out


def test_a_reader_that_leaves_early_causes_no_traceback(saved):
    folder = saved({f"key-{number:0100}": number for number in range(2000)})
    command = [sys.executable, "-m", "flashckpt", "inspect", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_keys_cannot_steer_the_terminal(cli, saved, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    folder = saved({"\x1b]0;title\x07\nforged": 1, "[red]markup[/red] :smile:": 2})
    shown = cli("inspect", folder).out
    assert r"\x1b]0;title\x07\nforged" in shown and "[red]markup[/red] :smile:" in shown
    assert "\x1b]" not in shown + cli("inspect", folder, "--key", "other").err


def test_columns_line_up_under_wide_characters():
    lines = output.table(["KEY", ">SIZE"], [["重み", 1], ["w", 100]])
    assert [line.plain for line in lines] == ["KEY   SIZE", "重み     1", "w      100"]


def test_a_terminal_gets_a_progress_bar_beside_the_json(cli, run, monkeypatch):
    assert cli("verify", run, "--json").err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    answer = cli("verify", run, "--json")
    assert "Verifying" in answer.err and answer.json["ok"]
