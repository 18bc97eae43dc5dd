import pytest

from integrations.resuming import on_disk, run

long = pytest.mark.long


@pytest.mark.parametrize(
    ("ranks", "sources", "options"),
    [
        (2, ["memory"], {"resume": True}),
        (1, ["disk"], {"gradient_accumulation_steps": 2, "lr_scheduler_type": "reduce_lr_on_plateau"}),
        pytest.param(2, ["memory", "disk"], {"sharded": True}, marks=long),
        pytest.param(2, ["disk"], {"save_strategy": "epoch"}, marks=long),
        pytest.param(1, ["memory"], {"eval_strategy": "steps", "eval_steps": 7, "save_steps": 5}, marks=long),
        pytest.param(1, ["memory"], {"stream": True, "max_steps": 15}, marks=long),
    ],
)
def test_a_killed_job_resumes_exactly(runs, ranks, sources, options):
    if "lr_scheduler_type" in options:
        plateau = {"mode": "max", "patience": 0}
        options = {**options, "metric_for_best_model": "loss", "lr_scheduler_kwargs": plateau}
    runs.assert_resumes_exactly(ranks, "hugging_face.train", sources, **options)


def test_a_node_that_is_lost_costs_the_steps_since_the_last_disk_save(runs):
    def start(**options):
        return runs.job(1, "hugging_face.train", memory_every=2, save_steps=4, rescue=False, **options)[0][0]

    assert [start(stop=7), start(stop=7)] == [None, [6, "memory"]]
    runs.lose_memory(4)
    assert start() == [4, "disk"]
    assert on_disk(runs.folder) == [4, 8, 12, 15]


def test_the_final_model_is_a_normal_folder_and_a_finished_run_trains_no_more(folder):
    assert run(2, "hugging_face.final_model", str(folder))[0] == ["checkpoint-12", "checkpoint-15"]


def test_resume_from_checkpoint_takes_a_folder_of_this_run_or_another_or_false(folder):
    run(1, "hugging_face.chosen_checkpoint", str(folder))


def test_a_job_goes_on_from_a_checkpoint_that_the_trainer_wrote(folder):
    run(1, "hugging_face.switching", str(folder))


def test_the_best_model_outlasts_the_limit_on_checkpoints(folder):
    run(1, "hugging_face.best_model", str(folder))


def test_callbacks_get_their_state_back(folder):
    assert run(1, "hugging_face.callback_state", str(folder)) == [(1, 2)]


def test_another_trainer_class_gets_flash_checkpoints_by_inheriting(folder):
    assert run(1, "hugging_face.sequence_to_sequence", str(folder)) == [(2, True)]


def test_what_cannot_be_honoured_raises(folder):
    run(1, "hugging_face.refusals", str(folder))
