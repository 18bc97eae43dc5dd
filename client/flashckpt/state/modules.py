"""A live module's entries, under the names that it has without its wrappers."""

from collections import OrderedDict
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from flashckpt.state import optional
from flashckpt.state.shards import Ranks, group_ranks

EXTRA_STATE = "_extra_state"


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self.names: dict[int, str] = {}  # of the parameters, by their identity
        self.replicas: dict[int, Ranks] = {}  # likewise
        self._prefixes: dict[str, str] = {}  # as `state_dict` spells them, to ours
        self._wrappers = (
            (DistributedDataParallel, "module"),
            (DataParallel, "module"),
            (optional.classes(optional.COMPILED), "_orig_mod"),
        )
        self._checkpointed = optional.classes(optional.CHECKPOINTED)
        self._module = module
        while inner := self._wrapped(self._module):
            self._module = getattr(self._module, inner)
        # This comes first, because FSDP2 puts its sharded parameters back in a hook.
        plain = type(self._module).state_dict is nn.Module.state_dict
        self._entries = self._module.state_dict(keep_vars=True) if plain else self._module.state_dict()
        self._visit(module, None, "")
        renames = any(theirs != ours for theirs, ours in self._prefixes.items())
        self.entries: dict[str, Any] = (
            OrderedDict((self._rename(key), value) for key, value in self._entries.items())
            if renames
            else OrderedDict(self._entries)
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """The versions of the submodules, which `load_state_dict` reads."""
        found = getattr(self._entries, "_metadata", {})
        return {self._prefixes.get(f"{key}.", f"{key}.")[:-1]: value for key, value in found.items()}

    def load(self, entries: dict[str, Any]) -> None:
        """Most entries are the module's own tensors, already filled. Hooks and extra state need the call."""
        self._entries.update(zip(list(self._entries), entries.values(), strict=True))
        self._module.load_state_dict(self._entries)

    def _wrapped(self, module: nn.Module) -> str | None:
        return next((inner for kind, inner in self._wrappers if isinstance(module, kind)), None)

    def _visit(self, module: nn.Module, theirs: str | None, ours: str) -> None:
        theirs = "" if module is self._module else theirs
        if theirs is not None:
            self._prefixes[theirs] = ours
        if isinstance(module, DistributedDataParallel):
            ranks, ignored = group_ranks(module.process_group), module.parameters_to_ignore
            self.replicas.update(
                (id(p), ranks) for n, p in module.module.named_parameters() if n not in ignored
            )
        for name, parameter in module._parameters.items():
            self.names.setdefault(id(parameter), ours + name)
        if not module._modules:
            return
        inner, hidden = self._wrapped(module), isinstance(module, self._checkpointed)
        for name, child in module._modules.items():
            if child is None:
                continue
            if hidden:  # this wrapper takes its name out of `state_dict` by itself
                self._visit(child, theirs, ours)
            else:
                below = None if theirs is None else f"{theirs}{name}."
                self._visit(child, below, ours if name == inner else f"{ours}{name}.")

    def _rename(self, key: str) -> str:
        prefix = key
        while prefix:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
            if prefix in self._prefixes:
                return self._prefixes[prefix] + key[len(prefix) :]
        return key
