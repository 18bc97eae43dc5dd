import shutil

import pytest
import torch

from flashckpt import MEMORY, Checkpointer
from harness import until


def states(answer):
    return [(entry["step"], entry["state"]) for entry in answer.json["steps"]]


def test_it_lists_steps_with_their_sizes_and_ranks(cli, run):
    listing = cli("ls", run, "--json").json
    assert (listing["directory"], listing["newest"]) == (str(run), 20)
    for entry, step in zip(listing["steps"], (10, 20), strict=True):
        size = sum(file.stat().st_size for file in run.glob(f"step-{step}/*.distcp"))
        assert (entry["step"], entry["world_size"], entry["bytes"]) == (step, 2, size)
    last = cli("ls", run).out.splitlines()[-1].split()
    assert last[:2] == ["20", "committed"] and last[-1] == "newest"


def test_after_a_rollback_the_newest_is_not_the_highest_step(cli, folder):
    with Checkpointer(folder) as ckpt:
        assert cli("ls", folder)[:2] == (0, f"{folder} has no save on disk yet.\n")
        ckpt.save_checkpoint(500, {"n": 500})
    with pytest.raises(KeyError), Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(110, {"n": 110}, MEMORY).wait()
        raise KeyError
    until(lambda: cli("ls", folder, "--json").json["newest"] == 110)
    assert states(cli("ls", folder, "--json")) == [(500, "committed"), (110, "rescued")]


def test_what_is_no_save_is_shown_as_such(cli, run):
    shutil.copytree(run / "step-10", run / "step-30")
    shutil.copytree(run / "step-10", run / "step-10.bak")
    (run / "step-40").mkdir()
    (run / "step-40" / "save-9-9.rank-0.distcp").write_bytes(b"half")
    (run / "step-50").mkdir()
    torch.save({}, run / "step-50" / "model.pt")
    answer = cli("ls", run, "--json")
    assert (answer.code, answer.json["newest"]) == (0, 20)
    assert states(answer)[:-2] == [(30, "foreign"), (40, "incomplete"), (50, "foreign")]
    assert states(cli("ls", run / "step-10.bak", "--json")) == [(10, "committed")]
    assert cli("verify", run).code == 0
    assert "holds step 10" in cli("inspect", run, "--step", 30).err


@pytest.mark.parametrize("damage", [lambda file: file.write_text("{}"), lambda file: file.unlink()])
def test_a_damaged_manifest_is_never_passed_over(cli, run, damage):
    (manifest,) = run.glob("step-20/*.manifest.json")
    damage(manifest)
    answer = cli("ls", run, "--json")
    assert (answer.code, states(answer)) == (1, [(10, "committed"), (20, "damaged")])
    answer = cli("inspect", run)
    assert answer.code == 1 and str(manifest) in answer.err


@pytest.mark.parametrize("typed", ["run", "./run/", "~/run", "run/step-10/..", "my runs/é [1]"])
def test_a_folder_may_be_spelled_in_any_way(cli, run, monkeypatch, typed):
    monkeypatch.chdir(run.parent)
    monkeypatch.setenv("HOME", str(run.parent))
    (run.parent / "my runs").mkdir()
    (run.parent / "my runs" / "é [1]").symlink_to(run)
    assert cli("ls", typed, "--json").json["directory"] == str(run)


def test_saves_that_named_their_folders_are_told_apart(cli, folder):
    with Checkpointer(folder) as ckpt:
        for name in ("five/actor", "five/critic"):
            ckpt.save_checkpoint(5, {name: 1}, folder=name)
    for command in ("ls", "verify"):
        rows = cli(command, folder).out.splitlines()
        assert "five/actor" in rows[1] and "five/critic" in rows[2]
    answer = cli("inspect", folder, "--step", 5)
    assert answer.code == 2 and "five/actor, five/critic" in answer.err
    assert cli("inspect", folder / "five/actor", "--json").json["keys"][0]["key"] == "five/actor"


def test_a_folder_that_pytorch_has_written_over_is_foreign(cli, run):
    (run / "step-20" / ".metadata").write_bytes(b"theirs")
    (run / "step-20" / "__0_0.distcp").write_bytes(b"theirs")
    assert states(cli("ls", run, "--json")) == [(20, "foreign"), (10, "committed")]


def test_a_checkpoint_that_the_run_did_not_name_is_listed_but_is_not_its_save(cli, run):
    shutil.copytree(run / "step-10", run / "best")
    listed = cli("ls", run, "--json").json
    assert (listed["newest"], len(listed["steps"]), listed["others"]) == (20, 2, ["best"])
    assert "not this run's saves: best." in cli("ls", run).out
    assert cli("verify", run / "best").code == 0


def test_a_wrong_path_is_explained(cli, run):
    assert "ends with white space" in cli("ls", f"{run}\r").err
    assert cli("ls", run / "typo") == (3, "", f"flashckpt: {run}/typo is empty or does not exist.\n")
    answer = cli("ls", run.parent)
    assert answer.code == 3 and "are runs: run." in answer.err
    answer = cli("ls", run / "step-10" / ".metadata")
    assert answer.code == 2 and "is a file" in answer.err
