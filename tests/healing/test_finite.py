"""A run that diverges keeps its last finite save, and resumes from that."""

import glob
import json
import math
import random
import subprocess
import sys
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning, UsageError
from harness import run_ranks, until

pytestmark = pytest.mark.filterwarnings("ignore:Step .* has a NaN or an infinity")


def trained(step, dtype=torch.float32, width=6):
    """Returns a model and an optimizer whose tensors are all equal to `step`."""
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, 3)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.data.fill_(step)
        moments = {name: torch.full_like(parameter, step) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(float(step)), **moments}
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    moments = [value for each in state["optimizer"].state.values() for value in each.values() if value.ndim]
    return [*(parameter.data for parameter in state["model"].parameters()), *moments]


def diverged(step):
    state = trained(step)
    state["model"][0].weight.data[1, 1] = math.nan
    return state


def on_disk(folder):
    return sorted(
        int(name.split("/")[0][5:]) for name in glob.glob("step-*/*.manifest.json", root_dir=folder)
    )


def is_on_disk(folder, step):
    return step in on_disk(folder)


@pytest.mark.parametrize("count", [6, pytest.param(50, marks=pytest.mark.long)])
@pytest.mark.parametrize("placement", ["one node", "two nodes"])
def test_the_last_finite_step_comes_back_after_any_one_bad_number(nodes, tmp_path, placement, count):
    def job(rank, seeds):
        warnings.filterwarnings("ignore", "Step .* has a NaN or an infinity")
        for seed in seeds:
            choices, folder = random.Random(seed), tmp_path / f"run-{seed}"
            dtype = choices.choice([torch.float32, torch.bfloat16, torch.float16])
            storage, width = choices.choice([MEMORY, DISK]), choices.choice([5, 400])
            first_bad, culprit, ends_well = (
                choices.randint(2, 4),
                choices.randrange(2),
                choices.random() < 0.5,
            )
            which, where, value = (
                choices.random(),
                choices.random(),
                choices.choice([math.nan, math.inf, -math.inf]),
            )
            ckpt = Checkpointer(folder, keep_last=1)
            for step in range(1, first_bad + choices.randint(1, 3)):
                state = trained(step, dtype, width)
                if step >= first_bad and rank == culprit:
                    tensor = (tensors := tensors_of(state))[int(which * len(tensors))].view(-1)
                    tensor[int(where * len(tensor))] = value
                ckpt.save_checkpoint(step, state, storage).wait()
            ckpt.close() if ends_well else ckpt.abort()
            dist.barrier()
            with (
                Checkpointer(folder) as ckpt,
                pytest.warns(CheckpointWarning, match=r"has a NaN or an infinity"),
            ):
                restored = ckpt.restore(state := trained(0, dtype, width))
            assert restored.step == first_bad - 1 and step in restored.passed_over, (seed, restored)
            assert all((tensor == restored.step).all() for tensor in tensors_of(state))
            until(partial(is_on_disk, folder, restored.step))
        return len(seeds)

    where, seeds = (2, range(50)) if placement == "one node" else (nodes(2), range(50, 100))
    assert run_ranks(where, job, seeds[:count]) == [count] * 2


@pytest.mark.parametrize("storage", [DISK, MEMORY])
def test_diverged_saves_never_push_the_last_finite_one_out(folder, storage):
    with Checkpointer(folder, keep_last=2) as ckpt:
        with pytest.warns(
            CheckpointWarning, match=r"Step 6 has .* in model.0.weight. Step 5 is kept"
        ) as caught:
            for step in range(1, 11):
                ckpt.save_checkpoint(step, trained(step) if step < 6 else diverged(step), storage)
            ckpt.wait()
        assert len(caught) == 1
    assert on_disk(folder) == ([5, 9, 10] if storage is DISK else [5, 10])
    with Checkpointer(folder, keep_last=2) as ckpt:
        with pytest.warns(CheckpointWarning, match=r"Step 10 was restored with a NaN.*step=5"):
            assert ckpt.restore(trained(0), 10).step == 10
        with pytest.warns(CheckpointWarning, match=r"passing over step 10"):
            assert ckpt.restore(trained(0)).step == 5
        for step in (6, 7, 8):
            ckpt.save_checkpoint(step, trained(step)).wait()
    assert [step for step in on_disk(folder) if step < 9] == [7, 8]


def test_the_baseline_outlasts_a_restart_and_the_agent(folder, node):
    def masked(state):
        state["model"].mask = nn.Parameter(torch.full((4,), -math.inf), requires_grad=False)
        return state

    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, masked(trained(1)))
    ckpt = Checkpointer(folder, rescue=False)
    ckpt.restore(masked(trained(0)))
    ckpt.save_checkpoint(2, masked(diverged(2)), MEMORY)
    ckpt.abort()
    node.kill_agent()
    with Checkpointer(folder) as ckpt:
        with pytest.warns(CheckpointWarning, match=r"step 2, which has .* model.0.weight"):
            assert ckpt.restore(masked(trained(0))).step == 1
        ckpt.save_checkpoint(2, masked(trained(2)), MEMORY)
        assert ckpt.restore(masked(trained(0))).step == 2


@pytest.mark.filterwarnings("error")
def test_masks_lone_numbers_and_skipped_steps_raise_no_alarm(folder):
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    model.register_buffer("minimum", torch.zeros(4))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "best": torch.zeros(1), "loss": 0.0}
    with Checkpointer(folder) as ckpt:
        for step in range(6):
            ckpt.save_checkpoint(step, state, MEMORY)
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(4)).sum() * (math.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if step == 2:
                model.minimum.fill_(math.inf)
                state |= {
                    "best": torch.full((1,), math.inf),
                    "loss": math.nan,
                    "mask": torch.full((9,), -math.inf),
                }
        ckpt.wait()
        assert ckpt.restore(state).step == 5 and on_disk(folder) == []


@pytest.mark.filterwarnings("error")
def test_a_mask_may_be_new_after_a_restart(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, trained(1))
    with Checkpointer(folder) as ckpt:
        ckpt.restore(trained(0))
        for step in (2, 3, 4):
            ckpt.save_checkpoint(step, trained(step) | {"mask": torch.full((9,), -math.inf)}, MEMORY)
        assert ckpt.restore(trained(0)).step == 4


@pytest.mark.parametrize("storages", [(MEMORY, MEMORY), (MEMORY, DISK), (DISK, DISK)])
def test_the_way_back_is_the_save_that_the_script_returned_to(folder, storages):
    with Checkpointer(folder, keep_last=1) as ckpt:
        for step, storage in zip((10, 20), storages):
            ckpt.save_checkpoint(step, trained(step), storage).wait()
        ckpt.restore(trained(0), 10)
        for step in (11, 12, 13):
            ckpt.save_checkpoint(step, diverged(step))
    assert on_disk(folder) == [10, 13]


def test_a_job_that_does_not_restore_has_the_runs_baseline_and_a_mask_hides_no_nan(folder):
    state = trained(1)
    state["model"][0].weight.data[0, 0] = -math.inf
    for step, its in ((1, state), (2, diverged(2)), (3, diverged(3))):
        with Checkpointer(folder, keep_last=1) as ckpt:
            ckpt.save_checkpoint(step, its)
    assert on_disk(folder) == [1, 3]


def test_a_rollback_may_name_a_poisoned_save(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, trained(1))
        ckpt.save_checkpoint(2, diverged(2))
    subprocess.run([sys.executable, "-m", "flashckpt", "rollback", folder, "--step=2"], check=True)
    with pytest.warns(CheckpointWarning, match="Step 2 was restored with a NaN"):
        assert flashckpt.load(folder, trained(0)).step == 2


def test_a_plain_dict_resumes_its_newest_save_and_is_told_the_finite_one(folder):
    with Checkpointer(folder, keep_last=1) as ckpt:
        for step, value in enumerate([1.0, 2.0, math.nan, math.nan]):
            ckpt.save_checkpoint(step, {"w": torch.full((5,), value)}, MEMORY)
    with pytest.warns(CheckpointWarning, match=r"Step 3 was restored with .* in w. .* step=1"):
        assert flashckpt.load(folder, {"w": torch.zeros(5)}).step == 3
    listed = subprocess.run([sys.executable, "-m", "flashckpt", "ls", folder, "--json"], capture_output=True)
    assert [each["marks"] for each in json.loads(listed.stdout)["steps"]] == [[], ["suspect"]]


@pytest.mark.filterwarnings("error")
def test_the_check_can_be_turned_off(folder):
    with Checkpointer(folder, keep_last=1, check_finite=False) as ckpt:
        ckpt.save_checkpoint(1, trained(1))
        ckpt.save_checkpoint(2, diverged(2))
        assert ckpt.restore(trained(0)).step == 2
    assert on_disk(folder) == [2]


def test_the_way_back_reaches_the_disk_though_the_job_dies_before_its_vote(nodes, folder):
    def job(rank):
        warnings.simplefilter("ignore")
        ckpt = Checkpointer(folder)
        ckpt._tracker._review_vote.advance = (
            lambda state, progress, _, real=ckpt._tracker._review_vote.advance: (
                progress.save.sequence < 3 and real(state, progress, _)
            )
        )
        for step in (1, 2, 3):
            ckpt.save_checkpoint(
                step, diverged(step) if (step, rank) == (3, 1) else trained(step), MEMORY
            ).wait()
        dist.barrier()
        ckpt.abort()

    run_ranks(nodes(2), job)
    until(lambda: on_disk(folder) == [2, 3])
    with pytest.warns(CheckpointWarning, match=r"passing over step 3"):
        assert flashckpt.load(folder, trained(0)).step == 2


def test_a_new_agent_finishes_the_way_back_to_the_last_jobs_save(folder, node):
    node.start_agent()
    first = Checkpointer(folder, rescue=False)
    first.save_checkpoint(1, trained(1), MEMORY).wait()
    first.abort()
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.restore(trained(0))
        node.hold_disk()
        ckpt.save_checkpoint(2, diverged(2), MEMORY).wait()
        node.wait_until_disk_is_held()
        node.kill_agent()
        node.release_disk()
        for step in (3, 4, 5):
            ckpt.save_checkpoint(step, diverged(step), MEMORY).wait()
    until(lambda: on_disk(folder) == [1])


def test_disk_interval_goes_by_the_clock_of_rank_0_alone(nodes, folder):
    def job(rank):
        from flashckpt.save.completion import reviews

        class Clock:
            now = 0.0
            monotonic = classmethod(lambda cls: cls.now)

        reviews.time, real = Clock, reviews.time
        with Checkpointer(folder, disk_interval=timedelta(minutes=5), keep_last=2, rescue=False) as ckpt:
            for step in range(1, 12):
                Clock.now += 1000 if rank else 100
                ckpt.save_checkpoint(step, trained(step), DISK if step == 4 else MEMORY)
            ckpt.wait()
            reviews.time = real
            dist.barrier()
            return on_disk(folder)

    assert run_ranks(nodes(2), job) == [[7, 10]] * 2


def test_a_promoted_save_that_cannot_be_written_raises(folder, node):
    node.start_agent()
    with pytest.raises(UsageError, match=r"disk_interval"):
        Checkpointer(folder, disk_interval="5m")
    with Checkpointer(folder, disk_interval=1e-9, check_finite=False) as ckpt:
        node.fail_disk(28)
        with pytest.raises(CheckpointError, match=r"Step 1 was not written.*No space"):
            ckpt.save_checkpoint(1, trained(1), MEMORY)
            ckpt.wait()
        node.release_disk()
        ckpt.save_checkpoint(2, trained(2), MEMORY)
        ckpt.wait()
        assert on_disk(folder) == [2]
