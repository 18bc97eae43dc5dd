"""Puts a saved plain value into the live one, because the script may hold that under another name."""

import dataclasses
import io
import sys
from collections import UserDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flashckpt.restore.match.refusals import run_for
from flashckpt.state import configs, generators, tensors, values
from flashckpt.state.checked_copies import copy_into
from flashckpt.state.containers import MAPPINGS, SCALARS
from flashckpt_proto.formats.tree import KeyPath, dotted

_TRAINED = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer)
_DEPTH = 3


class Refiller:
    """Adds to `actions` what puts saved values into live ones, and to `kept` the fields left alone."""

    def __init__(self, actions: list[Callable[[], object]], kept: list[str]) -> None:
        self._actions, self._kept = actions, kept
        self._refilled: dict[int, tuple[Any, Any]] = {}  # by `id`, each live value and what it gets
        self._in_place: set[int] = set()  # those of them that stay where they are

    def may_refill(self, live: Any, value: Any) -> bool:
        """Returns False if `live` is under another key too, where it gets another value."""
        _, first = self._refilled.setdefault(id(live), (live, value))
        try:
            return first is value or values.encode(first, allow_pickle=True) == values.encode(
                value, allow_pickle=True
            )
        except ValueError:
            return False

    def refill(self, live: Any, value: Any, path: KeyPath) -> Any:
        """Returns what should stand where `live` does once the actions have run."""
        kind = type(live)
        if kind in SCALARS or not (kind is type(value) or (kind in MAPPINGS and type(value) in MAPPINGS)):
            return value
        if id(live) in self._refilled:
            return live if self.may_refill(live, value) and id(live) in self._in_place else value
        self._refilled[id(live)] = live, value
        self._in_place.add(id(live))  # already, since a record may contain itself
        if (result := self._refill(live, value, path)) is not live:
            self._in_place.remove(id(live))
        return result

    def _refill(self, live: Any, value: Any, path: KeyPath) -> Any:
        kind = type(live)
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
        elif configs.is_record(live):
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
        for name, item in new.items():
            part = old.get(name)
            if configs.is_record(part) or configs.is_omegaconf(part):
                item = self.refill(part, item, (*path, name))
            elif (
                type(part) is type(item) is torch.Tensor
                and _is_alike(part, item)
                and self.may_refill(part, item)
            ):
                self._actions.append(partial(copy_into, part, item))
                continue
            self._actions.append(partial(configs.set_field, live, name, item))
        return live

    def _refill_omegaconf(self, live: Any, value: Any, path: KeyPath) -> None:
        """Merges what differs, since only a merge turns a dict into a structured config's class."""
        library = sys.modules["omegaconf"]
        old, new = configs.omegaconf_container(live), configs.omegaconf_container(value)
        if type(old) is dict:
            self._kept += [dotted((*path, key)) for key in old if key not in new]
            new = {key: item for key, item in new.items() if key not in old or repr(old[key]) != repr(item)}
            for key in [key for key in new if type(old.get(key)) is type(new[key]) is dict]:
                self._refill_omegaconf(live[key], value[key], (*path, key))
                del new[key]

        def assign() -> None:
            with library.read_write(live), library.open_dict(live):
                if type(new) is not dict:
                    live.merge_with(new)
                    return
                for key, item in new.items():
                    if type(item) in (dict, list) and type(old.get(key)) in (type(item), type(None)):
                        live.merge_with({key: item})
                    else:
                        live[key] = item

        self._actions.append(partial(run_for, path, assign))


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
