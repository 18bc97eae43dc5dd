"""Training states, and what tells whether two are the same."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from harness.states import network, train


def trainee(seed, steps=0):
    model = network(seed)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 4] if steps else [9])
    for _ in range(steps):
        train(model, optimizer)
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def future_of(state):
    torch.manual_seed(5)
    for _ in range(3):
        train(state["model"], state["optimizer"])
        state["scheduler"].step()
    return state["model"].state_dict(), state["optimizer"].param_groups[0]["lr"]


def sharded_trainee(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(160, 161), torch.nn.Linear(161, 1))
    if torch.distributed.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def gathered(state):
    parameters = list(state["model"].parameters())
    moments = [value for p in parameters for _, value in sorted(state["optimizer"].state[p].items())]
    return [(t.full_tensor() if hasattr(t, "full_tensor") else t).detach() for t in parameters + moments]
