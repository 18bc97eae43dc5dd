import os
import shutil

import pytest
import torch

from flashckpt.cli import verify


def flip(file, position):
    with open(file, "r+b") as opened:
        byte = os.pread(opened.fileno(), 1, position)
        os.pwrite(opened.fileno(), bytes([byte[0] ^ 1]), position)


def named(answer):
    return [problem["file"] for step in answer.json["steps"] for problem in step["problems"]]


DAMAGE = {
    "flipped": lambda file: flip(file, file.stat().st_size // 2),
    "truncated": lambda file: os.truncate(file, file.stat().st_size - 1),
    "extended": lambda file: os.truncate(file, file.stat().st_size + 1),
    "deleted": lambda file: file.unlink(),
}


def test_a_sound_run_passes(cli, run):
    answer = cli("verify", run, "--json")
    assert answer.code == 0 and [(s["step"], s["state"]) for s in answer.json["steps"]] == [
        (10, "ok"),
        (20, "ok"),
    ]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_names_just_that_file(cli, run, damage):
    files = sorted((run / "step-20").iterdir())
    assert len(files) == 6
    for file in files:
        original = file.read_bytes()
        DAMAGE[damage](file)
        answer = cli("verify", run, "--newest", "--json")
        assert (answer.code, answer.json["ok"], named(answer)) == (1, False, [str(file)])
        assert str(file) in cli("verify", run / "step-20").out
        file.write_bytes(original)


def test_no_byte_of_a_data_file_is_unchecked(cli, saved):
    folder = saved(
        {"a": torch.ones(3), "empty": torch.ones(0), "b": torch.ones(5, dtype=torch.int8), "c": "text"}
    )
    (file,) = folder.glob("step-1/*.distcp")
    size = file.stat().st_size
    for position in [*range(0, size, 37), size - 1]:
        flip(file, position)
        assert cli("verify", folder, "--json").code == 1, position
        flip(file, position)


def test_it_names_the_tensor_and_goes_on_to_the_other_files(cli, run, monkeypatch):
    monkeypatch.setattr(verify, "_READ_BYTES", 1 << 20)
    files = sorted(run.glob("step-10/*.distcp"))
    for file in files:
        flip(file, file.stat().st_size // 2)
    answer = cli("verify", run, "--json")
    assert named(answer) == list(map(str, files))
    assert all(".weight" in problem["message"] for problem in answer.json["steps"][0]["problems"])
    assert cli("verify", run, "--step", 20).code == cli("verify", run, "--newest").code == 0


def test_another_saves_files_do_not_pass(cli, run):
    for kind in ("distcp", "index"):
        (source,), (target,) = (run.glob(f"step-{step}/*.rank-1.{kind}") for step in (10, 20))
        shutil.copy(source, target)
        assert named(cli("verify", run, "--json")) == [str(target)]


def test_a_save_that_is_pruned_meanwhile_is_not_damaged(cli, run, monkeypatch):
    read_index = verify.read_index

    def pruning(*arguments):
        shutil.rmtree(run / "step-10", ignore_errors=True)
        return read_index(*arguments)

    monkeypatch.setattr(verify, "read_index", pruning)
    answer = cli("verify", run, "--json")
    assert answer.code == 0 and [step["state"] for step in answer.json["steps"]] == ["gone", "ok"]


def test_nothing_to_verify_is_no_success(cli, run):
    for step in run.glob("step-*"):
        shutil.rmtree(step)
    assert cli("verify", run).code == 3
