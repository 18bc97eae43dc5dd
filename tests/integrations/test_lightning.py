import pytest

from integrations.resuming import on_disk, run

long = pytest.mark.long
WORKERS = {"data": "shuffled", "num_workers": 1, "persistent_workers": True}


@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp", "parallel"])
@pytest.mark.parametrize(
    "sources", [["memory", "disk"], pytest.param(["disk", "memory"], marks=long)], ids=str
)
def test_a_killed_fit_resumes_exactly(runs, strategy, sources):
    runs.assert_resumes_exactly(1 if strategy == "auto" else 2, "lit.train", sources, strategy=strategy)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"accumulate_grad_batches": 2, "val_check_interval": 4, "max_steps": 15}),
        pytest.param(1, {"loading": WORKERS}, marks=long),
        pytest.param(1, {"loading": {"data": "stream"}}, marks=long),
        pytest.param(1, {"loading": {"data": "stateful"}}, marks=long),
        pytest.param(1, {"loading": {"data": "stateful stream"}}, marks=long),
        pytest.param(2, {"loading": {**WORKERS, "data": "stateful"}, "strategy": "ddp"}, marks=long),
        pytest.param(2, {"loading": {"data": "stateful"}, "strategy": "ddp"}, marks=long),
        pytest.param(1, {"loading": {"data": "stateful tally"}}, marks=long),
        pytest.param(1, {"reload_dataloaders_every_n_epochs": 1}, marks=long),
    ],
)
def test_every_kind_of_loader_and_loop_goes_on_where_it_was(runs, ranks, options):
    runs.assert_resumes_exactly(ranks, "lit.train", ["memory"], **options)


def test_only_every_so_many_steps_reach_the_disk_and_the_last(runs):
    runs.job(1, "lit.train", disk_every=4)
    assert on_disk(runs.folder) == [4, 8, 12, 15]


def test_a_finished_fit_goes_on_when_it_is_given_more_steps_and_only_then(folder):
    assert run(1, "lit.extending", str(folder)) == [(12, 12)]


def test_other_callbacks_keep_their_state_and_their_files_through_an_exception(folder):
    run(1, "lit.beside_other_callbacks", str(folder))


def test_ckpt_path_starts_a_new_run_but_does_not_undo_an_old_one(folder):
    run(1, "lit.switching", str(folder))


@long
def test_ranks_that_lightning_starts_itself_save_and_resume(folder):
    run(1, "lit.own_processes", str(folder))
    assert on_disk(folder) == [3, 9]


def test_what_cannot_be_honoured_raises_and_a_trial_run_saves_nothing(folder):
    run(1, "lit.refusals", str(folder))
    assert not folder.exists()


def test_the_best_file_is_one_that_exists_and_another_experiment_is_named(folder):
    run(1, "lit.replaced_best", str(folder))


def test_a_fit_whose_epochs_are_over_says_so(folder):
    run(1, "lit.finished_epochs", str(folder))
