import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, StateDictType

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError
from harness import run_ranks
from harness.states import assert_same
from sharded.layouts import (
    CPU,
    Block,
    Net,
    as_saved,
    build,
    fsdp1,
    gathered,
    grid,
    line,
    tensor_parallel,
    train,
    with_adam,
)

HALF = MixedPrecision(torch.float16, torch.float16, torch.float16)


def half_precision(seed, orig):
    model = fsdp1(Net(seed), mixed_precision=HALF, use_orig_params=orig)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


@pytest.mark.parametrize("orig", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.slow
def test_fp16_with_adam_on_eight_ranks_resumes_on_four_three_and_one(folder, orig):
    def first(rank):
        state = half_precision(0, orig)
        with Checkpointer(folder, keep_last=1) as checkpointer:
            for step in (1, 2, 3):
                train(state, step)
                checkpointer.save_checkpoint(step, state)
        return gathered(state)

    def resume(rank):
        with Checkpointer(folder) as checkpointer:
            for its_orig in (False, True):
                state = half_precision(1, its_orig)
                assert checkpointer.restore(state).step == 3
                assert_same(gathered(state), expected)
                assert torch.tensor(train(state, 4)).isfinite().all()

    expected = run_ranks(8, first)[0]
    assert all(entry["exp_avg"].isfinite().all() for entry in expected["state"].values())
    assert any(entry["exp_avg"].any() for entry in expected["state"].values())
    for ranks in (4, 3, 1):
        run_ranks(ranks, resume)


def variants():
    def checkpointed(model, orig):
        model = fsdp1(model, use_orig_params=orig)
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
        return model

    grad_op = ShardingStrategy.SHARD_GRAD_OP
    return {
        "one unit": lambda model, orig: FSDP(model, device_id=CPU, use_orig_params=orig),
        "checkpointed": checkpointed,
        "ignored": lambda model, orig: fsdp1(
            model, ignored_states=[model.embed.weight], use_orig_params=orig
        ),
        "half": lambda model, orig: fsdp1(model, mixed_precision=HALF, use_orig_params=orig),
        "grad op": lambda model, orig: fsdp1(model, sharding_strategy=grad_op, use_orig_params=orig),
        "no shard": lambda model, orig: fsdp1(
            model, sharding_strategy=ShardingStrategy.NO_SHARD, mixed_precision=HALF, use_orig_params=orig
        ),
    }


def test_each_way_to_wrap_has_the_plain_keys_and_rolls_back_even_after_a_forward_pass(folder):
    def job(rank):
        with Checkpointer(folder) as checkpointer:
            for orig in (False, True):
                for name, wrap in variants().items():
                    unsaved, state = (with_adam(wrap(Net(), orig)) for _ in range(2))
                    expected = train(unsaved, 1, 2, 3)
                    losses = train(state, 1)
                    checkpointer.save_checkpoint(1, state, MEMORY)
                    assert losses + train(state, 2, 3) == expected, (name, orig)
                    with torch.no_grad():  # the root keeps what this gathers
                        state["model"](torch.tensor([1]))
                    checkpointer.restore(state)
                    assert train(state, 2, 3) == expected[1:], (name, orig)
                    checkpointer.restore(with_adam(Net()))

    run_ranks(2, job)


class Convolutions(nn.Sequential):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 2, (2, 3)))
        self.to(memory_format=torch.channels_last)
        self.note = seed

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_channels_last_weights_extra_state_and_a_plain_root_are_exact(folder):
    def wrapped(seed, orig):
        return nn.ModuleDict({"inner": FSDP(Convolutions(seed), device_id=CPU, use_orig_params=orig)})

    def job(rank):
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, wrapped(7, False))
            checkpointer.restore(model := wrapped(8, True))
            checkpointer.save_checkpoint(2, model)
        assert_same(dict(model["inner"].state_dict()), expected)

    expected = dict(Convolutions(7).state_dict())
    run_ranks(3, job)
    for step in (1, 2):
        flashckpt.load(folder, plain := nn.ModuleDict({"inner": Convolutions(9)}), step=step)
        assert_same(dict(plain["inner"].state_dict()), expected)


def test_original_parameters_keep_their_groups_their_idleness_and_replaced_data(folder):
    def grouped(model):
        parameters = list(model.parameters())
        groups = [{"params": parameters[::2], "lr": 0.5}, {"params": parameters[1::2]}]
        return {"model": model, "optimizer": torch.optim.SGD(groups, lr=0.01, momentum=0.9)}

    def frozen(seed):
        model = Net(seed)
        model.blocks["1"].up.requires_grad_(False)
        return model

    def rebind(model):
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5

    def job(rank):
        state, resumed = (grouped(fsdp1(frozen(seed), use_orig_params=True)) for seed in (0, 1))
        for each in (state, resumed):
            train(each, 1)
            rebind(each["model"])
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, state)
            checkpointer.restore(resumed)
        assert_same(gathered(resumed), expected := gathered(state))
        return expected

    expected = run_ranks(3, job)[0]
    assert "blocks.1.up.weight" not in expected["state"]
    flashckpt.load(folder, plain := grouped(frozen(2)))
    assert_same(gathered(plain), expected)


def test_the_members_of_a_flat_parameter_get_steps_of_their_own(folder):
    def job(rank):
        train(state := build("fsdp1"), 1)
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, state)

    run_ranks(2, job)
    flashckpt.load(folder, plain := with_adam(Net()))
    train(plain, 2)
    assert {entry["step"].item() for entry in plain["optimizer"].state.values()} == {2}


def test_state_that_a_flat_parameter_cannot_hold_is_refused_by_key(folder):
    def plain(change, optimizer=torch.optim.AdamW):
        model = Net()
        train(state := {"model": model, "optimizer": optimizer(model.parameters())}, 1)
        change(state["optimizer"].state, model.blocks["2"].up.bias)
        return state

    def job(rank):
        faults = {
            r"blocks\.2\.up\.bias is no state.*use_orig_params=True": plain(dict.pop),
            r"blocks\.2\.up\.bias\.step is not the same as": plain(lambda state, p: state[p]["step"].add_(1)),
            r"blocks\.0\.up\.bias is other state": plain(lambda *_: None, torch.optim.Adafactor),
        }
        before = copy.deepcopy(gathered(state := build("fsdp1", seed=1))["model"])
        with Checkpointer(folder) as checkpointer:
            for message, saved in faults.items():
                checkpointer.save_checkpoint(1, saved, MEMORY)
                with pytest.raises(CheckpointError, match=message):
                    checkpointer.restore(state)
            with FSDP.summon_full_params(state["model"]), pytest.raises(CheckpointError, match="summon_full"):
                checkpointer.save_checkpoint(2, state)
            over_tp = FSDP(
                tensor_parallel(Net(), grid()["inner"]),
                device_mesh=grid()["outer"],
                device_id=CPU,
                use_orig_params=True,
            )
            with pytest.raises(CheckpointError, match="wraps tensor-parallel parameters"):
                checkpointer.save_checkpoint(2, over_tp)
        assert_same(gathered(state)["model"], before)

    run_ranks(2, job)


@pytest.mark.parametrize("over_mesh", [False, True], ids=["ShardedTensor", "DTensor"])
def test_a_sharded_state_dict_and_the_live_model_restore_into_each_other(folder, over_mesh):
    def wrapped(seed):
        model = fsdp1(Net(seed), **({"device_mesh": line()} if over_mesh else {}))
        FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        return model

    def job(rank):
        warnings.simplefilter("ignore", FutureWarning)
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, {"model": wrapped(0).state_dict()}, MEMORY)
            checkpointer.restore(live := {"model": wrapped(1)})
            checkpointer.save_checkpoint(2, live, MEMORY)
            checkpointer.restore(state := {"model": (model := wrapped(2)).state_dict()})
            model.load_state_dict(state["model"])
            checkpointer.save_checkpoint(3, with_adam(model))

    run_ranks(2, job)
    assert_same(as_saved(flashckpt.load(folder)), gathered(with_adam(Net(0))))
