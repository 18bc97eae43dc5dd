import pytest

from integrations.resuming import run

long = pytest.mark.long


@pytest.mark.parametrize(
    ("ranks", "sources", "options"),
    [
        (1, ["memory", "disk"], {}),
        (2, ["disk", "memory"], {"workers": 2, "between_epochs": True}),
        pytest.param(1, ["memory"], {"workers": 2}, marks=long),
        pytest.param(1, ["memory"], {"workers": 2, "persistent": True}, marks=long),
        pytest.param(1, ["memory"], {"workers": 2, "persistent": True, "between_epochs": True}, marks=long),
        pytest.param(2, ["memory"], {}, marks=long),
    ],
)
def test_a_killed_loop_goes_on_with_the_same_samples_and_dropout(runs, ranks, sources, options):
    runs.assert_resumes_exactly(ranks, "plain.train", sources, **options)


def test_each_worker_goes_on_in_its_own_stream(folder):
    assert run(1, "plain.streaming", str(folder)) == [[n + worker for n in range(6) for worker in (0, 100)]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_without_a_state_loses_nothing_in_a_second_resume(folder, workers):
    assert run(1, "plain.resumed_twice", str(folder), workers) == [[0, 1, 2, 3, 4, 5]]


def test_saving_a_loader_before_its_first_batch_starts_nothing_and_draws_nothing(folder):
    assert run(1, "plain.unstarted", str(folder)) == [[[0, 1, 2], [3, 4, 5], [6, 7, 8]]]


def test_a_sampler_that_cannot_repeat_its_order_is_warned_of(folder):
    run(1, "plain.forgetful_sampler", str(folder))
