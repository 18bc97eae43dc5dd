"""The states that are saved."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

_NOISE_LENGTH = 1_000_003  # tensors are filled by repeating so many random numbers


class Block(nn.Module):
    """One transformer block: 12 parameters."""

    def __init__(self, width: int, head_width: int = 64) -> None:
        super().__init__()
        self.head_width = head_width
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attend(self.norm1(x)).unflatten(-1, (3, -1, self.head_width)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    """A language model that returns its loss. The default sizes are those of GPT-2 small."""

    def __init__(self, width: int = 768, layers: int = 12, words: int = 50257) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.blocks(self.words(tokens) + self.places.weight[: tokens.shape[1]]))
        return nn.functional.cross_entropy((x @ self.words.weight.T).flatten(0, 1), tokens.flatten())


class Workload:
    """A state to save, filled with random numbers. `tensors` are this rank's, and share its memory."""

    sharded = False

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state
        self.tensors = list(tensors_of(self.plain()))
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        noise = (torch.rand(_NOISE_LENGTH + len(self.tensors)) * 0.02).to(self.tensors[0].device)
        for number, tensor in enumerate(self.tensors):
            for part in tensor.view(-1).split(_NOISE_LENGTH):
                part.copy_(noise[number : number + len(part)])

    def plain(self) -> dict[str, Any]:
        """Returns the state as nested dicts, for tools that take no live objects."""
        return {
            key: each if isinstance(each, dict) else each.state_dict() for key, each in self.state.items()
        }

    def stamp(self, step: int) -> None:
        """Makes every tensor differ from what any other step saved."""
        for tensor in self.tensors:
            tensor.view(-1)[0] = step

    def erase(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()


class LiveWorkload(Workload):
    """A transformer that really trains with AdamW. With 25 blocks it has 1,200 tensors of 37 MiB in all.

    `layout` is "alone", "ddp" or "fsdp2". The last two need a process group.
    """

    WIDTH = 104

    def __init__(self, layout: str, blocks: int) -> None:
        torch.manual_seed(0)
        model: nn.Module = nn.Sequential(*(Block(self.WIDTH, head_width=52) for _ in range(blocks)))
        self.sharded = layout == "fsdp2"
        if self.sharded:
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*model.children(), model):
                fully_shard(module, mesh=mesh)
        elif layout == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        self._model = model
        self._optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # the default on a GPU
        self.state = {"model": model, "optimizer": self._optimizer}
        self.train_step()
        self.tensors = list(tensors_of(super().plain()))
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)

    def plain(self) -> dict[str, Any]:
        return {**super().plain(), "rng": {"cpu": torch.get_rng_state()}}

    def train_step(self) -> None:
        self._model(torch.randn(1, 8, self.WIDTH)).square().mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def gpt(device: str = "cpu", **sizes: int) -> Workload:
    """Returns a Gpt with Adam's state, in fp32."""
    with torch.device("meta"):
        model = Gpt(**sizes)
    model.to_empty(device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
    for parameter in model.parameters():
        moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}
    return Workload({"model": model, "optimizer": optimizer})


def flat(count: int, nbytes: int, device: str = "cpu") -> Workload:
    """Returns a dict of `count` tensors of `nbytes` each."""
    return Workload({"model": {f"layer{n}": torch.empty(nbytes // 4, device=device) for n in range(count)}})


def named(name: str, scale: float) -> Workload:
    """Returns the workload "large" or "many". A `scale` below 1 shrinks it."""
    if name == "many":
        return flat(round(10_000 * scale), 16 << 10)
    return (
        gpt() if scale == 1 else gpt(width=128, layers=max(1, round(12 * scale)), words=round(50257 * scale))
    )


def tensors_of(tree: Any) -> Iterator[torch.Tensor]:
    """Yields this rank's tensors, in an order that does not depend on the order or the types of the keys."""
    if isinstance(tree, DTensor):
        yield tree.to_local()
    elif isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, dict):
        for key in sorted(tree, key=str):
            yield from tensors_of(tree[key])


def digest(tree: dict[str, Any]) -> str:
    """Returns a hash of the model's and the optimizer's tensors, to compare a restore with its save."""
    found = xxhash.xxh3_128()
    for tensor in tensors_of({key: tree.get(key) for key in ("model", "optimizer")}):
        found.update(tensor.detach().cpu().reshape(-1).numpy())
    return found.hexdigest()
