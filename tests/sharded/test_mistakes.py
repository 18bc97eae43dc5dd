"""Ways to hand over a sharded state that look right, and must never give a wrong restore in silence."""

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from flashckpt import MEMORY, Checkpointer, CheckpointError, CheckpointWarning
from harness import run_ranks
from harness.states import assert_same
from sharded.layouts import Net, build, fsdp1, gathered, stage, train, with_adam


def test_a_module_from_inside_an_fsdp1_wrapper_is_refused_unless_it_is_whole(folder):
    def job(_):
        with Checkpointer(folder, rescue=False) as ckpt:
            ckpt.save_checkpoint(0, {"model": Net()}, MEMORY)
            for layout in ("fsdp1", "fsdp1-orig"):
                model = (state := build(layout))["model"]
                evaluate = torch.no_grad()(lambda model=model: model(torch.tensor([1])))
                for before in (lambda: None, lambda state=state: train(state, 1), evaluate):
                    before()
                    for inner in (model.module, model.embed):
                        with pytest.raises(CheckpointError, match="Put the wrapper in the state"):
                            ckpt.restore({"model": inner})
                with pytest.raises(CheckpointError, match="Put the wrapper in the state"):
                    ckpt.save_checkpoint(1, {"model": model.module}, MEMORY)
            model = build("fsdp1-orig")["model"]
            with FSDP.summon_full_params(model):
                ckpt.save_checkpoint(2, {"embed": model.embed}, MEMORY)
            assert_same(ckpt.load_checkpoint()["embed"]["weight"], Net().embed.weight.detach())

    run_ranks(2, job)


def test_fsdp1s_optimizer_is_never_matched_by_position(folder):
    def job(_):
        train(flat := build("fsdp1"), 1)
        train(plain := with_adam(Net()), 1)
        with Checkpointer(folder, rescue=False) as ckpt:
            for saved, live in (
                (flat, {"optimizer": plain["optimizer"]}),
                ({"optimizer": plain["optimizer"]}, flat),
            ):
                ckpt.save_checkpoint(1, saved, MEMORY)
                with pytest.raises(CheckpointError, match="only by position, and FSDP1"):
                    ckpt.restore(live, strict=False)
            flat["optimizer"].add_param_group({"params": [loose := torch.ones(3, requires_grad=True)]})
            flat["optimizer"].state[loose]["seen"] = torch.tensor(7)
            ckpt.save_checkpoint(2, flat, MEMORY)
            flat["optimizer"].state.clear()
            ckpt.restore(flat)
            assert flat["optimizer"].state[loose]["seen"] == 7  # it has no name on either side

    run_ranks(2, job)


def test_a_fresh_optimizers_state_dict_beside_a_sharded_model_warns(folder):
    def job(_):
        train(state := build("fsdp2"), 1)
        with Checkpointer(folder, rescue=False) as ckpt:
            ckpt.save_checkpoint(1, {**state, "optimizer": state["optimizer"].state_dict()}, MEMORY)
            fresh = build("fsdp2", seed=1)
            with pytest.warns(CheckpointWarning, match="optimizer is a fresh optimizer's state_dict"):
                ckpt.restore({**fresh, "optimizer": fresh["optimizer"].state_dict()})
            ckpt.restore(fresh)
            assert_same(gathered(fresh), gathered(state))

    run_ranks(2, job)


def test_the_live_parameters_keep_their_labels_in_another_layout(folder):
    def labelled(model):
        return {"model": model, "optimizer": torch.optim.Adam(model.named_parameters())}

    def job(_):
        train(state := labelled(fsdp1(Net())), 1)
        with Checkpointer(folder, rescue=False) as ckpt:
            ckpt.save_checkpoint(1, state, MEMORY)
            ckpt.restore(plain := labelled(Net(1)))
        assert plain["optimizer"].param_groups[0]["param_names"] == list(dict(Net().named_parameters()))

    run_ranks(2, job)


def test_stages_that_change_ranks_are_told_that_their_settings_do_not(folder):
    def job(rank):
        train(state := with_adam(stage(Net(), rank, 2), lr=0.1 + rank), 1)
        with Checkpointer(folder, rescue=False) as ckpt:
            ckpt.save_checkpoint(1, state, MEMORY)
            with pytest.warns(CheckpointWarning, match=r": optimizer\.param_groups\.0\.lr\.$"):
                ckpt.restore(with_adam(stage(Net(), 1 - rank, 2)))

    run_ranks(2, job)
