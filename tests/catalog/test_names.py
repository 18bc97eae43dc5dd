"""What the catalog reads out of a name, and how it splits a path that holds nothing yet."""

import pytest

from flashckpt_proto import catalog

STEP_500 = """
    500 step-500 step_500 step500 Step500 step=500 steps_500 500_steps global_step500 global_step_500/actor
    globalStep500 iter_0000500 iteration-500 checkpoint-500 checkpoint_500.pt model.ckpt-500 ckpt-500-ema
    step500_fp16 step500fp16 fp16_step500 step_500_loss_0.91 step_500_v2 v2_step500 ckpt_500_bf16_lr3e-4
    epoch=1-step=500 epoch=1-step=500-v1.ckpt epoch=1-step=500-val_loss=0.25 step=500-epoch=1
    epoch=1-step=500/fp32 seed42_step500 step500_seed42 lr0.001_iter500_bs32 2026-01-15_step500
    step_500_20260115_120000 checkpoint-500-2026-01-15 job123456_ckpt500 max_steps1000_step500
    llama3-8b-checkpoint-500 ep1-ba500-rank0.pt model_500.pt model500 gpt2_500_fp16 model_500_seed_42
    model_500_acc_0.91 epoch_500 checkpoint_500_epoch_3 500/model 500-ema
"""
NO_STEP = """
    last latest best final last.ckpt last-v1.ckpt best_model v2 version_2 fp16 model_fp16.pt resnet50 llama-7b
    ckpt-7b seed42 seed_42 lr0.001 lr_3e-4 loss_0.91 ckpt_0.91 job_123456 2026-01-15 ckpt_2026-01-15_12-30-00
    model_20260115_123000 rank_0.pt model-00001-of-00002 warmup_steps100 best/2
"""


def test_the_step_is_found_among_other_numbers():
    names = STEP_500.split()
    assert {name: catalog.step_in(name) for name in names} == dict.fromkeys(names, 500)
    assert [catalog.step_in(name) for name in ("step_0", "0", "step10k", "ckpt-2k-ema")] == [
        0,
        0,
        10_000,
        2000,
    ]


def test_other_numbers_are_not_taken_for_a_step():
    names = [*NO_STEP.split(), "", "9" * 30, "step" + "9" * 30]
    assert {name: catalog.step_in(name) for name in names} == dict.fromkeys(names)


def test_the_saves_of_a_series_share_the_run_above_them(tmp_path):
    names = """
        500 500/model step_5/actor step_5_loss_0.91 step_5_loss_0.91/actor step500_fp16 ckpt-500-ema
        iter_0000500 global_step500/critic checkpoint-500 epoch=1-step=500-val_loss=0.25 epoch_3_lr0.1
        model_epoch_3_acc_0.9 lr0.1_step500_ema
    """
    for job in ("out", "123456", "2026-01-15", "v2", "lr1e-4_seed3"):
        for name in names.split():
            expected = (f"{tmp_path}/{job}", name)
            assert catalog.split(f"{tmp_path}/{job}/{name}/") == expected
            assert catalog.locate(f"{tmp_path}/{job}/{name}") == expected


@pytest.mark.parametrize(
    ("jobs", "names"),
    [
        ("1001 step_5 v2", "last latest best final Best last.ckpt best_model checkpoint-last checkpoints"),
        ("20260115 20260115120000 v2 seed42 lr1e-4_epochs3 bert_epoch3_lr0.1 max_steps500", "model"),
    ],
)
def test_a_number_in_a_jobs_folder_does_not_merge_it_with_its_siblings(tmp_path, jobs, names):
    for job in jobs.split():
        for name in names.split():
            assert catalog.split(tmp_path / job / name) == (f"{tmp_path}/{job}", name)
            assert catalog.locate(tmp_path / job / name) == (f"{tmp_path}/{job}/{name}", None)


def test_neither_the_root_nor_a_bucket_is_taken_for_a_step():
    assert catalog.split_by_name("/500/model") == ("/500", "model")
    assert catalog.split_by_name("s3://ckpt-500/model") == ("s3://ckpt-500", "model")
    assert catalog.split_by_name("s3://bucket/500/model") == ("s3://bucket", "500/model")


def test_a_path_splits_where_the_steps_share_a_run():
    assert catalog.split("/runs/v2/checkpoint-5/") == ("/runs/v2", "checkpoint-5")
    assert catalog.split("/runs/v2/last") == ("/runs/v2", "last")
    assert catalog.split("/runs/global_step_5/actor") == ("/runs", "global_step_5/actor")
    assert [catalog.step_in(name) for name in ("epoch=1-step=50/fp32", "last")] == [50, None]
