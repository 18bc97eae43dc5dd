"""States to save, and an exact comparison of them."""

import argparse
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch


def raw_bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, path="state"):
    """The same types, order and bytes."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert raw_bytes(actual) == raw_bytes(expected), path
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), path
    elif isinstance(expected, Mapping):
        assert [(type(key), key) for key in actual] == [(type(key), key) for key in expected], path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), path
        for position, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{path}.{position}")
    elif isinstance(expected, argparse.Namespace):
        assert_same(vars(actual), vars(expected), path)
    else:
        assert actual == expected or (actual != actual and expected != expected), path


def stamped(step, rank=0, size=50_000):
    """A state in which every element tells its step and rank."""
    return {"weights": torch.full((size,), step * 1000.0 + rank), "step": step, "rank": torch.tensor(rank)}


def network(seed=0, width=160):
    """Its two weights are large enough to be shared out."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(width, width),
        torch.nn.BatchNorm1d(width),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(width, width),
    )


def train(model, optimizer, steps=1, width=160):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(8, width).to(next(model.parameters()))).float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def with_frozen_base(base_seed=0, head_seed=0, width=600):
    """A frozen layer of more than one block, and a small trained one."""
    torch.manual_seed(base_seed)
    base = torch.nn.Linear(width, width).requires_grad_(False)
    torch.manual_seed(head_seed)
    return torch.nn.Sequential(base, torch.nn.Linear(width, 4))
