"""Converts the random generators that a script holds itself, such as a loader's, to plain values and back."""

import random
from typing import Any

import numpy as np
import torch

from flashckpt_proto.errors import UnsupportedValueError

KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return [str(generator.device), generator.get_state()]
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def algorithm(generator: Any) -> str:
    """Returns a generator's algorithm. Two of one type can take each other's state if it is equal."""
    if isinstance(generator, torch.Generator):
        return generator.device.type
    return "" if isinstance(generator, random.Random) else str(state_of(generator)["bit_generator"])


def is_known(generator: Any) -> bool:
    return isinstance(generator, torch.Generator | random.Random) or algorithm(generator) in _BIT_GENERATORS


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state[1])
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def rebuild(kind: type, state: Any) -> Any:
    """Returns a new generator of this type with a saved state."""
    if kind is torch.Generator:
        device = torch.device(state[0])
        try:
            generator: Any = torch.Generator(device)
        except RuntimeError as error:
            raise UnsupportedValueError(
                f"The checkpoint holds a generator of {device}, and there is no such device here. "
                "Restore into a state without its key."
            ) from error
    elif kind is random.Random:
        generator = random.Random()
    elif state["bit_generator"] in _BIT_GENERATORS:
        generator = kind(getattr(np.random, state["bit_generator"])(0))
    else:
        raise ValueError("a generator has an unknown algorithm")
    set_state(generator, state)
    return generator
