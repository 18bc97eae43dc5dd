from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _world
from torch.distributed.tensor import Shard, distribute_tensor

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointWarning
from harness import run_ranks
from harness.states import assert_same
from sharded.layouts import LAYOUTS, Net, as_saved, build, gathered, train, with_adam

NAMES = list(LAYOUTS)
ON_THREE = ["ddp", "zero", "fsdp1", "fsdp1-orig", "fsdp2", "tp", "pipeline"]


def assert_restores(checkpointer, layout, expected, source):
    state = build(layout, seed=1)
    assert checkpointer.restore(state).source == source
    assert_same(gathered(state), expected, f"{layout} from {source}")
    return state


def assert_stock_dcp_loads(step_folder, layout, expected):
    state = build(layout, seed=2)
    model, kept, moments = state["model"], state["optimizer"].state, {}
    for name, parameter in model.named_parameters():
        blanks = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        moments[name] = kept[parameter] = {"step": torch.zeros(()), **blanks}
    dcp.load({"model": model.state_dict(), "optimizer": {"state": moments}}, checkpoint_id=step_folder)
    assert_same(gathered(state), expected, f"{layout} through dcp.load")


def collectives():
    """How many this rank has run, on any thread and in any group: the backends number them."""
    return sum(group._get_sequence_number_for_group() for group in _world.pg_map)


def pairs(rank, folder, source, from_memory, from_disk):
    train(state := build(source), 1)
    with Checkpointer(folder) as checkpointer:
        before = collectives()
        checkpointer.save_checkpoint(1, state, MEMORY)
        checkpointer.save_checkpoint(2, state, DISK).wait()
        dist.barrier()
        assert collectives() == before + 1, source
        expected = gathered(state)
        assert checkpointer.restore(resumed := build(source, seed=1)).source == "memory"
        assert train(resumed, 2, 3) == train(state, 2, 3), source
        for target in from_memory:
            assert_restores(checkpointer, target, expected, "memory")
    with Checkpointer(folder) as checkpointer:
        for target in from_disk:
            assert_restores(checkpointer, target, expected, "disk")
    assert_stock_dcp_loads(folder / "step-2", "tp" if source == "fsdp2" else "fsdp2", expected)
    return expected


def assert_plain_model_loads(folder, expected):
    flashckpt.load(folder, state := with_adam(Net(seed=3)))
    assert_same(gathered(state), expected, folder.name)
    staged = pytest.warns(CheckpointWarning, match=r"param_groups\.0\.params")
    with staged if "pipeline" in folder.name else nullcontext():
        assert_same(as_saved(flashckpt.load(folder)), expected, folder.name)
    assert state["model"].head.weight is state["model"].embed.weight


@pytest.mark.slow
def test_each_layout_saves_with_no_collective_and_restores_into_itself_another_and_a_plain_model(folder):
    def job(rank):  # one for all, because a process's first use of DTensor costs more than the rest
        found = {}
        for at, source in enumerate(NAMES):
            other = [NAMES[at - 5]]
            found[source] = pairs(rank, folder / source, source, other * (at % 2), other * (1 - at % 2))
        return None if rank else found

    for source, expected in run_ranks(4, job)[0].items():
        assert_plain_model_loads(folder / source, expected)


@pytest.mark.long
@pytest.mark.parametrize("source", NAMES)
def test_every_layout_restores_into_every_other(folder, source):
    assert_plain_model_loads(folder / source, run_ranks(4, pairs, folder / source, source, NAMES, NAMES)[0])


def test_in_the_same_layout_a_node_needs_nothing_of_the_others(folder, nodes):
    def job(rank):
        with Checkpointer(folder, rescue=False) as checkpointer:
            for layout in ("zero", "fsdp1", "fsdp1-orig", "fsdp1-hybrid-orig", "pipeline"):
                state, resumed = build(layout), build(layout, seed=1)
                for steps in ((), (1,)):
                    train(state, *steps)
                    aside = {"aside": distribute_tensor(torch.ones(3), DeviceMesh("cpu", [3]), [Shard(0)])}
                    checkpointer.save_checkpoint(len(steps), state | aside, MEMORY)
                    assert checkpointer.restore(resumed | aside).source == "memory"
                assert train(resumed, 2, 3) == train(state, 2, 3), layout

    one, other = nodes(2)
    run_ranks([one, other, one, other], job)
    assert not list(folder.glob("step-*"))


def test_overlapped_saves_of_sharded_layouts_hold_the_state_at_the_call(folder):
    def job(rank):
        with Checkpointer(folder, overlap=True, rescue=False) as checkpointer:
            for layout in ("zero", "fsdp1", "fsdp1-orig", "fsdp2"):
                train(state := build(layout), 1)
                expected = gathered(state)
                checkpointer.save_checkpoint(1, state, MEMORY)
                train(state, 2, 3)
                checkpointer.wait()
                assert_restores(checkpointer, layout, expected, "memory")

    run_ranks(2, job)


def save_each(rank, folder, layouts):
    found = {}
    for layout in layouts:
        state = build(layout)
        train(state, 1)
        with Checkpointer(folder / layout) as checkpointer:
            checkpointer.save_checkpoint(1, state)
        found[layout] = gathered(state)
    return found


def restore_each(rank, folder, expected, targets):
    for source, layouts in targets.items():
        with Checkpointer(folder / source) as checkpointer:
            for layout in layouts:
                train(assert_restores(checkpointer, layout, expected[source], "disk"), 2)


@pytest.mark.parametrize(
    ("ranks", "targets"),
    [
        (2, {"zero": ["zero", "fsdp1"], "pipeline": ["pipeline"], "fsdp1-orig": ["fsdp2", "tp"]}),
        pytest.param(4, dict.fromkeys(NAMES, ON_THREE), marks=pytest.mark.long),
    ],
    ids=["two", "four"],
)
def test_layouts_restore_on_three_ranks(folder, ranks, targets):
    expected = run_ranks(ranks, save_each, folder, list(targets))[0]
    run_ranks(3, restore_each, folder, expected, targets)
