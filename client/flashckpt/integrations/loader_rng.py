"""The random generators that decide which samples a loader gives, and in what order."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_INNER = ("sampler", "batch_sampler", "dataset", "_sampler")
_DEPTH = 5

# Plain values, so that a state keeps its layout from save to save.
Global = tuple[Any, Any, bytes]
Own = list[tuple[bytes | None, int | None]]


def of_process() -> Global:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()


def set_process(state: Global) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(_tensor(state[2]))


@contextmanager
def kept() -> Iterator[None]:
    """What is drawn from the process's generators in here leaves no trace."""
    state = of_process()
    try:
        yield
    finally:
        set_process(state)


def of_loaders(loaders: Sequence[Any]) -> Own:
    """The generators of the loaders, their samplers and datasets, and the seeds of Accelerate's samplers."""
    found = [
        (getattr(part, "generator", None), getattr(part, "initial_seed", None)) for part in _parts(loaders)
    ]
    return [
        (
            generator.get_state().numpy().tobytes() if isinstance(generator, torch.Generator) else None,
            seed if type(seed) is int else None,
        )
        for generator, seed in found
    ]


def set_loaders(loaders: Sequence[Any], state: Own) -> None:
    for part, (generator, seed) in zip(_parts(loaders), state):
        if generator is not None and isinstance(part.generator, torch.Generator):
            part.generator.set_state(_tensor(generator))
        if seed is not None:
            part.initial_seed = seed


def _parts(values: Sequence[Any], depth: int = _DEPTH) -> Iterator[Any]:
    for value in values if depth else ():
        attributes = getattr(value, "__dict__", {})
        if "generator" in attributes:
            yield value
        yield from _parts([attributes[name] for name in _INNER if name in attributes], depth - 1)


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
