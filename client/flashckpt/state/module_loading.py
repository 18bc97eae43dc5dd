"""Calls a live module's `load_state_dict`, and tells which of its submodules have loading logic."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from flashckpt.state import bitsandbytes, module_metadata, tensors
from flashckpt.state.checked_copies import copy_into
from flashckpt.state.module_metadata import Metadata
from flashckpt.state.modules import ModuleState
from flashckpt.torch_private import fsdp1 as fsdp1_private
from flashckpt.torch_private import modules as private


class _Submodule(NamedTuple):
    module: nn.Module
    name: str  # as `_metadata` has it
    prefix: str  # of its plain keys


class ModuleLoader:
    """One module during a restore. All keys here are plain ones, without the names of wrappers.

    Attributes:
        owners: the key prefixes of the submodules that have loading logic of their own.
        live_metadata: what each submodule would record now, even if `state_dict` has dropped that.
    """

    def __init__(self, state: ModuleState) -> None:
        self._state, self._root = state, state.unwrapped
        self._submodules = list(self._walk(self._root, "", ""))
        self._prefixes = {each.prefix for each in self._submodules}
        self._overrides_load = (
            getattr(self._root.load_state_dict, "__func__", None) is not nn.Module.load_state_dict
        )
        four_bit = bitsandbytes.LINEAR_4BIT.if_imported()
        self._four_bit = [each for each in self._submodules if isinstance(each.module, four_bit)]
        owners = [each.prefix for each in self._submodules if private.has_loading_logic(each.module)]
        owners += [each.prefix for each in self._four_bit]
        self.owners = tuple(dict.fromkeys([*owners, ""] if self._overrides_load else owners))
        versions = {
            each.prefix[:-1]: {"version": private.version_of(each.module)} for each in self._submodules
        }
        self.live_metadata: Metadata = versions | state.metadata

    def owners_that_convert(self, saved: Metadata) -> tuple[str, ...]:
        """Returns the prefixes of the owners that were saved with another version, and may act on that."""
        found, owners = [], set(self.owners)
        for module, _, prefix in self._submodules:
            name = prefix[:-1]
            has_loader = prefix in owners or private.is_batch_norm(module)
            if has_loader and module_metadata.differs(self.live_metadata[name], saved.get(name, {})):
                found.append(prefix if prefix in owners else prefix + private.BATCH_COUNTER)
        return tuple(found)

    def has_parent_of(self, key: str) -> bool:
        """Returns whether the submodule that a key would belong to is there."""
        return key[: key.rfind(".") + 1] in self._prefixes

    def omitted(self) -> list[str]:
        """Returns the keys of the parameters and buffers that `state_dict` leaves out, often frozen ones."""
        entries = self._state.entries
        absent = [
            (prefix + name, tensor)
            for module, _, prefix in self._submodules
            for name, tensor in private.persistent_tensors(module)
            if prefix + name not in entries and name != fsdp1_private.FLAT_PARAMETER
        ]
        listed = {_memory(value) for value in entries.values()} if absent else ()
        return [key for key, tensor in absent if _memory(tensor) not in listed]

    def load(self, values: dict[str, Any], metadata: Metadata, strict: bool) -> tuple[list[str], list[str]]:
        """Calls `load_state_dict`, and returns the missing and the unexpected keys that it reports."""
        state_dict = self._state.to_state_dict(values)
        by_name = {name: dict(metadata.get(prefix[:-1], {})) for _, name, prefix in self._submodules}
        private.set_metadata(state_dict, OrderedDict(metadata | by_name))
        with self._state.loading(), ExitStack() as hooks:
            for layer, _, _ in self._four_bit:
                hooks.enter_context(layer.register_load_state_dict_pre_hook(bitsandbytes.load_quantization))
            if self._overrides_load and (strict or not _takes_strict(self._root)):
                self._root.load_state_dict(state_dict)  # whatever it does not refuse, it has accepted
                return [], []
            report = self._root.load_state_dict(state_dict, strict=False)
        missing, unexpected = getattr(report, "missing_keys", ()), getattr(report, "unexpected_keys", ())
        return list(map(self._state.plain_key, missing)), list(map(self._state.plain_key, unexpected))

    def fill_and_find_lost(self, values: dict[str, Any]) -> list[str]:
        """Copies values into their live entries, and returns the keys of those that did not stay."""
        for key, value in values.items():
            live = self._state.entries[key]
            if value is not live and tensors.is_dense(live) and _has_type_of(value, live):
                copy_into(live, value)
        now = ModuleState(self._root).entries
        return [key for key, value in values.items() if not _is_same(now.get(key), value)]

    def _walk(self, module: nn.Module, name: str, prefix: str) -> Iterator[_Submodule]:
        yield _Submodule(module, name, prefix)
        for child_name, child in private.children_of(module).items():
            if child is not None:
                below = prefix if self._state.is_wrapped(module, child_name) else f"{prefix}{child_name}."
                yield from self._walk(child, f"{name}.{child_name}" if name else child_name, below)


def _takes_strict(module: nn.Module) -> bool:
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)


def _memory(value: Any) -> int:
    """Returns a number that is equal for a tensor and the views of it."""
    return value.untyped_storage().data_ptr() if tensors.is_dense(value) else id(value)


def _has_type_of(value: Any, live: torch.Tensor) -> bool:
    return tensors.is_dense(value) and (value.shape, value.dtype) == (live.shape, live.dtype)


def _is_same(now: Any, value: Any) -> bool:
    if tensors.is_dense(now):
        return _has_type_of(value, now) and tensors.same_bytes(now, value)
    return now is value or (not isinstance(now, torch.Tensor) and repr(now) == repr(value))
