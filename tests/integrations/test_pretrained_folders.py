"""A Trainer's checkpoint is a Hugging Face checkpoint. The stock Trainer's folders are the standard."""

import errno

import pytest

from flashckpt import Checkpointer
from harness import until
from harness.states import assert_same, stamped
from integrations.resuming import on_disk, run

long = pytest.mark.long
BEFORE_THE_WEIGHTS = """import flashckpt_agent.__main__ as agent, os, time
replace, root = os.replace, os.environ["DISK_FAULTS"]
def held(draft, path):
    if path.endswith(".safetensors") and os.path.exists(root + "/fail-weights"):
        raise OSError({code}, "No space left on device")
    while path.endswith(".safetensors") and os.path.exists(root + "/hold-weights"):
        open(root + "/held", "w").close()
        time.sleep(0.005)
    replace(draft, path)
os.replace = held
agent.main()"""


@pytest.mark.parametrize(
    "script",
    [
        "whole_model",
        "experts",
        "over_a_stock_run",
        "limit_and_best",
        "subclasses",
        "limit_after_a_crash",
        "files_of_callbacks",
        "half_a_folder",
        "interrupted",
        "another_experiment",
        "omitting_a_whole_models_layers",
    ],
)
def test_the_stock_trainers_habits_work(folder, script):
    run(1, f"pretrained.{script}", str(folder))


def test_a_model_that_was_trained_under_fsdp2_opens_with_from_pretrained(folder):
    run(2, "pretrained.sharded_model", str(folder))


@pytest.mark.parametrize(
    ("method", "frozen"),
    [
        ("lora", "keep"),
        ("dora with extras", "omit"),
        ("prompt", "omit"),
        pytest.param("ia3", "omit", marks=long),
    ],
)
def test_a_peft_checkpoint_has_the_stock_adapter(folder, method, frozen):
    run(1, "adapters.under_the_trainer", str(folder), method, frozen, libraries=True)


def test_the_random_original_of_a_trained_module_is_not_omitted(folder):
    run(1, "adapters.random_head", str(folder), libraries=True)


def test_another_base_model_in_the_same_folder_is_noticed(folder):
    run(1, "adapters.another_base", str(folder), libraries=True)


@pytest.mark.parametrize("method", ["dora with extras", "own biases"])
def test_export_makes_an_adapter_folder_of_a_plain_loops_save(folder, method):
    run(1, "adapters.in_a_plain_loop", str(folder), method, libraries=True)


@pytest.fixture
def failed_files(folder, node):
    """Step 1 is committed and lacks its weights. Gives the logits of its model."""
    node.start_agent(program=["-c", BEFORE_THE_WEIGHTS.format(code=errno.ENOSPC)])
    (node.root / "fail-weights").touch()
    (logits,) = run(1, "pretrained.train", str(folder), 1, "lacks its Hugging Face files.*No space")
    assert on_disk(folder) == [1] and not list(folder.glob("*/*.safetensors")) + list(
        folder.glob("*/*.tmp-*")
    )
    (node.root / "hold-weights").touch()
    (node.root / "fail-weights").unlink()
    return logits


def test_the_next_agent_finishes_the_files_of_a_killed_one(folder, node, failed_files):
    ckpt = Checkpointer(folder)
    until((node.root / "held").exists)
    node.kill_agent()
    with ckpt:
        ckpt.restore({})
    assert_same(run(1, "pretrained.logits_of", str(folder / "checkpoint-1"))[0], failed_files)
    assert not list(folder.glob("*/*.tmp-*")) + list(folder.glob("_flashckpt/unassembled/*"))


def test_late_files_hold_up_no_commit_and_never_stand_beside_a_newer_save(folder, node, failed_files):
    with Checkpointer(folder) as ckpt:
        until((node.root / "held").exists)
        ckpt.save_checkpoint(1, stamped(1), folder="checkpoint-1").wait()
        (node.root / "hold-weights").unlink()
    assert {path.name.partition(".")[0] for path in (folder / "checkpoint-1").iterdir()} == {"", "save-2-1"}
