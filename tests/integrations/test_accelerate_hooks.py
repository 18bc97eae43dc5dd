import pytest

from harness import KILLED
from integrations.resuming import on_disk, run


@pytest.mark.parametrize(
    "script", ["popped_model", "frozen_average", "uncommitted_folder", "own_skipping", "swapped_weights"]
)
def test_a_script_with_hooks_does_what_it_would_under_accelerate(folder, script):
    run(1, f"hooked.{script}", str(folder))


@pytest.mark.parametrize("limit", [1, 3])
def test_a_script_may_prune_at_every_step(folder, limit):
    kept = run(2, "hooked.own_pruning", str(folder), limit)[0]
    assert kept == [f"checkpoint-{step}" for step in range(13 - limit, 13)]


def test_a_script_that_removes_its_only_save_is_never_left_without_one(folder, node):
    assert run(1, "hooked.own_pruning", str(folder), 1, killed=True) == [KILLED]
    node.wipe()
    assert on_disk(folder) == [12]


def test_total_limit_removes_the_hooks_files_too(folder):
    assert run(1, "hooked.total_limit", str(folder)) == [["checkpoint_3", "checkpoint_4"]]


def test_a_save_on_the_main_process_alone_is_explained(folder):
    assert (
        "only the main process has called save_state" in run(2, "hooked.main_process_alone", str(folder))[0]
    )
