"""One small model under every kind of parallelism, and its whole state as torch itself gathers it."""

import copy
import warnings
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from harness.states import assert_same

WIDTH, WORDS, BLOCKS = 70, 5, 4
CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.gate = nn.Parameter(torch.randn(1, WIDTH))

    def forward(self, x):
        return x + self.gate * self.down(self.up(x).relu())


class Net(nn.Module):
    """Its tied weights leave some ranks no rows, and its first block's are large enough to share out."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({str(n): Block(12 if n else 252) for n in range(BLOCKS)})
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(3))

    def forward(self, words):
        x = self.embed(words) if self.embed else torch.ones(len(words), WIDTH)
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def line():
    return mesh(dist.get_world_size())


def grid():
    return mesh(dist.get_world_size() // 2, 2)


def fsdp1(model, device_id=CPU, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of NO_SHARD, on which a world of one falls back
        return FSDP(model, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=device_id, **options)


def fsdp2(model, over, **options):
    for block in model.blocks.values():
        fully_shard(block, mesh=over, **options)
    return fully_shard(model, mesh=over, **options)


def tensor_parallel(model, over):
    for block in model.blocks.values():
        parallelize_module(block, over, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def stage(model, number, stages):
    """The tied ends stay together, on the first stage."""
    for n in range(BLOCKS):
        if n * stages // BLOCKS != number:
            del model.blocks[str(n)]
    if number:
        model.embed = model.head = None
    return model


def _hybrid(model, **options):
    groups = grid().get_group("inner"), grid().get_group("outer")
    return fsdp1(model, sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=groups, **options)


LAYOUTS = {
    "ddp": DistributedDataParallel,
    "zero": DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1-orig": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp1-hybrid": _hybrid,
    "fsdp1-hybrid-orig": lambda model: _hybrid(model, use_orig_params=True),
    "fsdp1-no-shard": lambda model: fsdp1(
        model, sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True
    ),
    "fsdp2": lambda model: fsdp2(model, line()),
    "hsdp": lambda model: fsdp2(model, grid()),
    "tp": lambda model: tensor_parallel(model, line()),
    "fsdp2-tp": lambda model: fsdp2(tensor_parallel(model, grid()["inner"]), grid()["outer"]),
    "pipeline": lambda model: stage(model, dist.get_rank(), dist.get_world_size()),
    "pipeline-fsdp2": lambda model: fsdp2(stage(model, grid().get_local_rank("inner"), 2), grid()["outer"]),
}


def with_adam(model, **options):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False, **options)}


def build(layout, seed=0):
    model = LAYOUTS[layout](Net(seed))
    if layout == "zero":
        return {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)}
    return with_adam(model)


def train(state, *steps, device=CPU):
    """Every rank has the same batches, as tensor parallel needs."""
    losses = []
    for step in steps:
        words = torch.randint(WORDS, (6,), generator=torch.Generator().manual_seed(step))
        state["optimizer"].zero_grad()
        loss = state["model"](words.to(device)).float().tanh().square().mean()
        loss.backward()
        state["optimizer"].step()
        losses.append(loss.item())
    return losses


def gathered(state):
    """The weights and the optimizer's state by name, from all ranks, with no help from flashckpt."""
    model, optimizer = state["model"], state["optimizer"]
    if isinstance(model, FSDP):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            weights = dict(model.state_dict())
            if model._use_orig_params:
                return _whole({"model": weights, "state": _joined(model, optimizer, weights)})
            return _whole({"model": weights, "state": FSDP.optim_state_dict(model, optimizer)["state"]})
    model = getattr(model, "module", model)
    weights, kept = dict(model.state_dict()), getattr(optimizer, "optim", optimizer).state
    found = _whole(
        {"model": weights, "state": {n: kept[p] for n, p in model.named_parameters() if p in kept}}
    )
    is_stage = isinstance(model, Net) and len(model.blocks) < BLOCKS
    if not (is_stage or isinstance(optimizer, ZeroRedundancyOptimizer)):
        return found
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, found)
    for other in everyone:
        for part, entries in other.items():
            for name, value in entries.items():
                assert_same(found[part].setdefault(name, value), value, name)
    return _whole(found)


def _joined(model, optimizer, weights):
    """With `use_orig_params` on the CPU, `FSDP.optim_state_dict` gathers all moments into one buffer."""
    ranges = [
        {
            name.replace("_fsdp_wrapped_module.", ""): _whole(optimizer.state[parameter])
            for name, parameter in model.named_parameters()
            if parameter in optimizer.state and parameter.numel()
        }
    ]
    if model.sharding_strategy is not ShardingStrategy.NO_SHARD:
        ranges *= model.process_group.size()
        dist.all_gather_object(ranges, ranges[0], model.process_group)
    return {
        name: {
            key: torch.cat([r[name][key] for r in ranges if name in r]).view_as(weights[name])
            if value.ndim
            else value
            for key, value in entries.items()
        }
        for held in ranges
        for name, entries in held.items()
    }


def _whole(tree):
    if isinstance(tree, dict):
        return {key: _whole(tree[key]) for key in sorted(tree)}
    if isinstance(tree, DTensor):
        tree = tree.full_tensor()
    return tree.detach().cpu().clone() if isinstance(tree, torch.Tensor) else copy.deepcopy(tree)


def as_saved(tree):
    """What `flashckpt.load` gave, in the form of `gathered`."""
    return _whole({"model": tree["model"], "state": tree["optimizer"]["state"]})
