"""Two ranks share one GPU through gloo, so that one device is enough."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecision
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import flashckpt
from flashckpt import Checkpointer
from harness import run_ranks
from harness.states import assert_same
from sharded.layouts import Net, as_saved, fsdp1, fsdp2, gathered, train, with_adam
from sharded.partitions import counting

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")
HALF = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)


def gpus():
    """On torch 2.9 `init_device_mesh` would make an NCCL group, which refuses two ranks on one GPU."""
    return DeviceMesh.from_group(torch.distributed.group.WORLD, "cuda")


WRAPPERS = {
    "fsdp1": lambda model: fsdp1(model, GPU, mixed_precision=HALF),
    "fsdp1-orig": lambda model: fsdp1(model, GPU, mixed_precision=HALF, use_orig_params=True),
    "fsdp1-offload": lambda model: fsdp1(model, GPU, cpu_offload=CPUOffload(True), use_orig_params=True),
    "fsdp2": lambda model: fsdp2(model, gpus()),
    "fsdp2-offload": lambda model: fsdp2(model, gpus(), offload_policy=CPUOffloadPolicy()),
}


def resume(rank, folder, layout, overlap):
    torch.cuda.set_device(GPU)
    state, resumed = (with_adam(WRAPPERS[layout](Net(seed))) for seed in (0, 1))
    train(state, 1, device=GPU)
    with Checkpointer(folder, overlap=overlap) as checkpointer:
        checkpointer.save_checkpoint(1, state)
        expected = train(state, 2, 3, device=GPU)
        checkpointer.restore(resumed)
    assert train(resumed, 2, 3, device=GPU) == expected


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layout", WRAPPERS)
def test_fsdp_on_a_gpu_resumes_bit_for_bit_and_loads_on_the_cpu(folder, layout, overlap):
    run_ranks(2, resume, folder, layout, overlap)
    flashckpt.load(folder, plain := with_adam(Net(2)))
    assert_same(gathered(plain), as_saved(flashckpt.load(folder)))


def rows_to_columns(rank, folder):
    torch.cuda.set_device(GPU)
    whole = counting((1001, 300))
    rows = distribute_tensor(whole, gpus(), [_StridedShard(0, split_factor=3)], src_data_rank=None)
    columns = distribute_tensor(-whole, gpus(), [Shard(1)], src_data_rank=None)
    with Checkpointer(folder) as checkpointer:
        checkpointer.save_checkpoint(1, {"w": rows})
        checkpointer.restore({"w": columns})
    assert_same(columns.to_local().cpu(), whole.chunk(2, 1)[rank])


def test_strided_rows_on_a_gpu_restore_into_columns(folder):
    run_ranks(2, rows_to_columns, folder)
