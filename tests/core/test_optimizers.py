import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError, RngState
from harness.states import assert_same, network, train


@pytest.fixture
def checkpointer(folder):
    with Checkpointer(folder) as checkpointer:
        yield checkpointer


def job(seed, kind=torch.optim.AdamW, **options):
    model = network(seed)
    return {"model": model, "optimizer": kind(model.parameters(), **options), "rng": RngState()}


def run(state, steps):
    return train(state["model"], state["optimizer"], steps)


def contents(state):
    return copy.deepcopy({key: value.state_dict() for key, value in state.items() if key != "rng"})


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.NAdam, {}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adafactor, {}),
    ],
)
def test_the_next_updates_match_in_a_fresh_a_used_and_a_stepped_optimizer(checkpointer, kind, options):
    original = job(0, kind, **options)
    run(original, 2)
    checkpointer.save_checkpoint(2, original, MEMORY)
    expected = run(original, 3)
    fresh, with_gradients, stepped = (job(1, kind, **options) for _ in range(3))
    with_gradients["model"](torch.randn(2, 160)).sum().backward()
    run(stepped, 1)
    for target in (fresh, with_gradients, stepped):
        checkpointer.restore(target)
        assert run(target, 3) == expected
        assert_same(contents(target), contents(original))


def test_an_optimizer_restored_under_inference_mode_can_step(checkpointer):
    state, target = job(0), job(1)
    run(state, 1)
    checkpointer.save_checkpoint(1, state, MEMORY)
    expected = run(state, 2)
    with torch.inference_mode():
        checkpointer.restore(target)
    assert run(target, 2) == expected


def test_unused_frozen_and_empty_parameters_get_exactly_the_saved_entries(checkpointer):
    def make():
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("used", "unused", "frozen")})
        model.empty = nn.Parameter(torch.empty(0))
        model.frozen.requires_grad_(False)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state, target = make(), make()
    (state["model"].used(torch.ones(2)).sum() + state["model"].empty.sum()).backward()
    state["optimizer"].step()
    target["model"].unused(torch.ones(2)).sum().backward()
    target["optimizer"].step()
    checkpointer.save_checkpoint(1, state, MEMORY)
    checkpointer.restore(target)
    assert list(checkpointer.load_checkpoint()["optimizer"]["state"]) == ["empty", "used.weight", "used.bias"]
    assert_same(contents(target), contents(state))


def test_a_save_and_a_restore_at_step_zero_change_nothing(checkpointer):
    expected = run(job(0), 3)
    state, steps = job(0), []
    state["optimizer"].register_step_pre_hook(lambda *_: steps.append(1))
    checkpointer.save_checkpoint(0, state, MEMORY)
    assert checkpointer.restore(state).step == 0
    assert not steps
    assert not state["optimizer"].state
    assert run(state, 3) == expected


def test_groups_a_scheduler_and_a_scaler_go_on_alike(checkpointer):
    def make(rate):
        model = network()
        groups = [
            {"params": model[0].parameters(), "name": "a"},
            {"params": []},
            {"params": model[3].parameters()},
        ]
        optimizer = torch.optim.AdamW(groups, lr=rate)
        schedulers = [
            torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1)),
        ]
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return {
            "model": model,
            "optimizer": optimizer,
            "steps": schedulers[0],
            "lambda": schedulers[1],
            "scaler": scaler,
        }

    def advance(state, steps):
        seen = []
        for _ in range(steps):
            state["optimizer"].zero_grad()
            state["scaler"].scale(state["model"].eval()(torch.ones(2, 160)).sum()).backward()
            state["scaler"].step(state["optimizer"])
            state["scaler"].update()
            state["lambda"].step()
            state["steps"].step()
            seen.append(
                ([group["lr"] for group in state["optimizer"].param_groups], state["scaler"].get_scale())
            )
        return seen

    state, target = make(0.01), make(0.5)
    advance(state, 3)
    checkpointer.save_checkpoint(3, state, MEMORY)
    checkpointer.restore(target)
    assert advance(target, 4) == advance(state, 4)
    assert_same(contents(target), contents(state))


class OwnStateDict(torch.optim.Adam):
    calls = 0

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        super().load_state_dict(state)


@pytest.mark.parametrize("kind", [torch.optim.Adam, OwnStateDict])
def test_fp32_moments_of_bf16_parameters_keep_their_bits(checkpointer, kind):
    def make():
        model = nn.Linear(3, 3).bfloat16()
        return {"model": model, "optimizer": kind(model.parameters())}

    state, target = make(), make()
    state["optimizer"].calls = 7 if kind is OwnStateDict else 0
    for parameter in state["model"].parameters():
        state["optimizer"].state[parameter] = {
            "step": torch.tensor(1.0),
            "exp_avg": torch.randn(parameter.shape),
        }
    checkpointer.save_checkpoint(1, state, MEMORY)
    checkpointer.restore(target)
    assert_same(contents(target), contents(state))


def tied(tie=True):
    model = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
    if tie:
        model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(checkpointer, folder):
    model, target, untied = tied(), tied(), tied(False)
    checkpointer.save_checkpoint(1, {"model": model}).wait()
    assert next(folder.glob("step-1/*.distcp")).stat().st_size < 410_000
    checkpointer.restore({"model": target})
    checkpointer.restore({"model": untied})
    assert target[1].weight is target[0].weight
    assert_same(target.state_dict(), model.state_dict())
    assert_same(untied.state_dict(), model.state_dict())
    loaded = checkpointer.load_checkpoint()["model"]
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()


def test_weights_that_were_saved_apart_do_not_go_into_one_tensor(checkpointer):
    checkpointer.save_checkpoint(1, {"model": tied(False)}, MEMORY)
    with pytest.raises(CheckpointError, match=r"0\.weight and model\.1\.weight are tied here"):
        checkpointer.restore({"model": tied()})


def test_wrappers_leave_no_trace_in_the_keys(checkpointer):
    def wrapped(seed):
        model = network(seed)
        model[0] = checkpoint_wrapper(torch.compile(model[0], backend="eager"))
        model[1] = torch.compile(checkpoint_wrapper(model[1]), backend="eager")
        model = torch.compile(nn.DataParallel(model), backend="eager")
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    state, plain, again = wrapped(0), job(1), wrapped(2)
    del plain["rng"]
    for parameter in state["model"].parameters():
        parameter.grad = torch.randn_like(parameter)
    state["optimizer"].step()
    checkpointer.save_checkpoint(1, state, MEMORY)
    checkpointer.restore(plain)
    checkpointer.save_checkpoint(2, plain, MEMORY)
    checkpointer.restore(again)
    assert_same(checkpointer.load_checkpoint(1), checkpointer.load_checkpoint(2))
    assert_same(contents(again), contents(state))


def test_a_submodule_that_is_merely_called_module_keeps_its_name(checkpointer):
    checkpointer.save_checkpoint(1, {"m": nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})}, MEMORY)
    assert list(checkpointer.load_checkpoint()["m"]) == ["module.weight"]


def test_a_loose_parameter_and_two_modules_with_the_same_names(checkpointer):
    def make():
        student, teacher, loose = nn.Linear(2, 2), nn.Linear(2, 2), nn.Parameter(torch.randn(2))
        optimizer = torch.optim.Adam([*teacher.parameters(), loose, *student.parameters()])
        return {"optimizer": optimizer, "student": student, "teacher": teacher}

    state, target = make(), make()
    for parameter in state["optimizer"].param_groups[0]["params"]:
        parameter.grad = torch.randn_like(parameter)
    state["optimizer"].step()
    checkpointer.save_checkpoint(1, state, MEMORY)
    checkpointer.restore(target)
    assert_same(contents(target), contents(state))
    names = ["teacher.weight", "teacher.bias", 2, "student.weight", "student.bias"]
    assert list(checkpointer.load_checkpoint()["optimizer"]["state"]) == names


def test_state_follows_names_when_the_parameters_come_in_another_order(checkpointer):
    state, target = job(0), job(1)
    target["optimizer"] = torch.optim.AdamW(list(target["model"].parameters())[::-1])
    run(state, 1)
    checkpointer.save_checkpoint(1, state, MEMORY)
    expected = run(state, 2)
    checkpointer.restore(target)
    assert run(target, 2) == expected


def test_plain_state_dicts_restore_into_live_objects(checkpointer):
    state, target = job(0), job(1)
    del target["rng"]
    run(state, 1)
    checkpointer.save_checkpoint(1, contents(state), MEMORY)
    checkpointer.restore(target)
    assert_same(contents(target), contents(state))


class Counting(nn.Linear):
    seen = ()

    def get_extra_state(self):
        return {"seen": torch.tensor(self.seen)}

    def set_extra_state(self, state):
        self.seen = state["seen"].tolist()


def test_extra_state_may_change_its_shape(checkpointer):
    model, target = Counting(1, 1), Counting(1, 1)
    model.seen = [1, 2, 3]
    checkpointer.save_checkpoint(1, model, MEMORY)
    checkpointer.restore(target)
    assert target.seen == [1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda model: model.__setitem__(3, nn.Linear(160, 5)),
            r"model\.3\.weight is float32 \[160, 160\].*\[5, 160\]",
        ),
        (lambda model: model[3].double(), r"model\.3\.weight is float32.*float64"),
        (lambda model: model.append(nn.Linear(1, 1)), r"lacks model\.4\.weight, model\.4\.bias"),
        (lambda model: model.pop(3), r"has model\.3\.weight, model\.3\.bias"),
    ],
    ids=["shape", "dtype", "missing", "unexpected"],
)
def test_a_model_that_does_not_fit_is_named_and_nothing_changes(checkpointer, change, message):
    state, model = job(0), network(1)
    run(state, 1)
    checkpointer.save_checkpoint(1, {**state, "epoch": 3}, MEMORY)
    change(model)
    target = {"epoch": 0, "model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=message):
        checkpointer.restore(target)
    assert_same(model.state_dict(), before)
    assert (target["epoch"], target["optimizer"].state) == (0, {})


def test_strict_false_lists_what_differs_and_restores_the_rest(checkpointer, folder):
    model, target = network(0), network(1)
    target.pop(3)
    target.add_module("head", nn.Linear(1, 1, bias=False))
    checkpointer.save_checkpoint(1, {"model": model}).wait()
    resumed = checkpointer.restore({"model": target, "new": 1}, strict=False)
    assert resumed.missing == ["model.head.weight", "new"]
    assert resumed.unexpected == ["model.3.weight", "model.3.bias"]
    assert_same(target[0].weight, model[0].weight)
    with pytest.raises(CheckpointError, match="float64"):
        flashckpt.load(folder, {"model": target.double()}, strict=False)
