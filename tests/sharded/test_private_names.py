"""What `flashckpt.torch_private` assumes of torch's insides, and that no other module assumes anything."""

import ast
import importlib
from pathlib import Path

import pytest
import torch
from torch.distributed import _shard
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp._common_utils import HandleTrainingState, clean_tensor_name
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import flashckpt
from flashckpt.torch_private import checks, distributed, fsdp1, loaders, modules, optimizers
from harness import run_ranks
from sharded import layouts

LAZY_CLASSES = [
    value
    for module in (distributed, fsdp1, loaders, modules, optimizers)
    for value in vars(module).values()
    if isinstance(value, checks.LazyClass)
]
PACKAGE = Path(flashckpt.__file__).parent
PRIVATE_MODULES = ("torch_private/", "integrations/private/", "launcher/elastic.py")
NOT_PRIVATE = {
    "_replace",
    "_make",
    "_asdict",
    "_fields",
    "_field_defaults",
    "_exit",
    "_getframe",
    "_run_module_as_main",
}  # of Python itself


@pytest.mark.parametrize("lazy", LAZY_CLASSES, ids=lambda lazy: lazy.name)
def test_each_optional_class_is_where_it_is_looked_for(lazy):
    found = getattr(importlib.import_module(lazy.module), lazy.name)
    assert lazy.if_imported() == (found,)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda: checks.require(torch.Tensor, "_version", "_gone"),
        lambda: checks.require_used_by(torch.optim.Optimizer.__init__, "_gone"),
        lambda: checks.LazyClass("torch.distributed._gone", "Class"),
        lambda: checks.LazyClass("torch.nn", "_gone").if_imported(),
    ],
)
def test_a_missing_name_fails_loudly_and_names_the_versions_that_work(look_up):
    with pytest.raises(ImportError, match=r"needs .*_gone.*works with torch 2\.9 to"):
        look_up()


def test_no_other_module_uses_a_private_name_of_a_library():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        name, nodes = str(path.relative_to(PACKAGE)), list(ast.walk(ast.parse(path.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        used = {
            node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")
        }
        used |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "._" in node.module}
        if not name.startswith(PRIVATE_MODULES) and (private := used - own - NOT_PRIVATE):
            found[name] = private
    assert found == {}


def check_dtensor():
    placements = (_StridedShard(0, split_factor=2),)
    tensor = distribute_tensor(torch.arange(8), layouts.line(), placements, src_data_rank=None)
    spec = tensor._spec
    assert (spec.mesh, spec.placements, spec.shape) == (layouts.line(), placements, (8,))
    assert tensor._local_tensor.tolist() in ([0, 1, 4, 5], [2, 3, 6, 7])
    assert [type(p).__name__ for p in (*placements, Shard(0), Replicate())] == [
        "_StridedShard",
        "Shard",
        "Replicate",
    ]
    (order,) = distribute_tensor(torch.ones(2, 2), layouts.line(), [Shard(1)])._spec.shard_order
    assert (order.tensor_dim, order.mesh_dims) == (1, (0,))
    chunked = _shard.sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    assert _shard._shard_tensor(torch.ones(2), chunked)._process_group.size() == 2


def check_fsdp1(rank, original):
    precision = MixedPrecision(buffer_dtype=torch.float16)
    root = layouts.fsdp1(net := layouts.Net(), use_orig_params=original, mixed_precision=precision)
    handle, flat = root._handle, root._handle.flat_param
    assert root._modules[fsdp1.WRAPPED_CHILD] is net
    assert list(net._parameters) == ([] if original else [fsdp1.FLAT_PARAMETER])
    assert (flat._params is not None) == original
    assert fsdp1.any_managed([net.embed]) and "_is_flat_param" in vars(flat)
    assert all("_fsdp_flattened" in vars(parameter) for parameter in flat._params or ())
    assert [info[:2] for info in flat._param_infos] == [("weight", net.embed)]
    assert [info[:2] + info[3:5] for info in flat._shared_param_infos] == [
        ("weight", net.head, "weight", net.embed)
    ]
    assert (list(flat._shapes), list(flat._strides), list(flat._param_extensions)) == (
        [(5, 70)],
        [(70, 1)],
        [None],
    )
    (info,) = flat._shard_param_infos
    assert (info.in_shard, info.offset_in_shard, info.numel_in_shard) == (True, 0, 175)
    assert info.intra_param_start_idx == 175 * rank
    assert (handle._sharding_strategy.name, handle.uses_sharded_strategy) == ("FULL_SHARD", True)
    assert (handle._skipped_use_sharded_views, handle._prefetched) == (False, False)
    assert handle._training_state is HandleTrainingState.IDLE is not HandleTrainingState.SUMMON_FULL_PARAMS
    assert root._buffer_name_to_orig_dtype == {
        clean_tensor_name(f"{fsdp1.WRAPPED_CHILD}.scale"): torch.float32
    }
    assert [len(vars(root)[name]) for name in fsdp1.HOOKS] == [1] * 4
    with fsdp1.without_gathering_hooks([root]):
        assert not any(vars(root)[name] for name in fsdp1.HOOKS)
    assert not hasattr(flat, "_local_shard")
    root(torch.tensor([0])).sum().backward()
    assert flat._local_shard.data_ptr() == flat.data_ptr()


def test_dtensor_sharded_tensor_and_fsdp1_keep_what_is_read_of_them():
    def job(rank):
        check_dtensor()
        for original in (False, True):
            check_fsdp1(rank, original)
        hybrid = layouts.LAYOUTS["fsdp1-hybrid"](layouts.Net())
        assert "HYBRID" in hybrid._handle._sharding_strategy.name and hybrid._inter_node_pg.size() == 1

    run_ranks(2, job)
