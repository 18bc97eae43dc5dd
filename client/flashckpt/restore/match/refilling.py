"""Puts a saved plain value into the live one, because the script may hold that under another name."""

import dataclasses
import io
import sys
from collections import UserDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flashckpt.state import configs, generators, tensors
from flashckpt.state.checked_copies import copy_into
from flashckpt.state.containers import MAPPINGS, SCALARS
from flashckpt_proto.formats.tree import KeyPath, dotted

_TRAINED = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer)
_DEPTH = 3


class Refiller:
    """Adds to `actions` what puts saved values into live ones, and to `kept` the fields left alone."""

    def __init__(self, actions: list[Callable[[], object]], kept: list[str]) -> None:
        self._actions, self._kept = actions, kept
        self._open: set[int] = set()  # the records that are being refilled, since one may contain itself

    def refill(self, live: Any, value: Any, path: KeyPath) -> Any:
        """Returns what should stand where `live` does once the actions have run."""
        kind = type(live)
        if not (kind is type(value) or (kind in MAPPINGS and type(value) in MAPPINGS)):
            return value
        if kind in (list, bytearray) or (kind is deque and live.maxlen == value.maxlen):
            self._actions += [live.clear, partial(live.extend, value)]
        elif kind is set or kind in MAPPINGS:
            self._actions += [live.clear, partial(live.update, value)]
            return live if kind is type(value) or kind is not dict else value
        elif kind in generators.KINDS and generators.algorithm(live) == generators.algorithm(value):
            self._actions.append(partial(generators.set_state, live, generators.state_of(value)))
        elif kind is io.BytesIO and not live.closed:
            self._actions.append(partial(_set_bytes, live, value))
        elif configs.is_omegaconf(live):
            self._refill_omegaconf(live, value, path)
        elif configs.is_record(live) and id(live) not in self._open:
            return self._refill_record(live, value, path)
        else:
            return value
        return live

    def _refill_record(self, live: Any, value: Any, path: KeyPath) -> Any:
        """Refills a namespace or a dataclass. A frozen one is replaced, since it may have been hashed."""
        old, new = configs.fields_of(live), configs.fields_of(value)
        self._kept += [dotted((*path, name)) for name in old if name not in new]
        if dataclasses.is_dataclass(live) and getattr(live, "__dataclass_params__").frozen:  # noqa: B009
            for name in old.keys() - new.keys():
                configs.set_field(value, name, old[name])
            return value
        self._open.add(id(live))
        for name, item in new.items():
            part = old.get(name)
            if configs.is_record(part) or configs.is_omegaconf(part):
                item = self.refill(part, item, (*path, name))
            elif type(part) is type(item) is torch.Tensor and _is_alike(part, item):
                self._actions.append(partial(copy_into, part, item))
                continue
            self._actions.append(partial(configs.set_field, live, name, item))
        self._open.remove(id(live))
        return live

    def _refill_omegaconf(self, live: Any, value: Any, path: KeyPath) -> None:
        library = sys.modules["omegaconf"]
        old, new = (library.OmegaConf.to_container(config, resolve=False) for config in (live, value))
        if type(old) is dict:
            self._kept += [dotted((*path, key)) for key in old if key not in new]
            for key in [key for key in new if type(old.get(key)) is type(new[key]) is dict]:
                self._refill_omegaconf(live[key], value[key], (*path, key))
                del new[key]

        def assign() -> None:
            with library.read_write(live), library.open_dict(live):
                if type(new) is dict:
                    live.update(new)
                else:
                    live[:] = new

        self._actions.append(assign)


def hides_trained(live: Any, depth: int = _DEPTH) -> bool:
    """Returns whether a module, parameter or optimizer lies inside, where a restore cannot fill it."""
    if type(live) in SCALARS or isinstance(live, _TRAINED):
        return isinstance(live, _TRAINED)
    if isinstance(live, dict | UserDict):
        items: Any = live.values()
    elif isinstance(live, list | tuple):
        items = live
    elif dataclasses.is_dataclass(type(live)):
        items = [getattr(live, field.name, None) for field in dataclasses.fields(live)]
    else:
        items = getattr(live, "__dict__", {}).values()
    return depth > 0 and any(hides_trained(item, depth - 1) for item in items)


def _is_alike(live: torch.Tensor, saved: torch.Tensor) -> bool:
    dense = tensors.is_dense(live) and tensors.is_dense(saved) and not tensors.why_unsupported(live)
    return dense and (live.shape, live.dtype) == (saved.shape, saved.dtype)


def _set_bytes(live: io.BytesIO, saved: io.BytesIO) -> None:
    live.seek(0)
    live.truncate()
    live.write(saved.getvalue())
    live.seek(saved.tell())
