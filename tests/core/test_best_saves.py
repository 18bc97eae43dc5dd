"""Saves that retention keeps for their metrics, or for their names."""

import json
import math
import subprocess
import sys

import pytest
import torch

from flashckpt import Checkpointer, CheckpointWarning, UsageError
from harness import run_ranks
from harness.states import stamped


def kept(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "_flashckpt")


@pytest.mark.parametrize(("mode", "best"), [("min", ["step-2", "step-5"]), ("max", ["step-1", "step-7"])])
def test_the_best_saves_stay_across_restarts(folder, mode, best):
    losses = {1: 9.0, 2: torch.tensor(1.0), 3: math.nan, 4: None, 5: 2, 6: 2, 7: 8.0, 8: 5.0}
    for steps in ((1, 2, 3, 4), (5, 6, 7, 8)):
        with Checkpointer(folder, keep_last=1, keep_best=2, best_metric="loss", best_mode=mode) as ckpt:
            for step in steps:
                ckpt.save_checkpoint(
                    step, stamped(step), metrics=None if step == 4 else {"loss": losses[step]}
                )
    assert kept(folder) == [*best, "step-8"]


def test_a_best_save_that_keep_every_keeps_too_takes_the_one_place(folder):
    with Checkpointer(folder, keep_last=1, keep_every=2, keep_best=1, best_metric="loss") as ckpt:
        for step, loss in enumerate([0, 5, 4, 3, 9, 9]):
            ckpt.save_checkpoint(step, stamped(step), metrics={"loss": loss}).wait()
    assert kept(folder) == ["step-0", "step-2", "step-4", "step-5"]


def test_a_second_save_of_the_best_step_keeps_its_metrics(folder):
    with Checkpointer(folder, keep_last=1, keep_best=1, best_metric="loss") as ckpt:
        for step, metrics in ((1, {"loss": 1}), (1, None), (2, {"loss": 5}), (3, {"loss": 6})):
            ckpt.save_checkpoint(step, stamped(step), metrics=metrics)
    assert kept(folder) == ["step-1", "step-3"]


def test_ls_shows_the_metrics_of_the_lowest_rank_that_gave_any(folder):
    def job(rank):
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(
                1, stamped(1), metrics={"acc": 0.25 * rank, "loss": math.nan} if rank else None
            )

    run_ranks(3, job)
    command = [sys.executable, "-m", "flashckpt", "ls", folder]
    assert "acc=0.25, loss=nan" in subprocess.check_output(command, text=True)
    assert json.loads(subprocess.check_output([*command, "--json"]))["steps"][0]["metrics"] == {
        "acc": 0.25,
        "loss": None,
    }


def test_a_name_without_a_number_is_replaced_in_place_and_never_pruned(folder):
    with Checkpointer(folder, keep_last=2) as ckpt:
        for step in range(1, 6):
            ckpt.save_checkpoint(step, stamped(step))
            if step < 3:
                ckpt.save_checkpoint(step, stamped(step), folder="best")
        ckpt.wait()
        assert ckpt.restore(stamped(0), folder="best").step == 2
    assert kept(folder) == ["best", "step-4", "step-5"]


def test_mistakes_are_named(folder):
    for options in ({"keep_best": 1}, {"best_metric": "loss"}, {"best_mode": "lowest"}):
        with pytest.raises(UsageError, match="best_"):
            Checkpointer(folder, **options)
    with Checkpointer(folder, keep_best=1, best_metric="eval_loss") as ckpt:
        for metrics in ([1.0], {"loss": "0.5"}, {"loss": torch.ones(2)}, {3: 1.0}, {"loss": None}):
            with pytest.raises(UsageError, match="metric"):
                ckpt.save_checkpoint(1, stamped(1), metrics=metrics)
        with pytest.warns(CheckpointWarning, match="eval/loss, and not best_metric='eval_loss'"):
            ckpt.save_checkpoint(1, stamped(1), metrics={"eval/loss": 1})
