"""What a restart, a commit and the c10d store have to carry does not grow with the run."""

import os
import random
from collections import Counter

import pytest

from flashckpt import Checkpointer, CheckpointWarning
from flashckpt.session import group
from flashckpt_proto.storage import local
from harness import hooks, run_ranks
from harness.states import stamped


def save_steps(folder, steps, **options):
    with Checkpointer(folder, **options) as ckpt:
        for step in steps:
            ckpt.save_checkpoint(step, stamped(step, size=10)).wait()


def calls_of_a_restart(folder, monkeypatch):
    calls = Counter()
    with monkeypatch.context() as patch:
        patch.setattr(local, "os", hooks.Os(lambda name, real, given: calls.update([name]) or real(*given)))
        with Checkpointer(folder) as ckpt:
            return ckpt.restore(stamped(0, size=10)).step, calls["listdir"], calls["open"]


def test_a_restart_reads_no_more_of_a_long_run_than_of_a_short_one(tmp_path, monkeypatch):
    save_steps(tmp_path / "short", range(39, 41))
    save_steps(tmp_path / "long", range(1, 41))
    assert calls_of_a_restart(tmp_path / "long", monkeypatch) == calls_of_a_restart(
        tmp_path / "short", monkeypatch
    )


def test_the_newest_save_is_found_in_an_old_folder_and_without_records_and_damage_falls_back(folder):
    save_steps(folder, [*range(1, 8), 2])
    with Checkpointer(folder) as ckpt:
        assert ckpt.latest().step == 2
        next(folder.glob("step-2/*.distcp")).write_bytes(b"")
        with pytest.warns(CheckpointWarning, match="step 2"):
            assert ckpt.latest().step == 7
        for record in (*folder.glob("_flashckpt/folders/*step-[27]"), *folder.glob("_flashckpt/owner-*")):
            record.unlink()  # as if an earlier release had saved those
        with pytest.warns(CheckpointWarning, match="step 2"):
            assert ckpt.latest().step == 7


def test_retention_that_lists_only_the_newest_folders_keeps_the_right_ones_and_few_records(folder):
    save_steps(folder, [*range(1, 41), 30, 41, 42], keep_last=12)
    assert {path.name for path in folder.glob("step-*")} == {f"step-{n}" for n in (29, 30, *range(33, 43))}
    assert len(os.listdir(folder / "_flashckpt/folders")) <= 12 + 17


def test_only_one_node_prunes(folder, nodes, tmp_path):
    def job(rank):
        save_steps(folder, range(3), keep_last=1)

    machines = nodes(2)
    for number, node in enumerate(machines):
        environment = hooks.environment(hooks.record_calls, tmp_path / f"calls-{number}")
        node.start_agent(env=environment, program=["-m", "flashckpt_agent"])
    run_ranks(machines, job)
    assert [b"unlink" in (tmp_path / f"calls-{number}").read_bytes() for number in (0, 1)] == [True, False]
    assert [path.name for path in folder.glob("step-*")] == ["step-2"]


def test_ranks_agree_on_more_than_the_store_takes_in_one_value():
    def job(rank):
        ranks = group.Group(None, 60)
        texts = [random.Random(seed).randbytes(9 << 20).hex() for seed in (0, 1)]
        before = ranks.store.num_keys()
        agreed = ranks.agree("test", lambda: texts[rank], lambda both: both) == texts
        return agreed and (rank or ranks.store.num_keys() <= before)

    assert all(run_ranks(2, job))
