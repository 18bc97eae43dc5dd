"""Words the advice for a value that only pickle could hold."""

import argparse
import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import torch


def plain_form(value: Any) -> str | None:
    """Returns advice on how to save a value of the user's own class without pickle, if there is any."""
    if isinstance(value, type):
        return f"Pass an instance, `{value.__name__}()`"
    if isinstance(value, Mapping):
        return "Pass `dict(it)`"
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return "Pass `it._asdict()`"
    if isinstance(value, torch.utils.data.DataLoader):
        return "Use torchdata's StatefulDataLoader"
    record = dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace | types.SimpleNamespace)
    return "Pass `vars(it)`" if record and hasattr(value, "__dict__") else None


def without_pickle(value: Any, unknown: Any, depth: int) -> list[str]:
    """Returns the ways to save a value without pickle. Only those that work at its place are given."""
    if unknown is not value:
        is_live = isinstance(unknown, torch.Tensor) or hasattr(unknown, "state_dict")
        advice = plain_form(value) if is_live and not isinstance(unknown, type) and not depth else None
        return [advice or "Make that plain data"]
    remedies = [(None if depth else plain_form(value)) or "Make it plain data"]
    if not depth and not callable(value) and not isinstance(value, torch.Tensor):
        remedies.append("give it `state_dict` and `load_state_dict`")
    return remedies
