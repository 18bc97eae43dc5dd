"""Reads and sets the random generators that decide which samples a loader gives, and in what order.

Their states are tuples of plain values, with bytes in place of tensors. A save's layout depends on its
tensors, so this way it stays the same from one save to the next.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The attributes that lead from a loader to its samplers and datasets. A wrapper, such as Lightning's or
# `loaders.SkippingSampler`, keeps the sampler that it wraps in `_sampler`.
_INNER_ATTRIBUTES = ("sampler", "batch_sampler", "dataset", "_sampler")
_MAX_DEPTH = 5

# Saves hold these, so they are bare tuples.
GlobalRngState = tuple[Any, Any, bytes]  # of Python, NumPy and torch
LoaderRngState = list[tuple[bytes | None, int | None]]  # a generator's state and a seed for each owner


def get_global_state() -> GlobalRngState:
    """Returns the state of the process's generators on the CPU."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()


def set_global_state(state: GlobalRngState) -> None:
    python_state, numpy_state, torch_state = state
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(_as_tensor(torch_state))


@contextmanager
def fork_global_state() -> Iterator[None]:
    """Puts the process's generators back afterwards, so that what the block draws changes nothing later."""
    state = get_global_state()
    try:
        yield
    finally:
        set_global_state(state)


def get_loader_state(loaders: Sequence[Any]) -> LoaderRngState:
    """Returns the state of the generators of the loaders, their samplers and their datasets.

    Accelerate's samplers also have an `initial_seed`, from which they seed their generator in each epoch.
    """
    state: LoaderRngState = []
    for owner in _generator_owners(loaders):
        generator, seed = owner.generator, getattr(owner, "initial_seed", None)
        data = generator.get_state().numpy().tobytes() if isinstance(generator, torch.Generator) else None
        state.append((data, seed if type(seed) is int else None))
    return state


def set_loader_state(loaders: Sequence[Any], state: LoaderRngState) -> None:
    for owner, (data, seed) in zip(_generator_owners(loaders), state):
        if data is not None and isinstance(owner.generator, torch.Generator):
            owner.generator.set_state(_as_tensor(data))
        if seed is not None:
            owner.initial_seed = seed


def _generator_owners(objects: Sequence[Any], depth: int = 0) -> Iterator[Any]:
    """Yields those of the objects, and of what is inside them, that have an attribute `generator`."""
    if depth == _MAX_DEPTH:
        return
    for value in objects:
        attributes = getattr(value, "__dict__", {})  # a wrapper's `__getattr__` must not count
        if "generator" in attributes:
            yield value
        inner = [attributes[name] for name in _INNER_ATTRIBUTES if name in attributes]
        yield from _generator_owners(inner, depth + 1)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
