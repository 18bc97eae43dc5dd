import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import flashckpt
from flashckpt import Checkpointer
from harness import KILLED, die, run_ranks
from harness.states import assert_same

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(name, *arguments):
    """As `torchrun` would, in a rank that has its process group already."""
    sys.argv = [name, *map(str, arguments)]
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_the_fsdp_example_goes_on_with_other_ranks_and_the_other_fsdp(folder):
    def first(rank):
        example = run_script("fsdp_resharding.py", "--folder", folder / "broken", "--steps", 2)
        return example["train"](folder / "unbroken", 4, 2)

    def second(rank):
        return runpy.run_path(str(EXAMPLES / "fsdp_resharding.py"))["train"](folder / "broken", 4, 1)

    unbroken = run_ranks(2, first)[0]
    assert run_ranks(3, second)[0] == pytest.approx(unbroken[2:], rel=1e-5)


def shards(state):
    kept, found = state["optimizer"].state, {}
    for name, parameter in state["model"].named_parameters():
        for key, tensor in {"value": parameter, **kept[parameter]}.items():
            found[name, key] = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()
    return found


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.long)])
@pytest.mark.slow
def test_qwen3_moe_with_expert_parallel_resumes_bit_for_bit_from_memory_and_from_disk(folder, ranks):
    def first(rank):
        example = run_script("mixture_of_experts.py", "--folder", folder / "disk", "--steps", 2)
        with Checkpointer(folder / "unbroken") as checkpointer:
            _, losses = example["train"](checkpointer, state := example["build"](2), 4)
        experts = state["model"].model.layers[0].mlp.experts.down_proj
        assert isinstance(state["model"].lm_head.weight, DTensor)
        assert "ep" in experts.device_mesh.mesh_dim_names and len(experts.to_local()) == 8 // ranks
        torch.save((losses, shards(state)), folder / f"{rank}.pt")
        example["train"](
            checkpointer := Checkpointer(folder / "memory", rescue=False), example["build"](2), 2
        )
        checkpointer.wait()
        die()

    def second(rank):
        example = runpy.run_path(str(EXAMPLES / "mixture_of_experts.py"))
        losses, expected = torch.load(folder / f"{rank}.pt")
        for source in ("memory", "disk"):
            with Checkpointer(folder / source) as checkpointer:
                resumed, later = example["train"](checkpointer, state := example["build"](2), 4)
            assert (resumed.step, resumed.source, later) == (2, source, losses[2:])
            assert_same(shards(state), expected)
        flashckpt.load(folder / "disk", other := example["build"](4 if ranks == 4 else 1))
        for one, two in zip(other["model"].parameters(), state["model"].parameters(), strict=True):
            assert_same(one.full_tensor().detach(), two.full_tensor().detach())
        return losses

    assert run_ranks(ranks, first) == [KILLED] * ranks
    assert len({tuple(losses) for losses in run_ranks(ranks, second)}) == ranks
