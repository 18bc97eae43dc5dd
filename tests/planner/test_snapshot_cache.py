"""A steady save repeats no walk, and no change hides behind that."""

import gc
import random
import weakref

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecision
from torch.nn.parallel import DistributedDataParallel

from flashckpt import MEMORY, Checkpointer, RngState, UnsupportedValueError
from flashckpt.adapters.module import ModuleAdapter
from flashckpt.adapters.optimizer import OptimizerAdapter
from flashckpt.save.planner.layout import Layout
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.save.planner.snapshot_cache import SnapshotCache
from flashckpt.save.staging.deferral import Deferral
from flashckpt.save.staging.slot_copy import SlotCopy
from flashckpt.session.agent_client import AgentClient
from harness import run_ranks
from harness.states import assert_same, network, train
from planner.changes import CHANGES
from sharded import layouts

SLOW_STEPS = [
    (ModuleAdapter, "_add_entries"),
    (OptimizerAdapter, "_add_states"),
    (Layout, "__init__"),
    (Deferral, "__init__"),
    (SlotCopy, "__init__"),
    (AgentClient, "reserve"),
]


def record_slow_steps(patch=setattr):
    """Returns a list that gets the name of each step that a steady save should not take."""
    taken = []

    def recording(owner, name, original):
        return lambda *given, **options: (
            taken.append(f"{owner.__name__}.{name}"),
            original(*given, **options),
        )[1]

    for owner, name in SLOW_STEPS:
        patch(owner, name, recording(owner, name, getattr(owner, name)))
    return taken


def trainee():
    model = torch.nn.Sequential(network(width=8), network(width=8))
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, width=8)
    optimizer.zero_grad()
    return model, optimizer


def assert_holds_the_state_dicts(saved, model, optimizer):
    expected = model.state_dict()
    assert_same(dict(saved["model"]), dict(expected))
    assert dict(getattr(saved["model"], "_metadata", {})) == dict(expected._metadata)

    expected = optimizer.state_dict()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    name_of = [names.get(id(parameter), position) for position, parameter in enumerate(parameters)]
    expected["state"] = {name_of[position]: state for position, state in sorted(expected["state"].items())}
    for group in expected["param_groups"]:
        group["params"] = [name_of[position] for position in group.pop("params")]
    assert_same(saved["optimizer"], expected)
    assert repr(saved["optimizer"]["param_groups"]) == repr(expected["param_groups"])  # tells 0.0 from -0.0


@pytest.mark.filterwarnings("ignore:overlap=True cannot")
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 100))]
)
def test_every_save_equals_state_dict_whatever_has_changed_since_the_last(folder, monkeypatch, seed):
    rng, slow_steps, unwalked = random.Random(seed), record_slow_steps(monkeypatch.setattr), 0
    torch.manual_seed(seed)
    with Checkpointer(folder, overlap=bool(seed % 2), rescue=False) as ckpt:

        def save_and_compare():
            slow_steps.clear()
            ckpt.save_checkpoint(1, state, MEMORY).wait()
            assert_holds_the_state_dicts(ckpt.load_checkpoint(), model, optimizer)
            return "ModuleAdapter._add_entries" not in slow_steps

        for number, make_change in enumerate(rng.sample(CHANGES * 2, 2 * len(CHANGES))):
            if number % 8 == 0:
                model, optimizer = trainee()
                state = dict(rng.sample([("model", model), ("optimizer", optimizer), ("step", 0)], 3))
                save_and_compare()
            unwalked += save_and_compare()  # so that the change meets a warm cache
            undo = make_change(rng, model, optimizer)
            save_and_compare()
            if undo:
                undo()
                save_and_compare()
    assert unwalked > len(CHANGES) // 2


def ddp_with_activation_checkpointing(model):
    model.blocks["1"] = checkpoint_wrapper(model.blocks["1"])
    return DistributedDataParallel(model)


HALF = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
WRAPPERS = {
    "plain": lambda model: model,
    "ddp": ddp_with_activation_checkpointing,
    "fsdp1": lambda model: layouts.fsdp1(model, mixed_precision=HALF),
    "fsdp1 with originals": lambda model: layouts.fsdp1(model, use_orig_params=True),
    "fsdp2": lambda model: layouts.fsdp2(model, layouts.line()),
}


def test_a_steady_save_takes_no_slow_step_and_resumes_exactly_under_each_wrapper(tmp_path):
    def job(rank):
        slow_steps = record_slow_steps()
        for name, wrap in WRAPPERS.items():
            for overlap in (False, True):
                state, resumed = (
                    {**layouts.with_adam(wrap(layouts.Net(n))), "rng": RngState()} for n in (0, 1)
                )
                with Checkpointer(tmp_path / f"{name} {overlap}", overlap=overlap, rescue=False) as ckpt:
                    for step in range(1, 6):
                        layouts.train(state, step)
                        slow_steps.clear()
                        ckpt.save_checkpoint(step, state, MEMORY)
                        ckpt.wait()
                        assert step < 4 or not slow_steps, (name, overlap, slow_steps)
                    ckpt.restore(resumed)
                assert layouts.train(resumed, 6, 7) == layouts.train(state, 6, 7), name

    run_ranks(2, job)


def test_under_each_wrapper_a_cached_snapshot_equals_a_new_one_after_any_change():
    def local(tensor):
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    def replace_data(rng, state):
        parameter = rng.choice(list(state["model"].parameters()))
        if type(parameter) is torch.nn.Parameter and not hasattr(parameter, "_local_shard"):
            parameter.data = torch.rand_like(parameter)

    def replace_state(rng, state):
        if states := list(state["optimizer"].state.values()):
            values = rng.choice(states)
            key = rng.choice(list(values))
            values[key] = values[key] + 1

    def replace_buffer(rng, state):
        module, name = rng.choice([(m, name) for m in state["model"].modules() for name in m._buffers])
        setattr(module, name, getattr(module, name) * 1.01)

    def evaluate(rng, state):
        with torch.no_grad():
            state["model"](torch.tensor([0]))

    changes = [
        replace_data,
        replace_state,
        replace_buffer,
        evaluate,
        lambda rng, state: [local(parameter).data.mul_(0.5) for parameter in state["model"].parameters()],
        lambda rng, state: layouts.train(state, 1),
        lambda rng, state: state["optimizer"].state.clear(),
        lambda rng, state: None,
    ]

    def job(rank):
        for name, wrap in WRAPPERS.items():
            rng, state, cache = random.Random(name), layouts.with_adam(wrap(layouts.Net())), SnapshotCache()
            for make_change in rng.sample(changes * 5, 5 * len(changes)):
                make_change(rng, state)
                with torch.no_grad():
                    cached, new = (Snapshot(state, allow_pickle=False, cache=each) for each in (cache, None))
                assert cached.signature == new.signature, name
                assert_same([tensor.detach() for tensor in cached.tensors], [t.detach() for t in new.tensors])

    run_ranks(2, job)


def test_the_cache_keeps_no_tensor_alive_between_saves(folder):
    model, optimizer = trainee()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        for step in range(3):
            ckpt.save_checkpoint(step, {"model": model, "optimizer": optimizer}, MEMORY)
        ckpt.wait()
        weight = model[0][0].weight
        alive = [weakref.ref(thing) for thing in (model, weight, optimizer.state[weight]["exp_avg"])]
        del model, optimizer, weight
        gc.collect()
        assert [reference() for reference in alive] == [None] * 3


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize(
    "spoil",
    [
        torch.Tensor.to_mkldnn,
        lambda tensor: tensor.to("meta"),
        lambda tensor: torch.nested.nested_tensor([tensor]),
        lambda tensor: (tensor.untyped_storage().resize_(0), tensor)[1],
    ],
)
def test_a_tensor_that_can_no_longer_be_saved_is_refused_by_its_key(folder, spoil):
    model, _ = trainee()
    with Checkpointer(folder, rescue=False) as ckpt:
        for step in range(2):
            ckpt.save_checkpoint(step, {"model": model}, MEMORY)
        model[1][1].running_var = spoil(model[1][1].running_var)
        with pytest.raises(UnsupportedValueError, match=r"model\.1\.1\.running_var"):
            ckpt.save_checkpoint(2, {"model": model}, MEMORY)
