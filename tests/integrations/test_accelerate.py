import pytest

from integrations.resuming import on_disk, run

long = pytest.mark.long


@pytest.mark.parametrize("source", ["memory", "disk"])
def test_a_killed_ddp_job_resumes_exactly(runs, source):
    runs.assert_resumes_exactly(2, "accelerated.train", [source], data="noisy", skip=source == "disk")


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"num_workers": 2, "persistent_workers": True, "accumulate": 2}),
        (2, {"stateful": True}),
        pytest.param(1, {"data": "noisy"}, marks=long),
        pytest.param(1, {"data": "stream"}, marks=long),
        pytest.param(2, {"data": "stream"}, marks=long),
        pytest.param(2, {"data": "seedable", "num_workers": 1}, marks=long),
        pytest.param(1, {"stateful": True}, marks=long),
        pytest.param(1, {"stateful": True, "data": "tally"}, marks=long),
        pytest.param(
            1, {"stateful": True, "data": "tally", "num_workers": 1, "persistent_workers": True}, marks=long
        ),
        pytest.param(2, {"stateful": True, "data": "tally"}, marks=long),
        pytest.param(2, {"stateful": True, "data": "stream"}, marks=long),
        pytest.param(1, {"stateful": True, "num_workers": 2, "persistent_workers": True}, marks=long),
        pytest.param(2, {"stateful": True, "num_workers": 2}, marks=long),
    ],
)
def test_every_kind_of_loader_goes_on_where_it_was(runs, ranks, options):
    runs.assert_resumes_exactly(ranks, "accelerated.train", ["memory"], **options)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=long)])
def test_experts_and_fsdp2_take_four_steps_as_two_and_two(node, folder, ranks):
    def job(steps, **options):
        return run(ranks, "accelerated.mixture_of_experts", str(folder), steps, **options)

    whole = [losses for losses, _ in job(4)]
    assert len({tuple(losses) for losses in whole}) == ranks
    assert job(2, save=True) == [(losses[:2], False) for losses in whole]
    assert job(2, load=True) == [(losses[2:], "memory") for losses in whole]
    node.wipe()
    assert job(2, load=True) == [(losses[2:], "disk") for losses in whole]


def test_only_every_so_many_saves_reach_the_disk_and_the_last(runs):
    runs.job(1, "accelerated.train", disk_every=4)
    assert on_disk(runs.folder) == [4, 8, 12, 15]
    assert {path.name for path in runs.folder.glob("step*")} == {"step_4", "step_8", "step_12", "step_15"}


def test_ddp_weights_are_stored_once(folder):
    size, _ = run(2, "accelerated.shared_bytes", str(folder))
    assert size < sum(file.stat().st_size for file in folder.glob("step_0/*.distcp")) < 2 * size


def test_automatic_naming_counts_on_and_keeps_to_its_limit(folder):
    run(1, "accelerated.automatic_naming", str(folder))


def test_each_folder_gives_back_what_was_saved_in_it(folder):
    run(1, "accelerated.chosen_folders", str(folder))


def test_used_batches_are_not_loaded_again_nor_skipped_twice(folder):
    run(1, "accelerated.skipping", str(folder))


def test_hooks_get_the_folder_of_the_save(folder):
    run(1, "accelerated.hooks", str(folder))


def test_a_folder_that_accelerate_wrote_is_read_but_its_pickles_only_if_allowed(folder):
    run(1, "accelerated.switching", str(folder))


def test_what_cannot_be_honoured_raises_or_warns(folder):
    run(1, "accelerated.refusals", str(folder))
