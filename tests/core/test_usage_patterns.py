"""The ways in which people write their scripts and handle their folders."""

import collections
import dataclasses
import multiprocessing
import random
import shutil
import types
from importlib import metadata

import numpy as np
import pytest
import torch

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError, CheckpointWarning
from flashckpt.cli import commands
from harness import run_ranks
from harness.states import assert_same, network, stamped, train

Pair = collections.namedtuple("Pair", "first second")


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    model: object = None


def generators(seed):
    return [
        torch.Generator().manual_seed(seed),
        random.Random(seed),
        np.random.default_rng(seed),
        np.random.Generator(np.random.Philox(seed)),
        np.random.RandomState(seed),
    ]


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.randn(1, generator=generator).item()
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.normal()


def test_a_scripts_own_generators_go_on_where_they_were(folder):
    saved, live = generators(1), generators(2)
    list(map(draw, saved))
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, {"loader": saved[0], "others": saved[1:]})
        checkpointer.restore({"loader": live[0], "others": live[1:]})
        loaded = checkpointer.load_checkpoint()
    expected = list(map(draw, saved))
    assert list(map(draw, live)) == expected
    assert list(map(draw, [loaded["loader"], *loaded["others"]])) == expected


def test_a_refusal_says_how_to_write_that_kind_of_value(folder):
    advice = [
        (Pair(1, network()), r"it\._asdict"),
        (AttributeDict(a=1), r"dict\(it\)"),
        (collections.defaultdict(lambda: 0), r"dict\(it\)"),
        (Progress(0, network()), r"vars\(it\)"),
        (flashckpt.RngState, r"RngState\(\)"),
        (torch.utils.data.DataLoader([1]), "StatefulDataLoader"),
    ]
    with Checkpointer(folder) as checkpointer:
        for value, fix in advice:
            with pytest.raises(CheckpointError, match=f"Cannot save config: .*{fix}"):
                checkpointer.save_checkpoint(1, {"config": value})
            with pytest.raises(CheckpointError, match=f"A state must be .*{fix}"):
                checkpointer.save_checkpoint(1, value)


def test_records_are_refilled_where_the_script_holds_them(folder):
    progress, counters, whole = Progress(), types.SimpleNamespace(tokens=0), Progress(0, network(1))
    saved = {"progress": Progress(3), "counters": types.SimpleNamespace(tokens=9)}
    with Checkpointer(folder, allow_pickle=True) as checkpointer:
        checkpointer.save_checkpoint(1, {**saved, "whole": vars(Progress(5, network()))})
        checkpointer.restore({"progress": progress, "counters": counters, "whole": vars(whole)})
    assert (progress.epoch, counters.tokens, whole.epoch) == (3, 9, 5)
    assert_same(whole.model.state_dict(), network().state_dict())


def test_a_model_that_only_pickle_reaches_is_not_replaced_in_silence(folder):
    with Checkpointer(folder, allow_pickle=True) as checkpointer:
        checkpointer.save_checkpoint(1, {"job": Progress(1, network())})
        with pytest.warns(CheckpointWarning, match="inside job were replaced"):
            checkpointer.restore({"job": Progress(0, network(1))})


def test_state_dicts_serve_as_state_and_as_template(folder):
    def job(seed):
        model = network(seed)
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01))
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def dicts(objects):
        return {key: value.state_dict() for key, value in objects.items()}

    old, new = job(0), job(1)
    train(old["model"], old["optimizer"])
    old["scheduler"].step()
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, dicts(old), MEMORY)
        checkpointer.restore(template := dicts(new))
    for key, value in new.items():
        value.load_state_dict(template[key])
    assert_same(dicts(new), dicts(old))


def test_a_mismatch_points_at_the_likely_slip(folder):
    model = network()
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, {"net": torch.nn.DataParallel(model).state_dict()})
        with pytest.raises(CheckpointError, match=r"lacks model\. Its other top-level keys are net"):
            checkpointer.restore({"model": model})
        with pytest.raises(CheckpointError, match="wrapper's prefix"):
            checkpointer.restore({"net": model})


def test_a_deleted_step_does_not_come_back_from_memory_in_silence(folder):
    with Checkpointer(folder) as checkpointer:
        for step in (1, 2):
            checkpointer.save_checkpoint(step, stamped(step)).wait()
        shutil.rmtree(folder / "step-2")
        with pytest.warns(CheckpointWarning, match="step-2 is gone.*pass step="):
            assert checkpointer.restore(stamped(0)).step == 2
        assert checkpointer.restore(stamped(0), step=1).step == 1


def test_a_fork_of_a_process_that_has_saved_is_refused_and_does_not_hang(folder):
    def child():
        with pytest.raises(CheckpointError, match="spawn"):
            Checkpointer(folder / "child")
        assert_same(flashckpt.load(folder), stamped(1))

    def parent(*_):
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, stamped(1)).wait()
            forked = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            forked.start()
            forked.join(60)
            assert forked.exitcode == 0

    run_ranks(1, parent)


def test_the_text_false_switches_nothing_on(folder):
    for name in ("allow_pickle", "overlap", "rescue"):
        with pytest.raises(CheckpointError, match=f"{name} must be True or False"):
            Checkpointer(folder, **{name: "false"})
    with pytest.raises(CheckpointError, match="allow_pickle must be True or False"):
        flashckpt.load(folder, allow_pickle="false")


def test_load_says_why_it_finds_nothing(folder):
    with pytest.raises(CheckpointError, match="does not exist"):
        flashckpt.load(folder)
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1), MEMORY).wait()
        with pytest.raises(CheckpointError, match="A MEMORY save is read by a Checkpointer"):
            flashckpt.load(folder)
    shutil.copytree(folder / "step-1", folder.parent / "best")
    with pytest.raises(CheckpointError, match="these folders in it: best, run"):
        flashckpt.load(folder.parent)


def test_a_copy_without_hidden_and_empty_files_resumes_and_goes_on(folder):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1))
    copy = shutil.copytree(folder, folder.parent / "copy", ignore=shutil.ignore_patterns(".*", "_flashckpt"))
    with Checkpointer(copy, keep_last=1) as checkpointer:
        checkpointer.restore(state := stamped(0))
        assert_same(state, stamped(1))
        checkpointer.save_checkpoint(2, stamped(2))
    assert_same(flashckpt.load(copy), stamped(2))


def test_the_command_tells_its_version(capsys):
    assert commands.dispatch(["--version"]) == 0
    assert capsys.readouterr().out == f"flashckpt {metadata.version('flashckpt')}\n"
