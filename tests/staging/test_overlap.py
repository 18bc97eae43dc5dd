"""The order of an overlapped save and the training around it. Each copy is held back until someone waits."""

import copy
import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch.optim import optimizer as optimizers

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning
from harness.overlap import frozen
from harness.states import assert_same, network, train


def adamw(model, **options):
    return [torch.optim.AdamW(model.parameters(), **options)]


def two_optimizers(model):
    return [
        torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9),
        torch.optim.Adam(model[1:].parameters()),
    ]


def backward(model, scale=lambda loss: loss):
    scale(model(torch.randn(8, 160)).square().mean()).backward()


def trained(make=adamw):
    model = network()
    made = make(model)
    backward(model)
    for optimizer in made:
        optimizer.step()
    return model, made, {"model": model, "optimizers": made}


def saved(ckpt, make=adamw):
    model = network(seed=1)
    made = make(model)
    ckpt.restore({"model": model, "optimizers": made})
    return frozen(model, *made)


def test_a_save_holds_the_values_at_the_call_whatever_the_optimizers(folder, held):
    kinds = [adamw, lambda m: adamw(m, fused=True), lambda m: adamw(m, foreach=True), two_optimizers]
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        for step, make in enumerate(kinds):
            model, made, state = trained(make)
            expected = frozen(model, *made)
            handle = ckpt.save_checkpoint(step, state, MEMORY)
            for _ in range(3):  # accumulates gradients, and moves BatchNorm's statistics
                backward(model)
            assert held.holding and not handle.done()
            for optimizer in reversed(made):
                optimizer.step()
            assert not held.holding
            handle.wait()
            assert_same(saved(ckpt, make), expected)


def test_saves_follow_each_other_when_a_scaler_skips_the_step(folder, held):
    model, (optimizer,), state = trained()
    scaler, expected, done = torch.amp.GradScaler("cpu"), {}, []
    with Checkpointer(folder, overlap=True) as ckpt:
        for step, overflow in enumerate([False, True, True, False]):
            expected[step] = frozen(model, optimizer), scaler.get_scale()
            ckpt.save_checkpoint(step, {**state, "scaler": scaler}, DISK).add_done_callback(done.append)
            assert held.started == step
            optimizer.zero_grad()
            backward(
                model, lambda loss, overflow=overflow: scaler.scale(loss * (torch.inf if overflow else 1))
            )
            scaler.step(optimizer)
            scaler.update()
            assert held.holding == overflow
        ckpt.wait()
        assert [(handle.step, handle.error) for handle in done] == [(step, None) for step in range(4)]
        for step in range(4):
            ckpt.restore({**state, "scaler": scaler}, step)
            assert_same((frozen(model, optimizer), scaler.get_scale()), expected[step])


def test_all_but_the_optimizers_tensors_may_change_at_once(folder, held):
    model, _, _ = trained()
    optimizer = torch.optim.Adam(model[0].parameters())
    train(model, optimizer)
    average, seen = copy.deepcopy(model), [1, 2]
    state = {"model": model.state_dict(), "optimizer": optimizer, "average": average, "seen": seen}
    expected = frozen(model, optimizer), frozen(average)
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        handle = ckpt.save_checkpoint(1, state, MEMORY)
        with torch.no_grad():
            for tensor in (*average.parameters(), *model[1:].state_dict().values()):
                tensor.zero_()
        seen.append(3)
        optimizer.param_groups[0]["lr"] = 5.0
        assert held.holding
        handle.wait_captured()
        model[0].weight.data.zero_()
        ckpt.restore(state)
    assert_same((frozen(model, optimizer), frozen(average)), expected)
    assert seen == [1, 2]


def test_steps_that_bypass_the_states_optimizer_wait_too(folder, held):
    model, (optimizer,), state = trained()
    other = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: model[0].weight.data.clamp_(0, 0) is None or None)
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        for step, stepping in enumerate([other.step, optimizer.step]):
            expected = frozen(model, optimizer)
            ckpt.save_checkpoint(step, state, MEMORY)
            stepping()
            assert not held.holding
            assert_same(saved(ckpt), expected)


def test_a_compiled_step_waits_too(folder, held):
    model = torch.nn.Linear(160, 160, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = torch.compile(optimizer.step, backend="eager")
    backward(model)
    step()  # compiled before there is a hook
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        expected = model.weight.detach().clone()
        ckpt.save_checkpoint(1, {"model": model, "optimizer": optimizer}, MEMORY)
        step()
        assert not held.holding
        assert_same(ckpt.load_checkpoint()["model"]["weight"], expected)


def test_an_optimizer_that_a_cuda_graph_may_replay_is_copied_in_the_call(folder, held):
    _, (optimizer,), state = trained()
    optimizer.param_groups[0]["capturable"] = True
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        with pytest.warns(CheckpointWarning, match="a CUDA graph may be replaying it"):
            assert ckpt.save_checkpoint(1, state, MEMORY).done()
        assert not held.holding


def test_a_save_from_inside_a_step_is_copied_in_the_call(folder, held):
    model, (optimizer,), state = trained()
    expected = frozen(model, optimizer)
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        with pytest.warns(CheckpointWarning, match=r"inside optimizer\.step"):
            optimizer.step(lambda: ckpt.save_checkpoint(1, state, MEMORY))
        assert not held.holding
        assert_same(saved(ckpt), expected)


def test_a_change_outside_a_step_fails_the_save_and_keeps_the_last(folder, held):
    model, (optimizer,), state = trained()
    weight, moment = model[3].weight, optimizer.state[model[0].bias]["exp_avg"]
    changes = [
        ("model.3.weight", lambda: weight.detach()[1, 1].add_(1)),  # only its version tells
        ("model.3.weight", lambda: weight.data.mul_(2)),  # only its bytes do
        ("model.3.weight", lambda: setattr(weight, "data", weight.data.clone())),
        ("0.bias.exp_avg", lambda: moment.data.add_(1)),
    ]
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        expected = frozen(model, optimizer)
        ckpt.save_checkpoint(0, state, MEMORY).wait_captured()
        for step, (name, change) in enumerate(changes, 1):
            handle = ckpt.save_checkpoint(step, state, MEMORY)
            change()
            optimizer.step()
            with pytest.raises(CheckpointError, match=rf"step {step} failed.*{name} changed.*wait_captured"):
                handle.wait()
        assert_same(saved(ckpt), expected)
        ckpt.save_checkpoint(5, state, MEMORY)
        weight.data.zero_()
        expected = frozen(model, optimizer)
        with pytest.raises(CheckpointError, match="step 5 failed"):
            ckpt.save_checkpoint(6, state, MEMORY)
        held.release()
        assert_same(saved(ckpt), expected)


def test_a_restore_waits_for_the_copy_before_it_writes(folder, held):
    model, (optimizer,), state = trained()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        first = frozen(model, optimizer)
        ckpt.save_checkpoint(1, state, DISK)
        train(model, optimizer)
        second = frozen(model, optimizer)
        ckpt.save_checkpoint(2, state, MEMORY)
        assert held.holding
        ckpt.restore(state, 1)
        assert_same(frozen(model, optimizer), first)
        assert_same(saved(ckpt), second)


def test_close_finishes_the_copy_and_lets_go_of_hook_thread_and_tensors(folder, held):
    model, (optimizer,), state = trained()
    expected, weight = frozen(model)[0], weakref.ref(model[0].weight)
    with Checkpointer(folder, overlap=True) as ckpt:
        handle = ckpt.save_checkpoint(7, state, MEMORY)
        assert held.holding and optimizers._global_optimizer_pre_hooks
    assert handle.done() and not optimizers._global_optimizer_pre_hooks
    assert "flashckpt-overlap" not in [thread.name for thread in threading.enumerate()]
    assert_same(dict(flashckpt.load(folder)["model"]), expected)
    del model, optimizer, state
    gc.collect()
    assert weight() is None


def test_an_exception_still_leaves_the_save_in_memory(folder, held):
    model, (optimizer,), state = trained()
    with pytest.raises(ZeroDivisionError), Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        raise ZeroDivisionError
    with Checkpointer(folder, rescue=False) as ckpt:
        assert_same(saved(ckpt), frozen(model, optimizer))


@pytest.mark.parametrize("loss", ["kill_agent", "wipe"])
def test_a_slot_that_is_lost_during_the_copy_costs_no_save(folder, held, node, loss):
    model, (optimizer,), state = trained()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        expected = frozen(model, optimizer)
        handle = ckpt.save_checkpoint(1, state, MEMORY)
        getattr(node, loss)()
        train(model, optimizer, 3)
        handle.wait()
        assert_same(saved(ckpt), expected)


LAST_LINE = """
import atexit, sys, threading, torch, flashckpt
from flashckpt.save.staging.async_copy import AsyncCopy

run = AsyncCopy.run
AsyncCopy.run = lambda *arguments: (threading.main_thread().join(), run(*arguments))
model = torch.nn.Linear(3000, 3000)
torch.nn.init.constant_(model.weight, 3)
state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
ckpt = flashckpt.Checkpointer(sys.argv[1], overlap=True, rescue=False)
atexit.register(ckpt.save_checkpoint, 5, state, flashckpt.MEMORY)
ckpt.save_checkpoint(4, state)
"""


def test_a_save_in_the_last_line_is_copied_and_committed_after_the_script_ends(folder, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_THREADS", "4")
    ended = subprocess.run([sys.executable, "-c", LAST_LINE, folder], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert flashckpt.load(folder / "step-4")["model"]["weight"].eq(3).all()
