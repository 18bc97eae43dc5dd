"""Paths as scripts give them, through the calls that name only one folder for each save.

tests/data/paths-3cc745b was written once, by that commit: `losses` and `jobs` through Accelerate's
`save_state`, and the others through `flashckpt.compat.nvrx`. It is never written again.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration

import flashckpt
from flashckpt import Checkpointer
from flashckpt import path_runs as runs
from flashckpt.compat import nvrx
from flashckpt.integrations.accelerate import Accelerator
from flashckpt_proto import catalog


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "data/paths-3cc745b", tmp_path / "stored")


@pytest.fixture(autouse=True)
def _forget_global_state():
    yield
    runs._open.clear()
    AcceleratorState._reset_state(reset_partial_state=True)


def start(value=0.0, **options):
    """Return an Accelerator and the only weight of its model."""
    accelerator = Accelerator(cpu=True, **options)
    weight = accelerator.prepare(torch.nn.Linear(1, 1, bias=False)).weight
    weight.data.fill_(value)
    return accelerator, weight


def save_with_nvrx(path, value):
    writer = nvrx.FileSystemWriterAsync(path)
    nvrx.save_state_dict_async_finalize(
        *nvrx.save_state_dict_async_plan({"w": torch.full((2,), value)}, writer)
    )


def test_a_job_resumes_from_a_folder_that_is_named_by_its_id(folder):
    def automatic(value):
        project = ProjectConfiguration(str(folder / "123456"), automatic_checkpoint_naming=True)
        return start(value, project_config=project)

    accelerator, _ = automatic(7)
    assert accelerator.load_state(missing_ok=True) is None
    assert accelerator.load_state(folder / "654321", missing_ok=True) is None
    accelerator.save_state()
    accelerator.end_training()
    accelerator, weight = automatic(0)
    assert (accelerator.load_state(missing_ok=True).folder, weight.item()) == ("checkpoint_0", 7)
    accelerator.end_training()

    accelerator, _ = start(8)
    accelerator.save_state(folder / "654321/step_5")
    accelerator.end_training()
    accelerator, weight = start()
    assert (accelerator.load_state(folder / "654321", missing_ok=True).step, weight.item()) == (5, 8)
    accelerator.end_training()
    assert sorted(os.listdir(folder)) == ["123456", "654321"]


def test_sibling_jobs_that_save_to_last_do_not_oust_each_other(folder):
    jobs = {name: start(int(name))[0] for name in ("1001", "1002")}
    for name, accelerator in [*jobs.items()] * 2:
        accelerator.save_state(folder / name / "last")
        accelerator.wait_for_saves()
        save_with_nvrx(folder / name / "final", float(name))
    for name, accelerator in jobs.items():
        accelerator.end_training()
        assert flashckpt.load(folder / name / "last")["model"]["weight"].item() == int(name)
        assert flashckpt.load(folder / name)["w"][0] == int(name)
    assert not catalog.is_run(folder)


@pytest.mark.parametrize(("name", "most_slots"), [("step_{}_loss_0.91", 2), ("loss_0.{}", 4)])
def test_memory_is_flat_whatever_the_saves_are_called(node, folder, name, most_slots):
    accelerator, weight = start()
    for step in range(1, 7):
        weight.data.fill_(step)
        accelerator.save_state(folder / name.format(step))
        accelerator.wait_for_saves()
        assert len(node.segments()) <= most_slots
    accelerator.load_state(folder / name.format(2))
    assert weight.item() == 2
    accelerator.end_training()


def test_every_caller_reads_the_same_step_out_of_a_name(folder):
    accelerator, _ = start()
    for name in ("step500_fp16", "epoch=1-step=500-val_loss=0.25"):
        accelerator.save_state(folder / "accelerate" / name)
        save_with_nvrx(folder / "nvrx" / name, 1.0)
        torch.save({"w": torch.ones(2)}, folder / f"{name}.pt")
        assert accelerator.load_state(folder / "accelerate").step == 500
        for path in (folder / "nvrx" / name, folder / f"{name}.pt"):
            assert flashckpt.load(path, {"w": torch.zeros(2)}).step == 500
    accelerator.end_training()


def test_a_run_directly_above_a_path_wins_over_the_names(folder):
    assert catalog.split(folder / "500/model") == (str(folder), "500/model")
    Checkpointer(folder / "500").close()
    assert catalog.split(folder / "500/model") == (str(folder / "500"), "model")
    assert catalog.locate(folder / "500") == (str(folder / "500"), None)


def test_what_the_first_release_stored_stays_in_its_run(stored):
    for run, name, step, value in [
        ("sib", "1001/last", 1001, 1),
        ("dated", "20260115/model", 20260115, 2),
        ("series", "step_5/final", 5, 3),
        ("half", "step500_fp16", 16, 4),
        ("nested", "1001/step_5_ema", 1001, 5),
    ]:
        path, expected = stored / run / name, (str(stored / run), name)
        assert (catalog.split(path), catalog.locate(path)) == (expected, expected)
        restored = flashckpt.load(stored / run, state := {"w": torch.zeros(2)})
        assert (restored.step, restored.folder, state["w"][0]) == (step, name, value)
    assert catalog.split(stored / "series/step_6/final") == (str(stored / "series"), "step_6/final")
    assert catalog.split(stored / "dated/20260116/model") == (str(stored / "dated"), "20260116/model")
    assert catalog.split(stored / "sib/1002/last") == (str(stored / "sib/1002"), "last")


def test_accelerate_goes_on_in_the_folders_of_the_first_release(stored):
    for path, value, run in [
        ("losses/step_5_loss_0.91", 6, "losses/step_5_loss_0.91"),
        ("jobs/1001/last", 7, "jobs"),
    ]:
        accelerator, weight = start()
        accelerator.load_state(stored / path)
        assert weight.item() == value
        weight.data.fill_(9)
        accelerator.save_state(stored / path)
        accelerator.end_training()
        assert flashckpt.load(stored / run)["model"]["weight"].item() == 9


def test_a_fresh_start_above_other_runs_names_them(folder):
    accelerator, _ = start()
    accelerator.save_state(folder / "epoch_0/step_10")
    accelerator.end_training()
    accelerator, _ = start()
    with pytest.warns(flashckpt.CheckpointWarning, match="other runs in it: epoch_0"):
        assert accelerator.load_state(folder, missing_ok=True) is None
    accelerator.end_training()
